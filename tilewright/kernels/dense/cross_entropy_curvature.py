"""The derivative of cross entropy's backward pass. cross_entropy.py defines the terms.

That pass gives `grad` times `mass * p - q` for the logits, `-keep * weight * log p` for the probabilities, and
`-smoothed * log p` for the weights' terms. `outers` are the gradients of those three, and any may be None.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.dense.cross_entropy import (
    STATS_PER_ROW,
    Loss,
    class_weights,
    cross_entropy_tile,
    load_labels,
    strides_against,
    strides_of_stats,
)
from tilewright.kernels.shared.math import divide
from tilewright.kernels.shared.rows import program_rows, row_starts, rows_of, tile_mask, tile_pointers
from tilewright.kernels.shared.sums import sum_into
from tilewright.kernels.tiling.sizes import index_type
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec


class Gradients(NamedTuple):
    """Each is contiguous, with the logits' shape."""

    logits: Any
    target: Any
    weight_terms: Any


@triton.jit(do_not_specialize=["ignore_index", "row_count"])
def cross_entropy_double_backward_kernel(
    x_ptr, target_ptr, weight_ptr, grad_ptr, stats_ptr, outers, results, dgrad_ptr,
    sizes, x_strides, target_strides, grad_strides, stats_strides, out_strides, weight_stride, row_count,
    ignore_index, keep: tl.float64, spread: tl.float64, MEAN: tl.constexpr,
    INDEX: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """A first sweep takes each row's sums, and a second writes the results."""
    FLOAT: tl.constexpr = stats_ptr.dtype.element_ty
    PROBABILITIES: tl.constexpr = target_ptr.dtype.element_ty.is_floating()
    keep, spread, row_count = tl.full([], keep, FLOAT), tl.full([], spread, FLOAT), tl.cast(row_count, INDEX)
    block, rows = program_rows(sizes, BLOCK_ROWS, INDEX)
    present = rows < sizes.rows
    counted = present
    x_rows, out_rows = row_starts(x_ptr, x_strides, sizes, block, rows), row_starts(0, out_strides, sizes, block, rows)
    target_rows = row_starts(target_ptr, target_strides, sizes, block, rows)
    stats_rows = row_starts(stats_ptr, stats_strides, sizes, block, rows)
    peak, log_total = tl.load(stats_rows, present, 0)[:, None], tl.load(stats_rows + row_count, present, 0)[:, None]
    mass = tl.load(stats_rows + 2 * row_count, present, 0)[:, None]
    if not PROBABILITIES:
        labels, counted, _ = load_labels(target_rows, present, sizes.columns, ignore_index, INDEX)
    share = tl.full([BLOCK_ROWS], 1, FLOAT)
    if MEAN:
        share = divide(share, tl.load(stats_ptr + 3 * row_count))
    grad = tl.load(row_starts(grad_ptr, grad_strides, sizes, block, rows), present, 0).to(FLOAT)
    grad = tl.where(counted, grad * share, 0)[:, None]

    mean_outer, total_pull, dgrad = tl.zeros_like(peak), tl.zeros_like(peak), tl.zeros_like(peak)
    for WRITES in tl.static_range(2):
        for start in range(0, tl.cast(sizes.columns, INDEX), BLOCK_COLUMNS):
            columns = start + tl.arange(0, BLOCK_COLUMNS).to(INDEX)
            mask, offs = tile_mask(sizes, rows, columns), tile_pointers(out_rows, out_strides, columns)
            log_p = tl.load(tile_pointers(x_rows, x_strides, columns), mask, 0).to(FLOAT) - peak - log_total
            p = tl.where(mask, tl.exp(log_p), 0)
            weights = class_weights(weight_ptr, weight_stride, columns, columns < sizes.columns, FLOAT)[None, :]
            if PROBABILITIES:
                target = tl.load(tile_pointers(target_rows, target_strides, columns), mask, 0).to(FLOAT)
                smoothed = keep * target + spread
            else:
                smoothed = tl.where(columns[None, :] == labels[:, None], keep + spread, spread)
            # `pull` is what multiplies -log p.
            outer, pull = tl.zeros_like(p), tl.zeros_like(p)
            if outers.logits is not None:
                outer = tl.load(outers.logits + offs, mask, 0).to(FLOAT)
            if outers.target is not None:
                of_target = keep * tl.load(outers.target + offs, mask, 0).to(FLOAT)
                pull += weights * of_target
            if outers.weight_terms is not None:
                of_terms = tl.load(outers.weight_terms + offs, mask, 0).to(FLOAT)
                pull += smoothed * of_terms
            if WRITES:
                tl.store(results.logits + offs, grad * (p * (mass * (outer - mean_outer) + total_pull) - pull), mask)
                dtarget, dweight = weights * (mean_outer - outer), smoothed * (mean_outer - outer)
                if outers.weight_terms is not None:
                    dtarget -= of_terms * log_p
                if outers.target is not None:
                    dweight -= of_target * log_p
                if results.target is not None:
                    tl.store(results.target + offs, grad * keep * dtarget, mask)
                if results.weight_terms is not None:
                    tl.store(results.weight_terms + offs, grad * dweight, mask)
            else:
                terms = outer * (mass * p - weights * smoothed)
                if outers.target is not None or outers.weight_terms is not None:
                    terms -= tl.where(mask, pull * log_p, 0)
                mean_outer += tl.sum(outer * p, 1, keep_dims=True)
                total_pull += tl.sum(pull, 1, keep_dims=True)
                dgrad += tl.sum(terms, 1, keep_dims=True)
    dgrad_rows = row_starts(dgrad_ptr, stats_strides, sizes, block, rows)
    tl.store(dgrad_rows, tl.where(counted, tl.sum(dgrad, 1) * share, 0), present)


@planned
def cross_entropy_double_backward(
    plan: Plan, of_logits: Spec | None, of_target: Spec | None, of_weight_terms: Spec | None,
    grad: Spec, x: Spec, target: Spec, weight: Spec | None, stats: Spec,
    reduction: str, ignore_index: int, smoothing: float, wanted: Sequence[bool],
) -> Iterator[tuple[Spec | None, ...]]:  # fmt: skip
    """The gradient of `grad`, and then the three that the backward pass gives. `wanted` is about the last two."""
    optional = (
        plan.empty(x.shape, like.dtype) if want else None for like, want in zip((target, stats), wanted, strict=True)
    )
    results = Gradients(plan.empty(x.shape, x.dtype), *optional)
    yield (dgrad := plan.empty(grad.shape, grad.dtype)), *results
    given = of_logits, of_target, of_weight_terms
    outers = Gradients(*(None if each is None else plan.contiguous(each.expand(x.shape)) for each in given))
    by_row, loss = (
        plan.empty((len(x), *x.shape[2:]), stats.dtype),
        Loss(target, weight, reduction, ignore_index, smoothing),
    )
    strides = strides_against(target, x), strides_against(grad.expand(by_row.shape), x), strides_of_stats(x)
    rows = rows_of(x.shape, 1, x.strides, *strides, results.logits.strides)
    sizes, (x_strides, target_strides, grad_strides, stats_strides, out_strides) = rows.sizes, rows.strides
    tile = cross_entropy_tile.default(plan.target, min(sizes.columns, 1024), sizes.rows, rows.interleaved, True)
    plan.launch(
        cross_entropy_double_backward_kernel, (rows.programs(tile.rows),),
        x_ptr=x, grad_ptr=grad, stats_ptr=stats, outers=outers, results=results, dgrad_ptr=by_row,
        sizes=sizes, x_strides=x_strides, target_strides=target_strides, grad_strides=grad_strides,
        stats_strides=stats_strides, out_strides=out_strides, row_count=len(stats) // STATS_PER_ROW,
        **loss.arguments(sizes.columns), MEAN=reduction == "mean",
        INDEX=index_type(x, target, weight, grad, stats), **tile.options(),
    )  # fmt: skip
    sum_into(plan, dgrad, by_row)
