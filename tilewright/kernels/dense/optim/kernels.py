"""Optimizer kernels. A launch updates several dense tensors, or one with a `layout`.

`slots` holds a tuple for each parameter: its own pointer, its gradient's, and those of its state. They are arguments,
and not a table in memory, so a step copies nothing to the device and a CUDA graph can capture it. A 16-bit
parameter's tuple ends with its float32 master weight.
"""

# Tuples grow as a kernel is compiled.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from tilewright.kernels.dense.optim import formulas
from tilewright.kernels.shared import math
from tilewright.kernels.shared.strided import count_tiles, load_tile, locate

# Added to each size. Triton would compile anew for every place in the tuple where a size is 1.
SIZE_BIAS = tl.constexpr(16)
# The length of a row of the table that `adam_advance_kernel` writes.
COEFFICIENTS = tl.constexpr(6)


@triton.jit
def find_slot(slots, sizes, INDEX: tl.constexpr, SHARE: tl.constexpr):
    """Programs take the first slot in shares, then the second, and so on. `part` counts shares within the slot."""
    part = tl.program_id(0).to(INDEX)
    slot = tl.full((), 0, tl.int32)
    starts, size = slots[0], tl.cast(sizes[0], INDEX) - SIZE_BIAS
    for i in tl.static_range(1, len(slots)):
        parts = math.cdiv(size, SHARE)
        is_later = part >= parts
        part = tl.where(is_later, part - parts, part)
        slot = tl.where(is_later, i, slot)
        size = tl.where(is_later, tl.cast(sizes[i], INDEX) - SIZE_BIAS, size)
        chosen = ()
        for operand in tl.static_range(len(starts)):
            chosen += (tl.where(is_later, slots[i][operand], starts[operand]),)
        starts = chosen
    return starts, size, slot, part


@triton.jit
def _setting(ptr, value, DTYPE: tl.constexpr):
    """A hyperparameter that is either on the device or an argument."""
    if ptr is None:
        setting = tl.full((), value, DTYPE)
    else:
        setting = tl.load(ptr).to(DTYPE)
    return setting


@triton.jit
def _load_gradient(ptrs, mask, grad_scale_ptr, DTYPE: tl.constexpr, MAXIMIZE: tl.constexpr):
    """GradScaler expects to find the gradient unscaled after the step."""
    grad = load_tile(ptrs, mask, DTYPE)
    if grad_scale_ptr is not None:
        grad = math.divide(grad, tl.load(grad_scale_ptr).to(DTYPE))
        tl.store(ptrs, grad, mask)
    if MAXIMIZE:
        grad = -grad
    return grad


@triton.jit
def _load_weight(ptrs, masks, DTYPE: tl.constexpr, MASTERED: tl.constexpr):
    """Where a weight is not the rounding of its master, something else has written it, and the master is stale."""
    weight = load_tile(ptrs[0], masks[0], DTYPE)
    if MASTERED:
        master = load_tile(ptrs[len(ptrs) - 1], masks[len(ptrs) - 1], DTYPE)
        weight = tl.where(master.to(ptrs[0].dtype.element_ty).to(DTYPE) == weight, master, weight)
    return weight


@triton.jit
def _store_weight(ptrs, masks, weight, MASTERED: tl.constexpr):
    tl.store(ptrs[0], weight, masks[0])
    if MASTERED:
        tl.store(ptrs[len(ptrs) - 1], weight, masks[len(ptrs) - 1])


@triton.jit
def sgd_kernel(
    slots,
    sizes,
    layout,
    INDEX: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
    grad_scale_ptr,
    found_inf_ptr,
    lr_ptr,
    lr: tl.float64,
    momentum: tl.float64,
    grad_share: tl.float64,
    weight_decay: tl.float64,
    DECAYS: tl.constexpr,
    NESTEROV: tl.constexpr,
    MAXIMIZE: tl.constexpr,
):
    """A slot's state, if it has any, is the momentum buffer."""
    if found_inf_ptr is not None:
        if tl.load(found_inf_ptr) != 0:
            return
    starts, size, _, part = find_slot(slots, sizes, INDEX, STEPS * BLOCK_ROWS * BLOCK_COLUMNS)
    dtype: tl.constexpr = tl.float64 if starts[0].dtype.element_ty == tl.float64 else tl.float32
    mastered: tl.constexpr = starts[0].dtype.element_ty.primitive_bitwidth == 16
    rate = _setting(lr_ptr, lr, dtype)

    first = part * STEPS
    for step in range(tl.minimum(STEPS, count_tiles(size, layout, INDEX, BLOCK_ROWS, BLOCK_COLUMNS) - first)):
        ptrs, masks = locate(starts, size, layout, first + step, BLOCK_ROWS, BLOCK_COLUMNS)
        weight = _load_weight(ptrs, masks, dtype, mastered)
        direction = _load_gradient(ptrs[1], masks[1], grad_scale_ptr, dtype, MAXIMIZE)
        if DECAYS:
            direction += weight * tl.full((), weight_decay, dtype)
        if len(ptrs) > (3 if mastered else 2):
            velocity = load_tile(ptrs[2], masks[2], dtype)
            direction, velocity = formulas.sgd_momentum(
                direction, velocity, tl.full((), momentum, dtype), tl.full((), grad_share, dtype), NESTEROV
            )
            tl.store(ptrs[2], velocity, masks[2])
        _store_weight(ptrs, masks, weight - rate * direction, mastered)


