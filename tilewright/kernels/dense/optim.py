"""SGD and Adam, on many parameters a launch. The order of operations is PyTorch's."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.shared import math
from tilewright.kernels.shared.batches import Slot, batches, find_slot, padded
from tilewright.kernels.shared.strided import count_tiles, load_tile, locate
from tilewright.kernels.tiling.sizes import accumulator_dtype
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Scalar, Spec

# Places in a slot. That of a 16-bit parameter ends with its float32 master weight.
WEIGHT, GRAD, VELOCITY = map(tl.constexpr, range(3))
MEAN, SQUARE, LARGEST_SQUARE = map(tl.constexpr, range(2, 5))
# The length of a row of the table that `adam_advance_kernel` writes.
COEFFICIENTS = tl.constexpr(6)


@triton.jit
def sgd_momentum(grad, velocity, momentum, grad_share, NESTEROV: tl.constexpr):
    """The direction of the step, and the new velocity."""
    velocity = velocity * momentum + grad * grad_share
    if NESTEROV:
        direction = grad + velocity * momentum
    else:
        direction = velocity
    return direction, velocity


@triton.jit
def adam_moments(grad, mean, square, mean_share, beta2, square_share):
    """A share is one minus a beta, taken in float64. Starting from the nearer end keeps the mean exact at both."""
    is_slow = mean_share < 0.5
    mean = tl.where(is_slow, mean, grad) + tl.where(is_slow, mean_share, mean_share - 1) * (grad - mean)
    return mean, square * beta2 + square_share * grad * grad


@triton.jit
def adam_change(mean, square, step_size, root_correction, eps):
    return math.divide(step_size * mean, math.sqrt(square) * root_correction + eps)


@triton.jit
def bias_correction(beta, step):
    return 1 - tl.exp(step * tl.log(beta))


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
    weight = load_tile(ptrs[WEIGHT], masks[WEIGHT], DTYPE)
    if MASTERED:
        master = load_tile(ptrs[len(ptrs) - 1], masks[len(ptrs) - 1], DTYPE)
        weight = tl.where(master.to(ptrs[WEIGHT].dtype.element_ty).to(DTYPE) == weight, master, weight)
    return weight


@triton.jit
def _store_weight(ptrs, masks, weight, MASTERED: tl.constexpr):
    tl.store(ptrs[WEIGHT], weight, masks[WEIGHT])
    if MASTERED:
        tl.store(ptrs[len(ptrs) - 1], weight, masks[len(ptrs) - 1])


@triton.jit
def sgd_kernel(
    slots, sizes, layout, grad_scale_ptr, found_inf_ptr,
    lr_ptr, lr: tl.float64, momentum: tl.float64, grad_share: tl.float64, weight_decay: tl.float64,
    DECAYS: tl.constexpr, NESTEROV: tl.constexpr, MAXIMIZE: tl.constexpr,
    INDEX: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """A slot's state, if it has any, is the momentum buffer."""
    if found_inf_ptr is not None:
        if tl.load(found_inf_ptr) != 0:
            return
    starts, size, _, part = find_slot(slots, sizes, INDEX, STEPS * BLOCK_ROWS * BLOCK_COLUMNS)
    dtype: tl.constexpr = tl.float64 if starts[WEIGHT].dtype.element_ty == tl.float64 else tl.float32
    mastered: tl.constexpr = starts[WEIGHT].dtype.element_ty.primitive_bitwidth == 16
    rate = _setting(lr_ptr, lr, dtype)

    first = part * STEPS
    for step in range(tl.minimum(STEPS, count_tiles(size, layout, INDEX, BLOCK_ROWS, BLOCK_COLUMNS) - first)):
        ptrs, masks = locate(starts, size, layout, first + step, BLOCK_ROWS, BLOCK_COLUMNS)
        weight = _load_weight(ptrs, masks, dtype, mastered)
        direction = _load_gradient(ptrs[GRAD], masks[GRAD], grad_scale_ptr, dtype, MAXIMIZE)
        if DECAYS:
            direction += weight * tl.full((), weight_decay, dtype)
        if len(ptrs) > VELOCITY + mastered:
            velocity = load_tile(ptrs[VELOCITY], masks[VELOCITY], dtype)
            direction, velocity = sgd_momentum(
                direction, velocity, tl.full((), momentum, dtype), tl.full((), grad_share, dtype), NESTEROV
            )
            tl.store(ptrs[VELOCITY], velocity, masks[VELOCITY])
        _store_weight(ptrs, masks, weight - rate * direction, mastered)


@triton.jit
def adam_advance_kernel(
    table_ptr, step_ptrs, found_inf_ptr, lr_ptr, beta1_ptr, beta2_ptr,
    lr: tl.float64, beta1: tl.float64, beta2: tl.float64, weight_decay: tl.float64,
):  # fmt: skip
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
    tl.store(row_ptr + 3, rate / bias_correction(mean_decay, step))
    tl.store(row_ptr + 4, 1 / math.sqrt(bias_correction(square_decay, step)))
    tl.store(row_ptr + 5, 1 - rate * tl.full((), weight_decay, tl.float64))


