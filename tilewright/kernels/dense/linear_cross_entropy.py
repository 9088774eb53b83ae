"""The cross entropy of a linear layer, a chunk of rows at a time.

A sweep makes each chunk's logits, takes their loss, and can add their share to the gradients before it moves on. If
the loss is one number, those sums lack only a factor, so the forward pass makes them and no product is repeated.
"""

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.kernels.dense.cross_entropy import Loss, empty_loss, gradients_into, loss_into, total_into
from tilewright.kernels.dense.elementwise import map_into
from tilewright.kernels.dense.gemm import multiply
from tilewright.kernels.shared.epilogue import Epilogue
from tilewright.kernels.shared.sums import sum_into
from tilewright.kernels.tiling.sizes import accumulator_dtype, cdiv
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec
from tilewright.runtime.targets import Target

# Fewer logits than this are not worth the launches of another chunk.
_FEWEST_LOGITS = 2**20
# Scaled gradients of the logits stay below 2 to this power, which leaves float16 a little room.
_FLOAT16_EXPONENT = 14
_SMALLEST_BOUND = 2.0**-64


@triton.jit
def rescaled(inputs, parameter, VALUE: tl.constexpr, BACKWARD: tl.constexpr, CURVATURE: tl.constexpr):
    """A formula for `map_kernel`. When every row is ignored, the mean's factor is infinite and its gradients zero."""
    total, factor = inputs
    return (tl.where(total == 0, 0, total * factor),)


