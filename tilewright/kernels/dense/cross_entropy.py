"""Cross entropy from logits of shape (batch, classes, ...), which are read once in each direction.

A row's loss is the sum over classes of -q * log_softmax(x), where q = weight * (keep * target + spread), and the
target is one-hot when it is a label. The forward pass saves three planes of statistics: each row's maximum, the
logarithm of its sum of exponentials, and its sum of q. The mean's denominator follows them. The first two are kept
apart because their sum loses digits when the logits are large.
"""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.kernels.shared.math import divide, finite_shift
from tilewright.kernels.shared.rows import (
    RowTile,
    add_exponentials,
    gpu_row_tile,
    program_rows,
    row_starts,
    rows_of,
    tile_mask,
    tile_pointers,
)
from tilewright.kernels.tiling.choice import tunable
from tilewright.kernels.tiling.limits import row_space
from tilewright.kernels.tiling.sizes import accumulator_dtype, index_type, power_of_two
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Sizes, Spec, dense_strides
from tilewright.runtime.targets import Target

STATS_PER_ROW = 3
_PARTIALS_BLOCK = 1024


@triton.jit
def class_weights(weight_ptr, weight_stride, classes, mask, FLOAT: tl.constexpr):
    if weight_ptr is None:
        weights = tl.full(classes.shape, 1, FLOAT)
    else:
        weights = tl.load(weight_ptr + classes * weight_stride, mask, 0).to(FLOAT)
    return weights


@triton.jit
def load_labels(target_rows, present, classes, ignore_index, INDEX: tl.constexpr):
    """Each row's class, whether the row counts, and whether its label is allowed. A row that does not count gets 0."""
    labels = tl.load(target_rows, present, 0).to(tl.int64)
    wanted = present & (labels != ignore_index)
    counted = wanted & (labels >= 0) & (labels < classes)
    return tl.where(counted, labels, 0).to(INDEX), counted, counted == wanted


@triton.jit
def _store_total(loss_ptr, denominator_ptr, loss, denominator, MEAN: tl.constexpr):
    tl.store(loss_ptr, divide(loss, denominator) if MEAN else loss)
    tl.store(denominator_ptr, denominator)