@triton.jit
def adam_advance_kernel(
    table_ptr,
    step_ptrs,
    found_inf_ptr,
    lr_ptr,
    beta1_ptr,
    beta2_ptr,
    lr: tl.float64,
    beta1: tl.float64,
    beta2: tl.float64,
    weight_decay: tl.float64,
):
    """Each program, of one warp, counts a parameter's step and works out its coefficients in float64."""
    if found_inf_ptr is not None:
        if tl.load(found_inf_ptr) != 0:
            return
    slot = tl.program_id(0)
    step_ptr = step_ptrs[0]
    for i in tl.static_range(1, len(step_ptrs)):
        step_ptr = tl.where(slot == i, step_ptrs[i], step_ptr)
    step = tl.load(step_ptr).to(tl.float64) + 1
    tl.store(step_ptr, step)

    rate = _setting(lr_ptr, lr, tl.float64)
    mean_decay, square_decay = _setting(beta1_ptr, beta1, tl.float64), _setting(beta2_ptr, beta2, tl.float64)
    row_ptr = table_ptr + slot * COEFFICIENTS
    tl.store(row_ptr, 1 - mean_decay)
    tl.store(row_ptr + 1, square_decay)
    tl.store(row_ptr + 2, 1 - square_decay)
    tl.store(row_ptr + 3, rate / formulas.bias_correction(mean_decay, step))
    tl.store(row_ptr + 4, 1 / math.sqrt(formulas.bias_correction(square_decay, step)))
    tl.store(row_ptr + 5, 1 - rate * tl.full((), weight_decay, tl.float64))


@triton.jit
def adam_kernel(
    slots,
    sizes,
    layout,
    INDEX: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
    grad_scale_ptr,
    found_inf_ptr,
    table_ptr,
    eps: tl.float64,
    weight_decay: tl.float64,
    COUPLED_DECAY: tl.constexpr,
    MAXIMIZE: tl.constexpr,
):
    """A slot's state is the two moments and, for AMSGrad, the largest second moment so far."""
    if found_inf_ptr is not None:
        if tl.load(found_inf_ptr) != 0:
            return
    starts, size, slot, part = find_slot(slots, sizes, INDEX, STEPS * BLOCK_ROWS * BLOCK_COLUMNS)
    dtype: tl.constexpr = table_ptr.dtype.element_ty
    mastered: tl.constexpr = starts[0].dtype.element_ty.primitive_bitwidth == 16
    row_ptr = table_ptr + slot * COEFFICIENTS
    mean_share, beta2, square_share = tl.load(row_ptr), tl.load(row_ptr + 1), tl.load(row_ptr + 2)
    step_size, root_correction, shrink = tl.load(row_ptr + 3), tl.load(row_ptr + 4), tl.load(row_ptr + 5)

    first = part * STEPS
    for step in range(tl.minimum(STEPS, count_tiles(size, layout, INDEX, BLOCK_ROWS, BLOCK_COLUMNS) - first)):
        ptrs, masks = locate(starts, size, layout, first + step, BLOCK_ROWS, BLOCK_COLUMNS)
        weight = _load_weight(ptrs, masks, dtype, mastered)
        mean = load_tile(ptrs[2], masks[2], dtype)
        square = load_tile(ptrs[3], masks[3], dtype)
        grad = _load_gradient(ptrs[1], masks[1], grad_scale_ptr, dtype, MAXIMIZE)
        if COUPLED_DECAY:
            grad += weight * tl.full((), weight_decay, dtype)
        mean, square = formulas.adam_moments(grad, mean, square, mean_share, beta2, square_share)
        tl.store(ptrs[2], mean, masks[2])
        tl.store(ptrs[3], square, masks[3])
        if len(ptrs) > (5 if mastered else 4):
            square = math.maximum(square, load_tile(ptrs[4], masks[4], dtype))
            tl.store(ptrs[4], square, masks[4])
        change = formulas.adam_change(mean, square, step_size, root_correction, tl.full((), eps, dtype))
        _store_weight(ptrs, masks, weight * shrink - change, mastered)
