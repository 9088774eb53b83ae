"""Launch the three passes of a convolution. Tensors that are not dense and channels-last are repacked in each call."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch

from tilewright.kernels.dense.conv import kernels, tiles
from tilewright.kernels.dense.conv.geometry import Phase, Window, phases
from tilewright.kernels.dense.depthwise import launcher as depthwise
from tilewright.kernels.shared.dot import dot_precision
from tilewright.kernels.shared.epilogue import Epilogue
from tilewright.kernels.shared.sizes import accumulator_dtype, has_costly_loads, index_type, multiples_of_8
from tilewright.kernels.unplanned import activation_constants, in_format, repack, sum_splits, target_of, transpose
from tilewright.runtime.launch import launch
from tilewright.runtime.pages import in_huge_pages
from tilewright.runtime.targets import Target

Tensor = torch.Tensor


class _Weights(NamedTuple):
    """A start and strides into `data`, counted in elements. Each group turns `depth` channels into `width`."""

    data: Tensor
    groups: int
    depth: int
    width: int
    start: int
    tap_row: int
    tap_column: int
    source_channel: int
    output_channel: int
    group: int

    @classmethod
    def of(cls, weight: Tensor, groups: int) -> _Weights:
        outputs, depth, rows, columns = weight.shape
        if _is_depthwise(groups, depth, outputs // groups):
            by_tap = weight.new_empty((rows, columns, groups))
            transpose(weight.contiguous(), by_tap, 1, groups, rows * columns)
            return cls(by_tap, groups, 1, 1, 0, columns * groups, groups, 0, 0, 1)
        each, width = rows * columns * depth, outputs // groups
        return cls(in_format(weight, True), groups, depth, width, 0, columns * depth, depth, 1, each, width * each)

    def for_phase(self, down: Phase, across: Phase) -> _Weights:
        """The same data, seen as the weights of one phase of the input gradient."""
        return self._replace(
            depth=self.width,
            width=self.depth,
            start=down.first_tap * self.tap_row + across.first_tap * self.tap_column,
            tap_row=down.tap_step * self.tap_row,
            tap_column=across.tap_step * self.tap_column,
            source_channel=self.output_channel,
            output_channel=self.source_channel,
        )


def _is_depthwise(groups: int, depth: int, width: int) -> bool:
    return groups > 1 and depth == width == 1


def _runs(target: Target, window: Window, groups: int, depth: int) -> tuple[bool, int, int]:
    """Whether a line of taps makes one run, a run's length, and the number of runs."""
    rows, columns = window[0].taps, window[1].taps
    if (
        groups == 1
        and window[1].dilation == 1
        and columns > 1
        and tiles.merges_taps(target, depth, window[1].bound is not None)
    ):
        return True, depth * columns, rows
    return False, depth, rows * columns


@contextmanager
def _channels_last(out: Tensor) -> Iterator[Tensor]:
    """A channels-last tensor to write to, whose values end up in `out`."""
    if out.is_contiguous(memory_format=torch.channels_last):
        yield out
    else:
        staging = in_huge_pages(torch.empty_like(out, memory_format=torch.channels_last))
        yield staging
        repack(staging, out)


def _writes_planes(out: Tensor, w: _Weights) -> bool:
    """Whether the kernel should store NCHW itself, which saves a buffer and a pass."""
    if out.is_contiguous(memory_format=torch.channels_last) or _is_depthwise(w.groups, w.depth, w.width):
        return False
    return tiles.writes_planes(target_of(out), out.shape[2] * out.shape[3])


def forward(x: Tensor, weight: Tensor, window: Window, groups: int, epilogue: Epilogue) -> None:
    if not epilogue.out.numel():
        return
    _, channels, height, width = epilogue.out.shape
    x, w = in_format(x, True), _Weights.of(weight, groups)
    epilogue = epilogue._replace(bias=None if epilogue.bias is None else epilogue.bias.contiguous())
    if _writes_planes(epilogue.out, w):
        _convolve(x, w, window, (height * width,), epilogue)
        return
    layout = (0, height * width * channels, width * channels, channels)
    staged_pre = nullcontext() if epilogue.pre is None else _channels_last(epilogue.pre)
    with _channels_last(epilogue.out) as out, staged_pre as pre:
        _convolve(x, w, window, layout, epilogue._replace(out=out, pre=pre))


