"""Launch group norm. Results have the memory format that is asked for, and other inputs are copied into it."""

from __future__ import annotations

import torch
from torch import Tensor

from tilewright.compiler.frontend import Kernel
from tilewright.kernels.dense.norm.launcher import affine_gradient, packed, sum_parts
from tilewright.kernels.dense.norm_groups import kernels, tiles
from tilewright.kernels.dense.norm_whole_groups.kernels import whole_group_backward, whole_group_forward
from tilewright.kernels.shared.layout import memory_format
from tilewright.kernels.shared.sizes import accumulator_dtype, cdiv, index_type
from tilewright.kernels.unplanned import in_format, target_of
from tilewright.runtime.launch import launch
from tilewright.runtime.pages import in_huge_pages


class _Plan:
    """The grids of a call: over tiles of the images, and over groups."""

    def __init__(self, x: Tensor, groups: int, channels_last: bool) -> None:
        samples, self.channels = x.shape[:2]
        self.count = samples * self.channels
        self.pixels, self.members = x.numel() // self.count, self.channels // groups
        # With one channel or one pixel the two formats agree, and the other dimension is the adjacent one.
        adjacent = self.channels > 1 and (channels_last or self.pixels == 1)
        target = target_of(x)
        tile = tiles.image_tile(target, self.channels, self.pixels, adjacent, x.dtype == torch.float64)
        self.parts = samples * cdiv(self.pixels, tile.pixels)
        self._image_tile = tile.channels, tile.pixels, adjacent, self.pixels % tile.pixels != 0
        self._group_tile = (tile.pixels, *tiles.group_tile(target, self.members))
        self._tiles, self._groups = self.parts * cdiv(self.channels, tile.channels), samples * groups
        self._index, self._warps = index_type(x), tile.warps
        self._whole = None if adjacent else tiles.whole_group_tile(target, self._groups, self.members, self.pixels)
        self.by_whole_groups = self._whole is not None

    def over_images(self, kernel: Kernel, tensors: tuple[Tensor | None, ...], plane: int) -> None:
        sizes = self.channels, self.pixels, plane
        launch(kernel, (self._tiles,), *tensors, *sizes, self._image_tile, self._index, num_warps=self._warps)

    def over_groups(self, kernel: Kernel, tensors: tuple[Tensor | None, ...], *numbers: float) -> None:
        sizes = self.channels, self.pixels, self.members
        launch(kernel, (self._groups,), *tensors, *sizes, *numbers, *self._group_tile, self._index)

    def over_whole_groups(self, kernel: Kernel, tensors: tuple[Tensor | None, ...], *numbers: float) -> None:
        assert self._whole is not None
        sizes = self.channels, self.pixels, self.members, self.count
        *sides, warps = self._whole
        launch(kernel, (self._groups,), *tensors, *sizes, *numbers, *sides, self._index, num_warps=warps)


def forward_results(x: Tensor, channels_last: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Room for the norm, and for the statistics of each channel's group."""
    y = in_huge_pages(torch.empty_like(x, dtype=dtype, memory_format=memory_format(channels_last, x.dim())))
    return y, x.new_empty((3, *x.shape[:2]), dtype=accumulator_dtype(dtype))


def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    eps: float,
    channels_last: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    y, statistics = forward_results(x, channels_last, dtype)
    if not x.numel():
        return y, statistics.zero_()
    x = in_format(x, channels_last)
    plan = _Plan(x, groups, channels_last)
    if plan.by_whole_groups:
        plan.over_whole_groups(whole_group_forward, (x, packed(weight), packed(bias), statistics, y), eps)
        return y, statistics
    plane = plan.parts * plan.channels
    parts = statistics.new_empty((3, plane))
    plan.over_images(kernels.channel_moments, (x, parts), plane)
    plan.over_groups(kernels.group_statistics, (parts, statistics), plane, plan.count, eps)
    plan.over_images(kernels.group_norm_forward, (x, packed(weight), packed(bias), statistics, y), plan.count)
    return y, statistics


def backward_results(
    x: Tensor, channels_last: bool, weight_dtype: torch.dtype | None, bias_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor, Tensor]:
    dx = in_huge_pages(torch.empty_like(x, memory_format=memory_format(channels_last, x.dim())))
    shape = x.shape[1:2]
    return dx, affine_gradient(x, shape, weight_dtype), affine_gradient(x, shape, bias_dtype)


def group_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    statistics: Tensor,
    groups: int,
    channels_last: bool,
    weight_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor]:
    dx, dweight, dbias = backward_results(x, channels_last, weight_dtype, bias_dtype)
    if not x.numel():
        return dx, dweight.zero_(), dbias.zero_()
    grad, x = in_format(grad, channels_last), in_format(x, channels_last)
    weight, statistics = packed(weight), statistics.contiguous()
    plan = _Plan(x, groups, channels_last)
    parts = x.shape[0] if plan.by_whole_groups else plan.parts
    weight_parts, bias_parts = (statistics.new_empty((parts, plan.channels)) for _ in range(2))
    if plan.by_whole_groups:
        plan.over_whole_groups(whole_group_backward, (grad, x, weight, statistics, dx, weight_parts, bias_parts))
    else:
        means = statistics.new_empty((2, plan.count))
        plan.over_images(kernels.channel_gradient_sums, (grad, x, statistics, weight_parts, bias_parts), plan.count)
        plan.over_groups(kernels.group_gradient_means, (weight_parts, bias_parts, weight, means), plan.count)
        plan.over_images(kernels.group_norm_backward, (grad, x, weight, statistics, means, dx), plan.count)
    sum_parts(
        None if weight_dtype is None else weight_parts, None if bias_dtype is None else bias_parts, dweight, dbias
    )
    return dx, dweight, dbias