@triton.jit(do_not_specialize=["ignore_index", "row_count"])
def cross_entropy_forward_kernel(
    x_ptr, target_ptr, weight_ptr, loss_ptr, stats_ptr, partials_ptr,
    sizes, x_strides, target_strides, stats_strides, weight_stride, row_count,
    ignore_index, keep: tl.float64, spread: tl.float64, SMOOTHED: tl.constexpr, REDUCTION: tl.constexpr,
    INDEX: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    FLOAT: tl.constexpr = stats_ptr.dtype.element_ty
    PROBABILITIES: tl.constexpr = target_ptr.dtype.element_ty.is_floating()
    keep, spread = tl.full([], keep, FLOAT), tl.full([], spread, FLOAT)
    row_count = tl.cast(row_count, INDEX)
    outer, rows = program_rows(sizes, BLOCK_ROWS, INDEX)
    present = rows < sizes.rows
    x_rows = row_starts(x_ptr, x_strides, sizes, outer, rows)
    target_rows = row_starts(target_ptr, target_strides, sizes, outer, rows)

    peak = tl.full([BLOCK_ROWS], float("-inf"), FLOAT)
    total = tl.zeros([BLOCK_ROWS], FLOAT)
    # The sums of q and of q * (peak - x), leaving out a label's own share.
    mass = tl.zeros([BLOCK_ROWS], FLOAT)
    shortfall = tl.zeros([BLOCK_ROWS], FLOAT)
    # Adding up many copies of `spread` would round the same way each time, so it is factored out of the mass.
    target_mass = tl.zeros([BLOCK_ROWS], FLOAT)
    weight_mass = tl.zeros([], FLOAT)
    for start in range(0, tl.cast(sizes.columns, INDEX), BLOCK_COLUMNS):
        columns = start + tl.arange(0, BLOCK_COLUMNS).to(INDEX)
        mask = tile_mask(sizes, rows, columns)
        x = tl.load(tile_pointers(x_rows, x_strides, columns), mask, float("-inf")).to(FLOAT)
        old_shift = finite_shift(peak)
        peak, total = add_exponentials(peak, total, x)
        if PROBABILITIES or SMOOTHED:
            is_class = columns < sizes.columns
            weights = class_weights(weight_ptr, weight_stride, columns, is_class, FLOAT)
            q = spread * weights[None, :]
            if PROBABILITIES:
                target = tl.load(tile_pointers(target_rows, target_strides, columns), mask, 0).to(FLOAT)
                q += keep * (weights[None, :] * target)
                target_mass += tl.sum(weights[None, :] * target, 1)
            shift = finite_shift(peak)
            terms = tl.where(is_class[None, :], q * (shift[:, None] - x), 0)
            shortfall += mass * (shift - old_shift) + tl.sum(terms, 1)
            weight_mass += tl.sum(tl.where(is_class, weights, 0))
            mass = keep * target_mass + spread * weight_mass

    log_total = tl.log(total)
    loss = shortfall + mass * log_total
    if PROBABILITIES:
        counted = present & (sizes.columns > 0)
        row_weight = tl.where(counted, 1, 0).to(FLOAT)
    else:
        labels, counted, allowed = load_labels(target_rows, present, sizes.columns, ignore_index, INDEX)
        tl.device_assert(allowed, "cross_entropy: a target is out of bounds")
        row_weight = tl.where(counted, class_weights(weight_ptr, weight_stride, labels, counted, FLOAT), 0)
        chosen = tl.load(x_rows + labels * x_strides.column, counted, 0).to(FLOAT)
        loss += keep * row_weight * (peak - chosen + log_total)
        mass += keep * row_weight
    loss = tl.where(counted, loss, 0)

    stats_rows = row_starts(stats_ptr, stats_strides, sizes, outer, rows)
    tl.store(stats_rows, peak, present)
    tl.store(stats_rows + row_count, log_total, present)
    tl.store(stats_rows + 2 * row_count, mass, present)
    if REDUCTION == "none":
        tl.store(row_starts(loss_ptr, stats_strides, sizes, outer, rows), loss, present)
    elif partials_ptr is None:
        _store_total(loss_ptr, stats_ptr + 3 * row_count, tl.sum(loss), tl.sum(row_weight), REDUCTION == "mean")
    else:
        partial_ptr = partials_ptr + tl.program_id(0)
        tl.store(partial_ptr, tl.sum(loss))
        tl.store(partial_ptr + tl.num_programs(0), tl.sum(row_weight))


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["denominator_ptr"])
def cross_entropy_total_kernel(partials_ptr, loss_ptr, denominator_ptr, count, MEAN: tl.constexpr, BLOCK: tl.constexpr):
    """One program adds up `count` partial losses and denominators, in a fixed order."""
    losses = tl.zeros([BLOCK], partials_ptr.dtype.element_ty)
    weights = tl.zeros([BLOCK], partials_ptr.dtype.element_ty)
    for start in range(0, count, BLOCK):
        offs = start + tl.arange(0, BLOCK)
        losses += tl.load(partials_ptr + offs, offs < count, 0)
        weights += tl.load(partials_ptr + count + offs, offs < count, 0)
    _store_total(loss_ptr, denominator_ptr, tl.sum(losses), tl.sum(weights), MEAN)


