"""Sorting, flipping, gathering and concatenating, against PyTorch."""

import pytest
import torch
import triton
import triton.language as tl

from tests.runtime.support import assert_same
from tilewright.runtime.launch import launch


@triton.jit
def reorder(x_ptr, out_ptr):
    offs = tl.arange(0, 2)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x = tl.load(x_ptr + offs)
    tl.store(out_ptr + offs, tl.sort(x, descending=True))
    tl.store(out_ptr + 32 + offs, tl.flip(x, 1))
    tl.store(out_ptr + 64 + offs, tl.flip(x, 0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64], ids=str)
def test_sort_and_flip(dtype):
    x, out = (torch.randn(2, 16) * 9).to(dtype), torch.zeros(3, 2, 16, dtype=dtype)
    launch(reorder, (1,), x, out)
    assert_same(out, torch.stack([x.sort(descending=True).values, x.flip(1), x.flip(0)]))


@triton.jit
def concatenate(x_ptr, out_ptr, N: tl.constexpr):
    x = tl.load(x_ptr + tl.arange(0, N))
    tl.store(out_ptr + tl.arange(0, 2 * N), tl.cat(x, tl.full((N,), 7, tl.float32), can_reorder=True))


@pytest.mark.parametrize("size", [1, 32])
def test_cat(size):
    x, out = torch.randn(size), torch.zeros(2 * size)
    launch(concatenate, (1,), x, out, size)
    assert_same(out, torch.cat([x, torch.full((size,), 7.0)]))


@triton.jit
def follow_links(links_ptr, starts_ptr, out_ptr):
    links = tl.load(links_ptr + tl.arange(0, 512))
    at = tl.load(starts_ptr + tl.arange(0, 4))
    for _ in tl.static_range(300):
        at = tl.gather(links, at, 0)
    tl.store(out_ptr + tl.arange(0, 4), at)


def test_a_long_chain_of_gathers_from_unsigned_bytes():
    links, starts = torch.randperm(512), torch.tensor([0, 127, 128, 255], dtype=torch.uint8)
    out, expected = torch.zeros(4, dtype=torch.int64), starts.long()
    for _ in range(300):
        expected = links[expected]
    launch(follow_links, (1,), links, starts, out)
    assert_same(out, expected)
