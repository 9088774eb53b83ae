"""Launch depthwise convolutions on dense channels-last tensors."""

from __future__ import annotations

import torch

from tilewright.kernels.dense.conv.geometry import Window
from tilewright.kernels.dense.depthwise import kernels, tiles
from tilewright.kernels.shared.epilogue import Epilogue
from tilewright.kernels.shared.sizes import accumulator_dtype, cdiv, index_type, multiples_of_8
from tilewright.kernels.unplanned import activation_constants, sum_splits, target_of, transpose
from tilewright.runtime.launch import launch

Tensor = torch.Tensor


def convolve(
    x: Tensor,
    by_tap: Tensor,
    start: int,
    strides: tuple[int, int],
    window: Window,
    layout: tuple[int, ...],
    epilogue: Epilogue,
) -> None:
    """`start` and `strides` find a tap's channels in `by_tap`."""
    (images, channels, _, _), (down, across) = x.shape, window
    tile = tiles.depthwise(target_of(x), across.positions, channels, across.taps)
    launch(
        kernels.depthwise_kernel,
        (images * down.positions * cdiv(across.positions, tile.pixels) * cdiv(channels, tile.channels),),
        *(x, by_tap, epilogue.bias, epilogue.out, epilogue.pre, window, start, strides, layout, channels),
        *activation_constants(epilogue.activation),
        TAPS=tile.taps,
        MULTIPLES_OF_8=multiples_of_8(target_of(x), channels, start, *strides, *layout),
        INDEX=index_type(x, by_tap, epilogue.out),
        BLOCK_J=tile.pixels,
        BLOCK_C=tile.channels,
    )


def weight_grad(grad: Tensor, x: Tensor, window: Window, grad_weight: Tensor) -> None:
    (images, channels, _, _), (down, across) = x.shape, window
    lines, taps = images * down.positions, down.taps * across.taps
    tile = tiles.depthwise_weight_grad(target_of(x), lines, across.positions, channels, down.taps, across.taps)
    partials = x.new_empty((1, tile.splits, taps, channels), dtype=accumulator_dtype(x.dtype))
    launch(
        kernels.depthwise_weight_grad_kernel,
        (tile.splits * taps // tile.taps * cdiv(channels, tile.channels),),
        *(x, grad, partials, window, lines, channels, tile.splits),
        TAPS=tile.taps,
        MULTIPLES_OF_8=multiples_of_8(target_of(x), channels),
        INDEX=index_type(x, grad, partials),
        BLOCK_J=tile.pixels,
        BLOCK_C=tile.channels,
    )
    by_tap = grad_weight.new_empty((taps, channels))
    sum_splits(partials, Epilogue(by_tap))
    transpose(by_tap, grad_weight, 1, taps, channels)