@triton.jit(do_not_specialize=["ignore_index", "row_count"])
def cross_entropy_backward_kernel(
    x_ptr, target_ptr, weight_ptr, grad_ptr, stats_ptr, dx_ptr, dtarget_ptr, dweight_terms_ptr,
    sizes, x_strides, target_strides, grad_strides, stats_strides, out_strides, weight_stride, row_count,
    ignore_index, keep: tl.float64, spread: tl.float64, MEAN: tl.constexpr,
    INDEX: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Each of the three outputs may be None. They all have the logits' shape, and `out_strides`."""
    FLOAT: tl.constexpr = stats_ptr.dtype.element_ty
    PROBABILITIES: tl.constexpr = target_ptr.dtype.element_ty.is_floating()
    keep, spread = tl.full([], keep, FLOAT), tl.full([], spread, FLOAT)
    row_count = tl.cast(row_count, INDEX)
    outer, rows = program_rows(sizes, BLOCK_ROWS, INDEX)
    present = rows < sizes.rows
    x_rows = row_starts(x_ptr, x_strides, sizes, outer, rows)
    target_rows = row_starts(target_ptr, target_strides, sizes, outer, rows)
    out_rows = row_starts(0, out_strides, sizes, outer, rows)

    stats_rows = row_starts(stats_ptr, stats_strides, sizes, outer, rows)
    peak = tl.load(stats_rows, present, 0)[:, None]
    log_total = tl.load(stats_rows + row_count, present, 0)[:, None]
    mass = tl.load(stats_rows + 2 * row_count, present, 0)[:, None]
    if grad_strides is None:
        grad = tl.full([BLOCK_ROWS], tl.load(grad_ptr).to(FLOAT), FLOAT)
    else:
        grad = tl.load(row_starts(grad_ptr, grad_strides, sizes, outer, rows), present, 0).to(FLOAT)
    if MEAN:
        grad = divide(grad, tl.load(stats_ptr + 3 * row_count))
    if not PROBABILITIES:
        labels, counted, _ = load_labels(target_rows, present, sizes.columns, ignore_index, INDEX)
        grad = tl.where(counted, grad, 0)
    grad = grad[:, None]

    for start in range(0, tl.cast(sizes.columns, INDEX), BLOCK_COLUMNS):
        columns = start + tl.arange(0, BLOCK_COLUMNS).to(INDEX)
        mask = tile_mask(sizes, rows, columns)
        log_p = tl.load(tile_pointers(x_rows, x_strides, columns), mask, 0).to(FLOAT) - peak - log_total
        weights = class_weights(weight_ptr, weight_stride, columns, columns < sizes.columns, FLOAT)[None, :]
        if PROBABILITIES:
            smoothed = keep * tl.load(tile_pointers(target_rows, target_strides, columns), mask, 0).to(FLOAT) + spread
        else:
            smoothed = tl.where(columns[None, :] == labels[:, None], keep + spread, spread)
        offs = tile_pointers(out_rows, out_strides, columns)
        if dx_ptr is not None:
            tl.store(dx_ptr + offs, grad * (mass * tl.exp(log_p) - weights * smoothed), mask)
        if dtarget_ptr is not None:
            tl.store(dtarget_ptr + offs, -grad * keep * weights * log_p, mask)
        if dweight_terms_ptr is not None:
            tl.store(dweight_terms_ptr + offs, -grad * smoothed * log_p, mask)


@tunable(row_space("classes"))
def cross_entropy_tile(target: Target, classes: int, count: int, interleaved: bool, is_double: bool) -> RowTile:
    """Each row is streamed once, so a tile need not hold a whole one."""
    if not target.is_cpu:
        largest, per_thread = (1024, 4) if is_double else (4096, 8)
        return gpu_row_tile(target, classes, count, interleaved, largest, per_thread)
    if interleaved:
        return RowTile(power_of_two(count, 16, 256), power_of_two(classes, 2, 8), 1)
    # Short steps along a row let the prefetcher work while the exponentials are computed.
    columns = power_of_two(classes, 2, 256)
    return RowTile(1024 // columns, columns, 1)


class Loss(NamedTuple):
    """What the logits are judged by. A float `target` holds probabilities, and `weight` has a value for each class."""

    target: Spec
    weight: Spec | None
    reduction: str
    ignore_index: int
    smoothing: float

    def arguments(self, classes: int) -> dict[str, Any]:
        return dict(
            target_ptr=self.target, weight_ptr=self.weight, ignore_index=self.ignore_index,
            weight_stride=None if self.weight is None else self.weight.stride(0),
            keep=1.0 - self.smoothing, spread=self.smoothing / max(classes, 1),
        )  # fmt: skip


@planned
def cross_entropy_forward(
    plan: Plan, x: Spec, target: Spec, weight: Spec | None,
    reduction: str, ignore_index: int, smoothing: float, dtype: torch.dtype,
) -> Iterator[tuple[Spec, Spec]]:  # fmt: skip
    out, stats = empty_loss(plan, x, reduction, dtype)
    yield out, stats
    loss_into(plan, out, stats, x, Loss(target, weight, reduction, ignore_index, smoothing))


def empty_loss(plan: Plan, x: Spec, reduction: str, dtype: torch.dtype) -> tuple[Spec, Spec]:
    """The loss, and the statistics that the backward pass needs."""
    shape, is_reduced = (x.shape[0], *x.shape[2:]), reduction != "none"
    stats = plan.empty((STATS_PER_ROW * prod(shape) + int(is_reduced),), accumulator_dtype(dtype))
    return plan.empty(() if is_reduced else shape, dtype), stats


def loss_into(plan: Plan, out: Spec, stats: Spec, x: Spec, loss: Loss) -> None:
    rows = rows_of(x.shape, 1, x.strides, strides_against(loss.target, x), strides_of_stats(x))
    sizes, (x_strides, target_strides, stats_strides) = rows.sizes, rows.strides
    tile = cross_entropy_tile(plan.target, sizes.columns, sizes.rows, rows.interleaved, stats.dtype == torch.float64)
    programs = rows.programs(tile.rows)
    # A lone program writes the total itself.
    partials = None if loss.reduction == "none" or programs == 1 else plan.empty((2, programs), stats.dtype)
    plan.launch(
        cross_entropy_forward_kernel, (programs,),
        x_ptr=x, loss_ptr=out, stats_ptr=stats, partials_ptr=partials, row_count=len(stats) // STATS_PER_ROW,
        sizes=sizes, x_strides=x_strides, target_strides=target_strides, stats_strides=stats_strides,
        **loss.arguments(sizes.columns), SMOOTHED=loss.smoothing > 0, REDUCTION=loss.reduction,
        INDEX=index_type(x, loss.target, loss.weight, stats), **tile.options(), debug=True, sanitize_overflow=False,
    )  # fmt: skip
    if partials is not None:
        total_into(plan, out, stats[-1], partials, loss.reduction)


def total_into(plan: Plan, out: Spec, denominator: Spec, partials: Spec, reduction: str) -> None:
    """`partials` is a row of losses and a row of denominators."""
    plan.launch(
        cross_entropy_total_kernel, (1,), partials_ptr=partials, loss_ptr=out, denominator_ptr=denominator,
        count=partials.shape[1], MEAN=reduction == "mean", BLOCK=_PARTIALS_BLOCK,
    )  # fmt: skip


@planned
def cross_entropy_backward(
    plan: Plan, grad: Spec, x: Spec, target: Spec, weight: Spec | None, stats: Spec,
    reduction: str, ignore_index: int, smoothing: float, wanted: Sequence[bool],
) -> Iterator[tuple[Spec | None, ...]]:  # fmt: skip
    """The gradients of the logits and the probabilities, and each row's share of that of the weights."""
    pairs = zip((x, target, stats), wanted, strict=True)
    dx, dtarget, dweight_terms = (plan.empty_like(x, each.dtype) if want else None for each, want in pairs)
    yield dx, dtarget, dweight_terms
    loss = Loss(target, weight, reduction, ignore_index, smoothing)
    gradients_into(plan, grad, x, stats, loss, dx, dtarget, dweight_terms)


def gradients_into(
    plan: Plan, grad: Spec, x: Spec, stats: Spec, loss: Loss,
    dx: Spec | None = None, dtarget: Spec | None = None, dweight_terms: Spec | None = None,
) -> None:  # fmt: skip
    """The outputs have the logits' shape, any dtype and one layout. `dx` may be `x` itself."""
    out = next(each for each in (dx, dtarget, dweight_terms) if each is not None)
    by_row = strides_against(grad, x) if loss.reduction == "none" else None
    rows = rows_of(x.shape, 1, x.strides, strides_against(loss.target, x), by_row, strides_of_stats(x), out.strides)
    sizes, (x_strides, target_strides, grad_strides, stats_strides, out_strides) = rows.sizes, rows.strides
    tile = cross_entropy_tile(plan.target, sizes.columns, sizes.rows, rows.interleaved, stats.dtype == torch.float64)
    plan.launch(
        cross_entropy_backward_kernel, (rows.programs(tile.rows),),
        x_ptr=x, grad_ptr=grad, stats_ptr=stats, dx_ptr=dx, dtarget_ptr=dtarget, dweight_terms_ptr=dweight_terms,
        sizes=sizes, x_strides=x_strides, target_strides=target_strides, grad_strides=grad_strides,
        stats_strides=stats_strides, out_strides=out_strides, row_count=len(stats) // STATS_PER_ROW,
        **loss.arguments(sizes.columns), MEAN=loss.reduction == "mean",
        INDEX=index_type(x, loss.target, loss.weight, grad, stats), **tile.options(),
    )  # fmt: skip


def strides_against(tensor: Spec, x: Spec) -> Sizes:
    """Its strides against the logits. A tensor without the class dimension repeats along it."""
    return tensor.strides if tensor.ndim == x.ndim else (tensor.stride(0), 0, *tensor.strides[1:])


def strides_of_stats(x: Spec) -> Sizes:
    batch, *others = dense_strides((x.shape[0], *x.shape[2:]))
    return batch, 0, *others
