"""Plan the three passes of a convolution. Tensors that are not dense and channels-last are repacked in each call."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.kernels.dense.conv import depthwise, kernels, tiles, winograd
from tilewright.kernels.dense.conv.geometry import OutLayout, WeightLayout, Window, phases
from tilewright.kernels.shared.dot import dot_precision
from tilewright.kernels.shared.epilogue import Epilogue, finish_splits
from tilewright.kernels.shared.repack import in_format, repack
from tilewright.kernels.tiling.sizes import accumulator_dtype, has_costly_loads, index_type, multiples_of_8
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec
from tilewright.runtime.targets import Target


class _Way(Enum):
    DOT = auto()
    STRIPS = auto()
    WINOGRAD = auto()


class _Weights(NamedTuple):
    """Each group turns `depth` channels into `width`."""

    data: Spec
    groups: int
    depth: int
    width: int
    layout: WeightLayout


def _way(target: Target, x: Spec, window: Window, groups: int, outputs: int, *, backward: bool = False) -> _Way:
    # Strips could share a gradient of one channel, but their packed weights cannot be read backward for that.
    if depthwise.suits(target, groups, x.shape[1] // groups, outputs // groups) and (groups > 1 or not backward):
        return _Way.STRIPS
    return _Way.WINOGRAD if winograd.suits(target, x, window, groups, outputs) else _Way.DOT


def forward(plan: Plan, x: Spec, weight: Spec, window: Window, groups: int, epilogue: Epilogue) -> None:
    if not epilogue.out.numel():
        return
    _, channels, height, width = epilogue.out.shape
    x = in_format(plan, x, True)
    way, planes = _way(plan.target, x, window, groups, channels), _may_write_planes(plan.target, epilogue.out)
    # With one source channel, transposing the output would take longer than strips save.
    if way is _Way.STRIPS and planes and groups == 1 and channels >= plan.target.lanes:
        way = _Way.DOT
    w = _packed(plan, weight, groups, way is _Way.STRIPS, backward=False)
    epilogue = epilogue._replace(bias=None if epilogue.bias is None else plan.contiguous(epilogue.bias))
    if way is _Way.DOT and planes:
        _direct(plan, x, w, window, None, epilogue)
        return
    layout = OutLayout(0, height * width * channels, width * channels, channels)
    staged_pre = nullcontext() if epilogue.pre is None else _channels_last(plan, epilogue.pre)
    with _channels_last(plan, epilogue.out) as out, staged_pre as pre:
        _convolve(plan, way, x, w, window, layout, epilogue._replace(out=out, pre=pre))


def input_grad(plan: Plan, grad: Spec, weight: Spec, window: Window, groups: int, grad_x: Spec) -> None:
    if not grad_x.numel():
        return
    _, channels, height, width = grad_x.shape
    row, grad, is_strided = width * channels, in_format(plan, grad, True), window.down.stride * window.across.stride > 1
    ways = {
        (down, across): _way(plan.target, grad, Window(down.axis, across.axis), groups, channels, backward=True)
        for down, across in itertools.product(phases(window.down), phases(window.across))
    }
    w = _packed(plan, weight, groups, _Way.STRIPS in ways.values(), backward=True)
    planes = not is_strided and _Way.DOT in ways.values() and _may_write_planes(plan.target, grad_x)
    with nullcontext(grad_x) if planes else _channels_last(plan, grad_x) as out:
        for (down, across), way in ways.items():
            start = down.offset * row + across.offset * channels
            layout = OutLayout(start, height * row, window.down.stride * row, window.across.stride * channels)
            transposed = w._replace(depth=w.width, width=w.depth, layout=w.layout.of_phase(down, across))
            phase = Window(down.axis, across.axis)
            if plan.target.is_cpu and is_strided:
                # Checks cost a CPU little, and with them all phases share one compiled kernel.
                phase = Window(*(axis._replace(bound=axis.size) for axis in phase))
            if planes:
                _direct(plan, grad, transposed, phase, None, Epilogue(out))
            else:
                _convolve(plan, way, grad, transposed, phase, layout, Epilogue(out))


def weight_grad(plan: Plan, grad: Spec, x: Spec, window: Window, groups: int, grad_weight: Spec) -> None:
    if not grad_weight.numel():
        return
    x, grad = in_format(plan, x, True), in_format(plan, grad, True)
    way = _way(plan.target, x, window, groups, len(grad_weight))
    if way is _Way.STRIPS:
        depthwise.weight_grad(plan, grad, x, window, grad_weight)
        return
    with _channels_last(plan, grad_weight) as out:
        if way is _Way.WINOGRAD:
            finite = winograd.weight_grad(plan, grad, x, window, out)
            plan.glue(_weight_grad_unless_finite, finite, grad, x, window, groups, out)
        else:
            _direct_weight_grad(plan, grad, x, window, groups, out)


def _direct_weight_grad(plan: Plan, grad: Spec, x: Spec, window: Window, groups: int, out: Spec) -> None:
    target, (outputs, depth, rows, columns) = plan.target, out.shape
    pixels, width = len(x) * window.down.positions * window.across.positions, outputs // groups
    merged, run, runs = _runs(target, window, groups, depth)
    costly_loads = has_costly_loads(index_type(x, grad), depth, width)
    tile = tiles.conv_weight_grad(target, groups, pixels, width, run, runs, x.dtype, costly_loads)
    partials = out
    if tile.splits > 1:
        partials = plan.empty((1, tile.splits, outputs, rows * columns * depth), accumulator_dtype(x.dtype))
    plan.launch(
        kernels.weight_grad_kernel, (tile.splits * groups * runs * tile.tiles_in(width, run),),
        x_ptr=x, grad_ptr=grad, out_ptr=partials,
        window=window, pixels=pixels, groups=groups, depth=depth, width=width, splits=tile.splits,
        MERGED=merged, TRANSPOSED=merged and tiles.transposes_weight_grad(target, width, run),
        MULTIPLES_OF_8=multiples_of_8(target, depth, width), PRECISION=dot_precision(target, x.dtype, "conv"),
        INDEX=index_type(x, grad, partials), **tile.options(target, x.dtype),
    )  # fmt: skip
    if tile.splits > 1:
        finish_splits(plan, partials, Epilogue(out))


def _convolve(
    plan: Plan, way: _Way, x: Spec, w: _Weights, window: Window, layout: OutLayout, epilogue: Epilogue
) -> None:
    if way is _Way.STRIPS:
        depthwise.convolve(plan, x, w.data, w.layout, window, layout, epilogue)
    elif way is _Way.WINOGRAD:
        factors, unmasked = winograd.factors_of(plan, w.data, w.layout, w.depth, w.width)
        plan.glue(_by_winograd_if_right, factors, unmasked, x, w, window, layout, epilogue)
    else:
        _direct(plan, x, w, window, layout, epilogue)


def _direct(plan: Plan, x: Spec, w: _Weights, window: Window, layout: OutLayout | None, epilogue: Epilogue) -> None:
    """Without a `layout`, the output is a contiguous NCHW."""
    target, plane = plan.target, window.down.positions * window.across.positions
    pixels, index = len(x) * plane, index_type(x, w.data, epilogue.out)
    merged, run, runs = _runs(target, window, w.groups, w.depth)
    tile = tiles.conv(target, w.groups, pixels, w.width, run, runs, x.dtype, has_costly_loads(index, w.depth, w.width))
    plan.launch(
        kernels.conv_kernel, (w.groups * tile.tiles_in(pixels, w.width),),
        x_ptr=x, w_ptr=w.data, bias_ptr=epilogue.bias, **epilogue.activation_arguments(),
        window=window, w_layout=w.layout, out_layout=layout, plane=None if layout else plane,
        pixels=pixels, groups=w.groups, depth=w.depth, width=w.width,
        MERGED=merged, SCATTERED=merged and w.layout.tap_column != w.depth * w.layout.source_channel,
        MULTIPLES_OF_8=layout and multiples_of_8(target, w.depth, w.width, *w.layout, *layout),
        PRECISION=dot_precision(target, x.dtype, "conv"), INDEX=index, **tile.options(target, x.dtype),
    )  # fmt: skip


_planned_direct, _planned_direct_weight_grad = planned(_direct), planned(_direct_weight_grad)


def _by_winograd_if_right(factors: Tensor, unmasked: Tensor, x: Tensor, w: _Weights, *arguments: Any) -> None:
    if not (unmasked.all() and winograd.convolve(x, factors, *arguments).all()):
        _planned_direct(x, w, *arguments)


def _weight_grad_unless_finite(finite: Tensor, *arguments: Any) -> None:
    if not finite.all():
        _planned_direct_weight_grad(*arguments)


def _packed(plan: Plan, weight: Spec, groups: int, by_strips: bool, *, backward: bool) -> _Weights:
    outputs, depth, rows, columns = weight.shape
    each, width = rows * columns * depth, outputs // groups
    if by_strips:
        by_tap, layout = depthwise.packed(plan, weight, backward)
        return _Weights(by_tap, groups, depth, width, layout)
    layout = WeightLayout(0, columns * depth, depth, 1, each, width * each)
    return _Weights(in_format(plan, weight, True), groups, depth, width, layout)


def _runs(target: Target, window: Window, groups: int, depth: int) -> tuple[bool, int, int]:
    """Whether a line of taps makes one run, a run's length, and the number of runs."""
    down, across = window
    side_by_side = groups == 1 and across.dilation == 1 and across.taps > 1
    if side_by_side and tiles.merges_taps(target, depth, across.taps, across.bound is not None):
        return True, depth * across.taps, down.taps
    return False, depth, down.taps * across.taps


@contextmanager
def _channels_last(plan: Plan, out: Spec) -> Iterator[Spec]:
    """A channels-last tensor to write to, whose values end up in `out`."""
    if out.is_contiguous(memory_format=torch.channels_last):
        yield out
    else:
        yield (staging := plan.empty(out.shape, out.dtype, torch.channels_last))
        repack(plan, staging, out)


def _may_write_planes(target: Target, out: Spec) -> bool:
    """Whether the direct kernel should store NCHW itself, which saves a buffer and a pass."""
    if out.is_contiguous(memory_format=torch.channels_last):
        return False
    return tiles.writes_planes(target, out.shape[2] * out.shape[3])