def input_grad(grad: Tensor, weight: Tensor, window: Window, groups: int, grad_x: Tensor) -> None:
    if not grad_x.numel():
        return
    _, channels, height, width = grad_x.shape
    row, grad, w = width * channels, in_format(grad, True), _Weights.of(weight, groups)
    planes = window[0].stride == window[1].stride == 1 and _writes_planes(grad_x, w)
    with nullcontext(grad_x) if planes else _channels_last(grad_x) as out:
        for down, across in itertools.product(phases(window[0]), phases(window[1])):
            start = down.offset * row + across.offset * channels
            strided = (start, height * row, window[0].stride * row, window[1].stride * channels)
            layout = (height * width,) if planes else strided
            _convolve(grad, w.for_phase(down, across), (down.axis, across.axis), layout, Epilogue(out))


def _convolve(x: Tensor, w: _Weights, window: Window, layout: tuple[int, ...], epilogue: Epilogue) -> None:
    if _is_depthwise(w.groups, w.depth, w.width):
        depthwise.convolve(x, w.data, w.start, (w.tap_row, w.tap_column), window, layout, epilogue)
        return
    target, pixels = target_of(x), x.shape[0] * window[0].positions * window[1].positions
    merged, run, runs = _runs(target, window, w.groups, w.depth)
    index = index_type(x, w.data, epilogue.out)
    tile = tiles.conv(target, w.groups, pixels, w.width, run, runs, x.dtype, has_costly_loads(index, w.depth, w.width))
    strides = (w.tap_row, w.tap_column, w.source_channel, w.output_channel, w.group)
    launch(
        kernels.conv_kernel,
        (w.groups * tile.tiles_in(pixels, w.width),),
        *(x, w.data, epilogue.bias, epilogue.out, epilogue.pre, window, w.start, strides, layout),
        *(pixels, w.groups, w.depth, w.width, *activation_constants(epilogue.activation)),
        MERGED=merged,
        MULTIPLES_OF_8=multiples_of_8(target, w.depth, w.width, w.start, *strides, *layout),
        SCATTERED=merged and w.tap_column != w.depth * w.source_channel,
        PRECISION=dot_precision(target, x.dtype, "conv"),
        INDEX=index,
        **tile.options(target, x.dtype),
    )


def weight_grad(grad: Tensor, x: Tensor, window: Window, groups: int, grad_weight: Tensor) -> None:
    if not grad_weight.numel():
        return
    x, grad, target = in_format(x, True), in_format(grad, True), target_of(x)
    outputs, depth, rows, columns = grad_weight.shape
    pixels, width = x.shape[0] * window[0].positions * window[1].positions, outputs // groups
    if _is_depthwise(groups, depth, width):
        depthwise.weight_grad(grad, x, window, grad_weight)
        return
    merged, run, runs = _runs(target, window, groups, depth)
    tile = tiles.conv_weight_grad(
        target, groups, pixels, width, run, runs, x.dtype, has_costly_loads(index_type(x, grad), depth, width)
    )
    with _channels_last(grad_weight) as out:
        partials = out
        if tile.splits > 1:
            partials = x.new_empty((1, tile.splits, outputs, rows * columns * depth), dtype=accumulator_dtype(x.dtype))
        launch(
            kernels.weight_grad_kernel,
            (tile.splits * groups * runs * tile.tiles_in(width, run),),
            *(x, grad, partials, window, pixels, groups, depth, width, tile.splits),
            MERGED=merged,
            TRANSPOSED=merged and tiles.transposes_weight_grad(target, width, run),
            MULTIPLES_OF_8=multiples_of_8(target, depth, width),
            PRECISION=dot_precision(target, x.dtype, "conv"),
            INDEX=index_type(x, grad, partials),
            **tile.options(target, x.dtype),
        )
        if tile.splits > 1:
            sum_splits(partials, Epilogue(out))
