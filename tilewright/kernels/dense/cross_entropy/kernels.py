"""Cross entropy from logits, which are read once in each direction.

A row's loss is the sum over classes of -q * log_softmax(x), where q = weight * (keep * target + spread), and the
target is one-hot when it is a label. The forward pass saves three planes of statistics: each row's maximum, the
logarithm of its sum of exponentials, and its sum of q. The mean's denominator follows them. The first two are kept
apart because their sum loses digits when the logits are large.
"""

import triton
import triton.language as tl

from tilewright.kernels.shared.math import divide, finite_shift
from tilewright.kernels.shared.rows import (
    add_exponentials,
    program_rows,
    row_starts,
    tile_mask,
    tile_pointers,
)


@triton.jit
def _class_weights(weight_ptr, weight_stride, classes, mask, FLOAT: tl.constexpr):
    if weight_ptr is None:
        weights = tl.full(classes.shape, 1, FLOAT)
    else:
        weights = tl.load(weight_ptr + classes * weight_stride, mask, 0).to(FLOAT)
    return weights


@triton.jit
def _labels(target_rows, present, classes, ignore_index, INDEX: tl.constexpr):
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
def cross_entropy_forward(
    x_ptr,
    target_ptr,
    weight_ptr,
    loss_ptr,
    stats_ptr,
    partials_ptr,
    sizes,
    x_strides,
    target_strides,
    stats_strides,
    weight_stride,
    row_count,
    ignore_index,
    keep: tl.float64,
    spread: tl.float64,
    SMOOTHED: tl.constexpr,
    REDUCTION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
):
    FLOAT: tl.constexpr = stats_ptr.dtype.element_ty
    PROBABILITIES: tl.constexpr = target_ptr.dtype.element_ty.is_floating()
    keep, spread = tl.full([], keep, FLOAT), tl.full([], spread, FLOAT)
    row_count = tl.cast(row_count, INDEX)
    outer, rows = program_rows(sizes, BLOCK_ROWS, INDEX)
    present = rows < sizes[1]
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
    for start in range(0, tl.cast(sizes[0], INDEX), BLOCK_COLUMNS):
        columns = start + tl.arange(0, BLOCK_COLUMNS).to(INDEX)
        mask = tile_mask(sizes, rows, columns)
        x = tl.load(tile_pointers(x_rows, x_strides, columns), mask, float("-inf")).to(FLOAT)
        old_shift = finite_shift(peak)
        peak, total = add_exponentials(peak, total, x)
        if PROBABILITIES or SMOOTHED:
            is_class = columns < sizes[0]
            weights = _class_weights(weight_ptr, weight_stride, columns, is_class, FLOAT)
            q = spread * weights[None, :]
            if PROBABILITIES:
                target = tl.load(tile_pointers(target_rows, target_strides, columns), mask, 0).to(FLOAT)
                q += keep * (weights[None, :] * target)
                target_mass += tl.sum(weights[None, :] * target, 1)
            shift = finite_shift(peak)
            shortfall += mass * (shift - old_shift) + tl.sum(
                tl.where(is_class[None, :], q * (shift[:, None] - x), 0), 1
            )
            weight_mass += tl.sum(tl.where(is_class, weights, 0))
            mass = keep * target_mass + spread * weight_mass

    log_total = tl.log(total)
    loss = shortfall + mass * log_total
    if PROBABILITIES:
        counted = present & (sizes[0] > 0)
        row_weight = tl.where(counted, 1, 0).to(FLOAT)
    else:
        labels, counted, allowed = _labels(target_rows, present, sizes[0], ignore_index, INDEX)
        tl.device_assert(allowed, "cross_entropy: a target is out of bounds")
        row_weight = tl.where(counted, _class_weights(weight_ptr, weight_stride, labels, counted, FLOAT), 0)
        chosen = tl.load(x_rows + labels * x_strides[0], counted, 0).to(FLOAT)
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


@triton.jit(do_not_specialize=["count", "row_count"])
def cross_entropy_total(partials_ptr, loss_ptr, stats_ptr, count, row_count, MEAN: tl.constexpr, BLOCK: tl.constexpr):
    """One program adds up `count` partial losses and denominators, in a fixed order."""
    losses = tl.zeros([BLOCK], partials_ptr.dtype.element_ty)
    weights = tl.zeros([BLOCK], partials_ptr.dtype.element_ty)
    for start in range(0, count, BLOCK):
        offs = start + tl.arange(0, BLOCK)
        losses += tl.load(partials_ptr + offs, offs < count, 0)
        weights += tl.load(partials_ptr + count + offs, offs < count, 0)
    _store_total(loss_ptr, stats_ptr + 3 * tl.cast(row_count, tl.int64), tl.sum(losses), tl.sum(weights), MEAN)


@triton.jit(do_not_specialize=["ignore_index", "row_count"])
def cross_entropy_backward(
    x_ptr,
    target_ptr,
    weight_ptr,
    grad_ptr,
    stats_ptr,
    dx_ptr,
    dtarget_ptr,
    dweight_terms_ptr,
    sizes,
    x_strides,
    target_strides,
    grad_strides,
    stats_strides,
    out_strides,
    weight_stride,
    row_count,
    ignore_index,
    keep: tl.float64,
    spread: tl.float64,
    MEAN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
):
    """Each of the three outputs may be None. They all have the logits' shape, and `out_strides`."""
    FLOAT: tl.constexpr = stats_ptr.dtype.element_ty
    PROBABILITIES: tl.constexpr = target_ptr.dtype.element_ty.is_floating()
    keep, spread = tl.full([], keep, FLOAT), tl.full([], spread, FLOAT)
    row_count = tl.cast(row_count, INDEX)
    outer, rows = program_rows(sizes, BLOCK_ROWS, INDEX)
    present = rows < sizes[1]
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
        labels, counted, _ = _labels(target_rows, present, sizes[0], ignore_index, INDEX)
        grad = tl.where(counted, grad, 0)
    grad = grad[:, None]

    for start in range(0, tl.cast(sizes[0], INDEX), BLOCK_COLUMNS):
        columns = start + tl.arange(0, BLOCK_COLUMNS).to(INDEX)
        mask = tile_mask(sizes, rows, columns)
        log_p = tl.load(tile_pointers(x_rows, x_strides, columns), mask, 0).to(FLOAT) - peak - log_total
        weights = _class_weights(weight_ptr, weight_stride, columns, columns < sizes[0], FLOAT)[None, :]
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


@triton.jit
def rescaled(inputs, parameter, VALUE: tl.constexpr, BACKWARD: tl.constexpr, CURVATURE: tl.constexpr):
    """A formula for `map_kernel`. When every row is ignored, the mean's factor is infinite and its gradients zero."""
    return (tl.where(inputs[0] == 0, 0, inputs[0] * inputs[1]),)