def chunk_rows(target: Target, rows: int, logits_per_row: int) -> int:
    """How many rows of a linear layer's logits to hold at once: an eighth of a large batch, and half of a small one.

    Each chunk reads and writes the whole weight gradient, and it takes `enough` rows to hide that behind arithmetic.
    """
    enough = 256 if target.is_cpu else 2048
    share = max(cdiv(rows, 8), min(cdiv(rows, 2), 128))
    count = max(min(share, enough), _FEWEST_LOGITS // max(logits_per_row, 1), 1)
    # Every chunk then starts on an address that is as well aligned as the first one's.
    return count if count < 16 else cdiv(count, 16) * 16


class Layer(NamedTuple):
    """`x` is (rows, features), and `matrix` is (classes, ..., features) in the same dtype."""

    x: Spec
    matrix: Spec
    bias: Spec | None


class Sums(NamedTuple):
    """What a sweep adds up for the layer's gradients. They include `grad` only if it has a value for each row."""

    x: Spec | None
    matrix: Spec | None
    bias: Spec | None


def empty_results(
    plan: Plan, x: Spec, matrix: Spec, reduction: str, dtype: torch.dtype, wanted: Sequence[bool]
) -> tuple[Spec, Spec, Sums]:
    """The loss, what the sums must be divided by, and the sums."""
    out = plan.empty((x.shape[0], *matrix.shape[1:-1]) if reduction == "none" else (), dtype)
    pairs = zip((x.shape, matrix.shape, matrix.shape[:-1]), wanted, strict=True)
    sums = Sums(*(plan.empty(shape, accumulator_dtype(x.dtype)) if want else None for shape, want in pairs))
    return out, plan.empty((), accumulator_dtype(dtype)), sums


def sweep(
    plan: Plan, layer: Layer, loss: Loss, rows_at_once: int, out: Spec, divisor: Spec, sums: Sums,
    grad: Spec | None = None, dtarget: Spec | None = None, dweight: Spec | None = None,
) -> None:  # fmt: skip
    """Fill `empty_results`. With `grad`, it can finish the gradients of the probabilities and the class weights too."""
    x, (*class_shape, features), per_row = layer.x, layer.matrix.shape, loss.reduction == "none"
    width, starts = prod(class_shape), range(0, len(x), rows_at_once)
    matrix = plan.reshape(layer.matrix, (width, features))
    bias = None if layer.bias is None else plan.reshape(layer.bias, (width,))
    has_sums = any(each is not None for each in sums)
    scale = plan.fill(plan.empty((), divisor.dtype), 1)
    scaled_grad = grad if per_row and grad is not None else scale
    if has_sums and x.dtype == torch.float16:
        plan.glue(_raise_for_float16, scale, grad if per_row else None, loss.weight, loss.target)
        if per_row:
            plan.glue(Tensor.mul_, scaled_grad := plan.copy(plan.empty(out.shape, scale.dtype), scaled_grad), scale)
    has_target_gradients = dtarget is not None or dweight is not None
    if grad is not None and has_target_gradients and loss.reduction == "mean":
        plan.glue(Tensor.div_, grad := plan.copy(plan.empty((), scale.dtype), grad), len(x) * prod(class_shape[1:]))
    for total in (sums.matrix, sums.bias, dweight):
        if total is not None:
            plan.fill(total, 0)

    partials = plan.empty((2, len(starts)), divisor.dtype)
    for number, start in enumerate(starts):
        rows = slice(start, start + rows_at_once)
        # No chunk knows the denominator of a mean.
        chunk_loss = loss._replace(target=loss.target[rows], reduction="none" if per_row else "sum")
        # The logits are never rounded to 16 bits. As scratch, each chunk's take the place of the last one's.
        logits = plan.empty((len(x[rows]), *class_shape), accumulator_dtype(x.dtype))
        multiply(plan, x[rows], matrix.mT, Epilogue(logits.view((len(logits), width)), bias=bias))
        chunk_out, stats = empty_loss(plan, logits, chunk_loss.reduction, divisor.dtype)
        loss_into(plan, chunk_out, stats, logits, chunk_loss)
        if per_row:
            plan.copy(out[rows], chunk_out)
        else:
            plan.copy(partials[0, number], chunk_out)
            plan.copy(partials[1, number], stats[-1])
        if grad is not None and has_target_gradients:
            terms = None if dweight is None else plan.empty(logits.shape, dweight.dtype)
            chunk_dtarget = None if dtarget is None else dtarget[rows]
            gradients_into(plan, grad[rows] if per_row else grad, logits, stats, chunk_loss, None, chunk_dtarget, terms)
            if dweight is not None and terms is not None:
                _add_sum(plan, dweight.view((len(dweight), *[1] * (terms.ndim - 2))), terms)
        if has_sums:
            dlogits = logits if logits.dtype == x.dtype else plan.empty(logits.shape, x.dtype)
            gradients_into(plan, scaled_grad[rows] if per_row else scaled_grad, logits, stats, chunk_loss, dlogits)
            _add_layer_gradients(plan, x, matrix, rows, dlogits, sums)

    if not per_row:
        total_into(plan, out, divisor, partials, loss.reduction)
    plan.glue(Tensor.mul_ if loss.reduction == "mean" else Tensor.copy_, divisor, scale)


def _add_layer_gradients(plan: Plan, x: Spec, matrix: Spec, rows: slice, dlogits: Spec, sums: Sums) -> None:
    flat = dlogits.view((len(dlogits), len(matrix)))
    if sums.x is not None:
        multiply(plan, flat, matrix, Epilogue(sums.x[rows]))
    if sums.matrix is not None:
        total = sums.matrix.view(matrix.shape)
        multiply(plan, flat.mT, x[rows], Epilogue(total, bias=total))
    if sums.bias is not None:
        _add_sum(plan, sums.bias, dlogits)


def _add_sum(plan: Plan, total: Spec, terms: Spec) -> None:
    sum_into(plan, share := plan.empty(total.shape, total.dtype), terms)
    plan.glue(Tensor.add_, total, share)


def _raise_for_float16(scale: Tensor, row_grads: Tensor | None, weight: Tensor | None, target: Tensor) -> None:
    """Turn a `scale` of 1 into the power of two that lifts the logits' gradients to the top of float16's range.

    The caller's loss scale cannot do that, as it arrives only in backward. One of 50,000 equal shares is subnormal.
    """
    factors = [row_grads, weight]
    if target.is_floating_point():
        # Nothing makes a row of probabilities add up to 1. Smoothing adds at most that.
        factors.append(torch.linalg.vector_norm(target, 1, dim=1).clamp(min=1))
    for factor in factors:
        if factor is not None and factor.numel():
            scale *= factor.abs().max()
    scale.copy_(_FLOAT16_EXPONENT - scale.clamp(min=_SMALLEST_BOUND).frexp().exponent).exp2_()


@planned
def finish_gradients(
    plan: Plan, grad: Spec, x: Spec, matrix: Spec, bias: Spec | None, divisor: Spec, *sums: Spec | None
) -> Iterator[tuple[Spec | None, ...]]:
    """The layer's gradients from their sums. This is the only time that they are rounded to 16 bits."""
    gradients = tuple(
        None if total is None or like is None else plan.empty(like.shape, like.dtype)
        for like, total in zip((x, matrix, bias), sums, strict=True)
    )
    yield gradients
    plan.glue(Tensor.div_, factor := plan.copy(plan.empty((), divisor.dtype), grad), divisor)
    for gradient, total in zip(gradients, sums, strict=True):
        if gradient is not None and total is not None and total.numel():
            map_into(plan, (gradient,), rescaled, (total, factor))
