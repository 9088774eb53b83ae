"""Rotary position embedding: elementwise formulas over the two members of each pair of features."""

import triton
import triton.language as tl

from tilewright.kernels.dense.elementwise import map_into
from tilewright.kernels.shared.sums import sum_into
from tilewright.kernels.tiling.sizes import accumulator_dtype
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec


@triton.jit
def _turned(inputs, sign, VALUE: tl.constexpr, BACKWARD: tl.constexpr, CURVATURE: tl.constexpr):
    """A cosine and a sine for the pair, or one for each member."""
    if len(inputs) == 4:
        first, second, first_cos, first_sin = inputs
        second_cos, second_sin = first_cos, first_sin
    else:
        first, second, first_cos, second_cos, first_sin, second_sin = inputs
    return first * first_cos - second * (first_sin * sign), second * second_cos + first * (second_sin * sign)


@triton.jit
def _of_each_member(inputs, p, VALUE: tl.constexpr, BACKWARD: tl.constexpr, CURVATURE: tl.constexpr):
    first_grad, second_grad, first, second = inputs
    return first_grad * first, second_grad * second, -first_grad * second, second_grad * first


@triton.jit
def _of_the_pair(inputs, p, VALUE: tl.constexpr, BACKWARD: tl.constexpr, CURVATURE: tl.constexpr):
    first_cos, second_cos, first_sin, second_sin = _of_each_member(inputs, p, VALUE, BACKWARD, CURVATURE)
    return first_cos + second_cos, first_sin + second_sin


def _count_pairs(x: Spec, cos: Spec) -> int:
    return min(cos.shape[-1], x.shape[-1] // 2)


def _members(x: Spec, pairs: int, interleaved: bool) -> tuple[Spec, ...]:
    if x.shape[-1] == pairs:
        return (x,)
    if interleaved:
        return x[..., : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
    return x[..., :pairs], x[..., pairs : 2 * pairs]


def rotate(plan: Plan, out: Spec, x: Spec, cos: Spec, sin: Spec, interleaved: bool, transposed: bool) -> None:
    pairs = _count_pairs(x, cos)
    plan.copy(out[..., 2 * pairs :], x[..., 2 * pairs :])
    if pairs:
        outs, xs, cosines, sines = (_members(each, pairs, interleaved) for each in (out, x, cos, sin))
        inputs = (*xs, *cosines, *(sines[::-1] if transposed else sines))
        map_into(plan, outs, _turned, inputs, parameter=-1.0 if transposed else 1.0)


def table_gradients(plan: Plan, dcos: Spec, dsin: Spec, grad: Spec, x: Spec, interleaved: bool) -> None:
    pairs = _count_pairs(x, dcos)
    terms = [plan.empty((*x.shape[:-1], dcos.shape[-1]), accumulator_dtype(x.dtype)) for _ in range(2)]
    if pairs:
        outs, inputs = (
            tuple(part for each in two for part in _members(each, pairs, interleaved)) for two in (terms, (grad, x))
        )
        map_into(plan, outs, _of_the_pair if len(outs) == 2 else _of_each_member, inputs)
    sum_into(plan, dcos, terms[0])
    sum_into(plan, dsin, terms[1])
