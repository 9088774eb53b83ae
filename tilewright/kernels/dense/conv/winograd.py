"""When a convolution takes Winograd's method, and the plans of its passes.

The method's differences turn an infinity into NaN, so each pass reports whether all its results were finite.
A source that meets a weight of zero leaves a trace of rounding, which would break a masked layer's causality, so the
weights' kernel reports whether every tap is in use. The direct kernel serves where either is not so.
"""

import math
from typing import Any, NamedTuple

import torch

from tilewright.kernels.dense.conv import winograd_kernels as kernels
from tilewright.kernels.dense.conv.geometry import OutLayout, WeightLayout, Window
from tilewright.kernels.dense.conv.winograd_kernels import Pixels, Points, Squares
from tilewright.kernels.shared.dot import SMALLEST, dot_precision
from tilewright.kernels.shared.epilogue import Epilogue
from tilewright.kernels.shared.repack import transpose_into
from tilewright.kernels.tiling.choice import TileChoice
from tilewright.kernels.tiling.sizes import cdiv, index_type
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec
from tilewright.runtime.targets import Target

# A cache line between the points spreads them over the cache's sets.
_GAP = 16


class Method(NamedTuple):
    """`uses_winograd` is for the other two passes. `side` is that of every dot, and the weight gradient takes a
    `chunk` of squares at once.
    """

    uses_winograd: bool
    for_weight_grad: bool
    side: int
    chunk: int
    workers: int


@TileChoice
def method(target: Target, squares: int, pixels: int, depth: int, width: int) -> Method:
    """Transforms cost as much as they save if channels are few, or if the weights outnumber the pixels."""
    fewer = min(depth, width)
    # A GPU would rather use its tensor cores, and a plan there must not read back whether all was finite.
    pays = target.is_cpu and fewer >= 64 and squares >= 128 and pixels >= 3 * squares
    # The transforms magnify a product's rounding. With sums longer than 64 the error can pass twice PyTorch's.
    side = 64 if target.is_cpu else SMALLEST
    return Method(pays and 2 * squares >= fewer, pays, side, 4 * side, target.processors)


def _method_for(target: Target, x: Spec, window: Window, width: int) -> tuple[Method, Squares]:
    height, length = window.down.positions, window.across.positions
    rows, columns = cdiv(height, 2), cdiv(length, 2)
    squares = Squares(len(x) * rows * columns, rows, columns)
    return method(target, squares.count, len(x) * height * length, x.shape[1], width), squares


def suits(target: Target, x: Spec, window: Window, groups: int, width: int, for_weight_grad: bool) -> bool:
    is_plain_3x3 = groups == 1 and [(each.taps, each.stride, each.dilation) for each in window.axes] == [(3, 1, 1)] * 2
    if x.dtype != torch.float32 or not is_plain_3x3:
        return False
    chosen, _ = _method_for(target, x, window, width)
    return chosen.for_weight_grad if for_weight_grad else chosen.uses_winograd