@triton.jit
def adam_kernel(
    slots, sizes, layout, grad_scale_ptr, found_inf_ptr,
    table_ptr, eps: tl.float64, weight_decay: tl.float64, COUPLED_DECAY: tl.constexpr, MAXIMIZE: tl.constexpr,
    INDEX: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """A slot's state is the two moments and, for AMSGrad, the largest second moment so far."""
    if found_inf_ptr is not None:
        if tl.load(found_inf_ptr) != 0:
            return
    starts, size, slot, part = find_slot(slots, sizes, INDEX, STEPS * BLOCK_ROWS * BLOCK_COLUMNS)
    dtype: tl.constexpr = table_ptr.dtype.element_ty
    mastered: tl.constexpr = starts[WEIGHT].dtype.element_ty.primitive_bitwidth == 16
    row_ptr = table_ptr + slot * COEFFICIENTS
    mean_share, beta2, square_share = tl.load(row_ptr), tl.load(row_ptr + 1), tl.load(row_ptr + 2)
    step_size, root_correction, shrink = tl.load(row_ptr + 3), tl.load(row_ptr + 4), tl.load(row_ptr + 5)

    first = part * STEPS
    for step in range(tl.minimum(STEPS, count_tiles(size, layout, INDEX, BLOCK_ROWS, BLOCK_COLUMNS) - first)):
        ptrs, masks = locate(starts, size, layout, first + step, BLOCK_ROWS, BLOCK_COLUMNS)
        weight = _load_weight(ptrs, masks, dtype, mastered)
        mean = load_tile(ptrs[MEAN], masks[MEAN], dtype)
        square = load_tile(ptrs[SQUARE], masks[SQUARE], dtype)
        grad = _load_gradient(ptrs[GRAD], masks[GRAD], grad_scale_ptr, dtype, MAXIMIZE)
        if COUPLED_DECAY:
            grad += weight * tl.full((), weight_decay, dtype)
        mean, square = adam_moments(grad, mean, square, mean_share, beta2, square_share)
        tl.store(ptrs[MEAN], mean, masks[MEAN])
        tl.store(ptrs[SQUARE], square, masks[SQUARE])
        if len(ptrs) > LARGEST_SQUARE + mastered:
            square = math.maximum(square, load_tile(ptrs[LARGEST_SQUARE], masks[LARGEST_SQUARE], dtype))
            tl.store(ptrs[LARGEST_SQUARE], square, masks[LARGEST_SQUARE])
        change = adam_change(mean, square, step_size, root_correction, tl.full((), eps, dtype))
        _store_weight(ptrs, masks, weight * shrink - change, mastered)


class Setting(NamedTuple):
    """A hyperparameter that is read from the device if it has a `tensor`."""

    tensor: Spec | None
    number: Scalar


class Scaling(NamedTuple):
    """What GradScaler gives a step."""

    grad_scale_ptr: Spec | None
    found_inf_ptr: Spec | None


def sgd_update(
    plan: Plan, slots: Sequence[Slot], scaling: Scaling, lr: Setting, momentum: Scalar, grad_share: Scalar,
    weight_decay: Scalar | None, nesterov: bool, maximize: bool,
) -> None:  # fmt: skip
    """A slot is a parameter, its gradient and, with momentum, its buffer. `grad_share` is one minus the dampening."""
    for batch in batches(plan.target, slots):
        plan.launch(
            sgd_kernel,
            (batch.programs,),
            **batch.arguments,
            **scaling._asdict(),
            lr_ptr=lr.tensor,
            lr=lr.number,
            momentum=momentum,
            grad_share=grad_share,
            weight_decay=0.0 if weight_decay is None else weight_decay,
            DECAYS=weight_decay is not None,
            NESTEROV=nesterov,
            MAXIMIZE=maximize,
        )


def adam_update(
    plan: Plan, slots: Sequence[Slot], steps: Sequence[Spec], scaling: Scaling, lr: Setting, beta1: Setting,
    beta2: Setting, eps: Scalar, weight_decay: Scalar | None, decoupled: bool, maximize: bool,
) -> None:  # fmt: skip
    """A slot is a parameter, its gradient, its two moments and, for AMSGrad, the largest second moment."""
    decay = 0.0 if weight_decay is None else weight_decay
    for batch in batches(plan.target, slots, [step.dtype for step in steps]):
        table = plan.empty((batch.capacity, COEFFICIENTS.value), accumulator_dtype(slots[batch.members[0]][0].dtype))
        plan.launch(
            adam_advance_kernel,
            (len(batch.members),),
            table_ptr=table,
            step_ptrs=padded([steps[number] for number in batch.members], batch.capacity),
            found_inf_ptr=scaling.found_inf_ptr,
            lr_ptr=lr.tensor,
            beta1_ptr=beta1.tensor,
            beta2_ptr=beta2.tensor,
            lr=lr.number,
            beta1=beta1.number,
            beta2=beta2.number,
            weight_decay=decay if decoupled else 0.0,
            num_warps=1,
        )
        plan.launch(
            adam_kernel,
            (batch.programs,),
            **batch.arguments,
            **scaling._asdict(),
            table_ptr=table,
            eps=eps,
            weight_decay=decay,
            COUPLED_DECAY=weight_decay is not None and not decoupled,
            MAXIMIZE=maximize,
        )
