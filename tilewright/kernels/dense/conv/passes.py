"""Plan the three passes of a convolution. Tensors that are not dense and channels-last are repacked in each call.

Tensors may be images or volumes. The window alone tells them apart once they are `_stacked`.
"""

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


def _way(
    target: Target,
    x: Spec,
    window: Window,
    groups: int,
    outputs: int,
    *,
    backward: bool = False,
    for_weights: bool = False,
) -> _Way:
    # Strips could share a gradient of one channel, but their packed weights cannot be read backward for that.
    if depthwise.suits(target, groups, x.shape[1] // groups, outputs // groups) and (groups > 1 or not backward):
        return _Way.STRIPS
    return _Way.WINOGRAD if winograd.suits(target, x, window, groups, outputs, for_weights) else _Way.DOT


def _stacked(plan: Plan, x: Spec) -> Spec:
    """A volume as an image with its slices one below the other. Of a dense volume in either format, that is a view."""
    if x.ndim == 4:
        return x
    shape = (*x.shape[:2], x.shape[2] * x.shape[3], x.shape[4])
    viewed = x.view_or_none(shape)
    return in_format(plan, x, True).view(shape) if viewed is None else viewed


def _stacked_epilogue(plan: Plan, epilogue: Epilogue) -> Epilogue:
    out, pre, bias = epilogue[:3]
    pre, bias = None if pre is None else _stacked(plan, pre), None if bias is None else plan.contiguous(bias)
    return epilogue._replace(out=_stacked(plan, out), pre=pre, bias=bias)


def forward(plan: Plan, x: Spec, weight: Spec, window: Window, groups: int, epilogue: Epilogue) -> None:
    if not epilogue.out.numel():
        return
    _, channels, *sizes = epilogue.out.shape
    x, epilogue = in_format(plan, _stacked(plan, x), True), _stacked_epilogue(plan, epilogue)
    way, planes = _way(plan.target, x, window, groups, channels), _may_write_planes(plan.target, epilogue.out)
    # With one source channel, transposing the output would take longer than strips save.
    if way is _Way.STRIPS and planes and groups == 1 and channels >= plan.target.lanes:
        way = _Way.DOT
    w = _packed(plan, weight, window, groups, way is _Way.STRIPS, backward=False)
    if way is _Way.DOT and planes:
        _direct(plan, x, w, window, None, epilogue)
        return
    with _staged(plan, epilogue) as staged:
        _convolve(plan, way, x, w, window, OutLayout.of(channels, sizes, [0] * len(sizes), [1] * len(sizes)), staged)


def input_grad(plan: Plan, grad: Spec, weight: Spec, window: Window, groups: int, epilogue: Epilogue) -> None:
    """With a bias or an activation, this is a transposed convolution."""
    if not epilogue.out.numel():
        return
    (_, channels, *sizes), strides = epilogue.out.shape, [axis.stride for axis in window.axes]
    grad, epilogue = in_format(plan, _stacked(plan, grad), True), _stacked_epilogue(plan, epilogue)
    ways = {
        phase: _way(plan.target, grad, Window.of([each.axis for each in phase]), groups, channels, backward=True)
        for phase in itertools.product(*map(phases, window.axes))
    }
    w = _packed(plan, weight, window, groups, _Way.STRIPS in ways.values(), backward=True)
    is_strided = max(strides) > 1
    planes = not is_strided and _Way.DOT in ways.values() and _may_write_planes(plan.target, epilogue.out)
    with nullcontext(epilogue) if planes else _staged(plan, epilogue) as staged:
        for phase, way in ways.items():
            transposed = w._replace(depth=w.width, width=w.depth, layout=w.layout.of_phase(phase))
            axes = [each.axis for each in phase]
            if plan.target.is_cpu and is_strided:
                # Checks cost a CPU little, and with them all phases share one compiled kernel.
                axes = [axis._replace(bound=axis.size) for axis in axes]
            if planes:
                _direct(plan, grad, transposed, Window.of(axes), None, staged)
            else:
                layout = OutLayout.of(channels, sizes, [each.offset for each in phase], strides)
                _convolve(plan, way, grad, transposed, Window.of(axes), layout, staged)


def weight_grad(plan: Plan, grad: Spec, x: Spec, window: Window, groups: int, grad_weight: Spec) -> None:
    if not grad_weight.numel():
        return
    x, grad = (in_format(plan, _stacked(plan, each), True) for each in (x, grad))
    grad_weight = _stacked(plan, grad_weight)
    way = _way(plan.target, x, window, groups, len(grad_weight), for_weights=True)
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
    pixels, width = len(x) * window.lines * window.across.positions, outputs // groups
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
        factors, unmasked = winograd.factors_of(plan, x, w.data, w.layout, window, w.width)
        plan.glue(_by_winograd_if_right, factors, unmasked, x, w, window, layout, epilogue)
    else:
        _direct(plan, x, w, window, layout, epilogue)


def _direct(plan: Plan, x: Spec, w: _Weights, window: Window, layout: OutLayout | None, epilogue: Epilogue) -> None:
    """Without a `layout`, the output is a contiguous NCHW."""
    target, plane = plan.target, window.lines * window.across.positions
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
    if not (unmasked.all() and winograd.convolve(x, factors, w.width, *arguments).all()):
        _planned_direct(x, w, *arguments)


def _weight_grad_unless_finite(finite: Tensor, *arguments: Any) -> None:
    if not finite.all():
        _planned_direct_weight_grad(*arguments)


def _packed(plan: Plan, weight: Spec, window: Window, groups: int, by_strips: bool, *, backward: bool) -> _Weights:
    weight = _stacked(plan, weight)
    outputs, depth, rows, columns = weight.shape
    each, width = rows * columns * depth, outputs // groups
    if by_strips:
        by_tap, layout = depthwise.packed(plan, weight, window, backward)
        return _Weights(by_tap, groups, depth, width, layout)
    layout = WeightLayout(0, columns * depth, depth, 1, each, width * each, window.down.taps * columns * depth)
    return _Weights(in_format(plan, weight, True), groups, depth, width, layout)


def _runs(target: Target, window: Window, groups: int, depth: int) -> tuple[bool, int, int]:
    """Whether a line of taps makes one run, a run's length, and the number of runs."""
    across = window.across
    side_by_side = groups == 1 and across.dilation == 1 and across.taps > 1
    if side_by_side and tiles.merges_taps(target, depth, across.taps, across.bound is not None):
        return True, depth * across.taps, window.tap_lines
    return False, depth, window.tap_lines * across.taps


@contextmanager
def _channels_last(plan: Plan, out: Spec) -> Iterator[Spec]:
    """A channels-last tensor to write to, whose values end up in `out`."""
    if out.is_contiguous(memory_format=torch.channels_last):
        yield out
    else:
        yield (staging := plan.empty(out.shape, out.dtype, torch.channels_last))
        repack(plan, staging, out)


@contextmanager
def _staged(plan: Plan, epilogue: Epilogue) -> Iterator[Epilogue]:
    staged_pre = nullcontext() if epilogue.pre is None else _channels_last(plan, epilogue.pre)
    with _channels_last(plan, epilogue.out) as out, staged_pre as pre:
        yield epilogue._replace(out=out, pre=pre)


def _may_write_planes(target: Target, out: Spec) -> bool:
    """Whether the direct kernel should store NCHW itself, which saves a buffer and a pass."""
    if out.is_contiguous(memory_format=torch.channels_last):
        return False
    return tiles.writes_planes(target, out.shape[2] * out.shape[3])
