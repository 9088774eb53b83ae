"""Change the memory format of a tensor. Images are transposed in tiles."""

from __future__ import annotations

import torch

from tilewright.kernels.shared.layout import memory_format
from tilewright.kernels.shared.repack import tiles
from tilewright.kernels.shared.repack.kernels import transpose_kernel
from tilewright.kernels.shared.sizes import cdiv, index_type
from tilewright.runtime.launch import launch
from tilewright.runtime.pages import in_huge_pages
from tilewright.runtime.targets import target_of


def in_format(x: torch.Tensor, channels_last: bool) -> torch.Tensor:
    """`x` itself if it is dense in that format, else a copy that is."""
    layout = memory_format(channels_last, x.dim())
    if x.is_contiguous(memory_format=layout):
        return x
    if x.dim() != 4:
        return x.contiguous(memory_format=layout)
    out = in_huge_pages(torch.empty_like(x, memory_format=layout))
    repack(x, out)
    return out


def repack(x: torch.Tensor, out: torch.Tensor) -> None:
    """Copy into images that are dense in one of the two formats."""
    to_planes = out.is_contiguous()
    if not x.is_contiguous(memory_format=memory_format(to_planes)) or x.is_contiguous() == to_planes:
        out.copy_(x)
        return
    batch, channels, height, width = x.shape
    m, n = (height * width, channels) if to_planes else (channels, height * width)
    transpose(x, out, batch, m, n)


def transpose(x: torch.Tensor, out: torch.Tensor, batch: int, m: int, n: int) -> None:
    """Read x's memory as (batch, m, n), and write out's as (batch, n, m)."""
    tile = tiles.transpose(target_of(x), m, n)
    grid = (batch * cdiv(m, tile.m) * cdiv(n, tile.n),)
    launch(transpose_kernel, grid, x, out, m, n, INDEX=index_type(x), BLOCK_M=tile.m, BLOCK_N=tile.n)