def _share_out(workers: int, squares: int, panels: int, fewest_squares: int) -> tuple[int, int]:
    """Into how many shares the squares and the panels go, none of them empty.

    Programs that share squares repeat their transform. But each share of squares reads or writes all the weights.
    """
    divisors = [count for count in range(1, min(workers, panels) + 1) if workers % count == panels % count == 0]
    shares = next((count for count in divisors if squares * count >= fewest_squares * workers), divisors[-1])
    return cdiv(squares, cdiv(squares, workers // shares)), shares


def _points(values: Spec, rows: int, side: int) -> Points:
    return Points(values, values.stride(0), values.stride(1), rows * side)


def _empty_points(plan: Plan, outer: int, points: int, panels: int, rows: int, side: int) -> Points:
    return _points(plan.empty((outer, points, panels * rows * side + _GAP), torch.float32), rows, side)


def _geometry(plan: Plan, x: Spec, window: Window, width: int) -> dict[str, Any]:
    (down, across, _), (chosen, squares) = window, _method_for(plan.target, x, window, width)
    return dict(
        x_ptr=x, squares=squares, sources=Pixels(down.size, across.size, x.shape[1], down.start, across.start),
        outputs=Pixels(down.positions, across.positions, width), SIDE=chosen.side, LANES=plan.target.lanes,
        PRECISION=dot_precision(plan.target, x.dtype, "conv"),
    )  # fmt: skip


def factors_of(
    plan: Plan, x: Spec, weight: Spec, weights: WeightLayout, window: Window, width: int
) -> tuple[Spec, Spec]:
    """A channels-last weight at the points, and flags that are all true if `convolve` may take it."""
    depth, side = x.shape[1], _method_for(plan.target, x, window, width)[0].side
    if weights.output_channel != 1:
        taps = weight.numel() // width
        transpose_into(plan, weight, by_source := plan.empty((taps, width), weight.dtype), 1, width, taps)
        start, tap_row, tap_column, source_channel, *_ = (stride * width for stride in weights)
        weight, weights = by_source, WeightLayout(start, tap_row, tap_column, source_channel, 1, 0)
    factors, unmasked = _empty_points(plan, cdiv(width, side), 16, 1, depth, side), plan.empty((depth,), torch.bool)
    plan.launch(
        kernels.winograd_weights_kernel, (depth,),
        w_ptr=weight, factors=factors, unmasked_ptr=unmasked, layout=weights, width=width,
        INDEX=index_type(weight, factors.ptr), SIDE=side, LANES=plan.target.lanes,
    )  # fmt: skip
    return factors.ptr, unmasked


@planned
def convolve(
    plan: Plan, x: Spec, factors: Spec, width: int, window: Window, layout: OutLayout, epilogue: Epilogue
) -> Spec:
    """Returns flags, which are all true if the result is right."""
    (*_, side, _, workers), squares = _method_for(plan.target, x, window, width)
    splits, panel_shares = _share_out(workers, squares.count, len(factors), 2 * side)
    scratch = _empty_points(plan, programs := splits * panel_shares, 16, cdiv(x.shape[1], side), side, side)
    plan.launch(
        kernels.winograd_kernel, (programs,), **_geometry(plan, x, window, width),
        factors=_points(factors, x.shape[1], side), scratch=scratch, bias_ptr=epilogue.bias,
        **epilogue.activation_arguments(), finite_ptr=(finite := plan.empty((programs,), torch.bool)),
        layout=layout, panel_shares=panel_shares, INDEX=index_type(x, factors, scratch.ptr, epilogue.out),
    )  # fmt: skip
    return finite


def weight_grad(plan: Plan, grad: Spec, x: Spec, window: Window, out: Spec) -> Spec:
    """All are channels-last. Returns flags, which are all true if the result is right."""
    width, depth, _, _ = out.shape
    (*_, side, chunk, workers), squares = _method_for(plan.target, x, window, width)
    # Four programs take the points down of each share.
    teams, panels = workers // math.gcd(workers, 4), cdiv(width, side)
    splits, panel_shares = _share_out(teams, squares.count, panels, chunk)
    chunk, programs = min(chunk, cdiv(squares.count, splits)), 4 * splits * panel_shares
    scratch = _empty_points(plan, programs, 4, cdiv(depth, side) + cdiv(panels, panel_shares), chunk, side)
    partials, finite = plan.empty((splits, 4, width, 3 * depth), x.dtype), plan.empty((width,), torch.bool)
    plan.launch(
        kernels.winograd_weight_grad_kernel, (programs,), **_geometry(plan, x, window, width),
        grad_ptr=grad, scratch=scratch, partials_ptr=partials, panel_shares=panel_shares, chunk=chunk,
        INDEX=index_type(x, grad, scratch.ptr, partials),
    )  # fmt: skip
    plan.launch(
        kernels.winograd_taps_kernel, (width,),
        partials_ptr=partials, out_ptr=out, finite_ptr=finite, line=3 * depth, width=width, splits=splits,
        INDEX=index_type(partials), LANES=plan.target.lanes,
    )  # fmt: skip
    return finite
