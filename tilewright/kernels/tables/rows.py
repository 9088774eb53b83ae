"""What the sparse optimizers' kernels share: finding the touched rows, and rounding a 16-bit weight."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.shared.hashing import stir
from tilewright.kernels.shared.segments import sort_into_segments
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec


class Table(NamedTuple):
    start: Spec
    row_stride: int
    column_stride: int

    @classmethod
    def of(cls, matrix: Spec) -> "Table":
        return cls(matrix, *matrix.strides)


@triton.jit
def _rounding_noise(keys, columns, salt):
    """24 uniform bits an element, with no state to save. The second mixer's constants are MurmurHash3's."""
    seeds = stir(keys.to(tl.uint64) + tl.cast(salt, tl.uint64))
    bits = (seeds >> 32).to(tl.uint32)[:, None] + (columns.to(tl.uint32) * 0x9E3779B9)[None, :]
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return (bits >> 8).to(tl.int32)


@triton.jit
def _round_stochastically(x, noise, DTYPE: tl.constexpr):
    """One of the two values of DTYPE around a float32, so that the mean is `x`. The result is still float32."""
    bits = x.to(tl.int32, bitcast=True)
    if DTYPE == tl.bfloat16:
        rounded = tl.where(x == x, ((bits + (noise >> 8)) & ~0xFFFF).to(tl.float32, bitcast=True), x)
    else:
        # float16 has 10 bits after the point, and below 2^-14 its values are evenly spaced.
        exponent = tl.maximum((bits >> 23) & 0xFF, 127 - 14) - 10
        spacings = x * ((254 - exponent) << 23).to(tl.float32, bitcast=True)
        below = tl.floor(spacings)
        goes_up = noise.to(tl.float32) < (spacings - below) * 16777216.0
        rounded = tl.where(goes_up, below + 1, below) * (exponent << 23).to(tl.float32, bitcast=True)
    return rounded


@triton.jit
def row_pointers(table, ids, columns):
    return table.start + ids[:, None] * table.row_stride + columns[None, :] * table.column_stride


@triton.jit
def store_weight(weight_ptrs, weight, mask, ids, lengths, columns, row_keys_ptr, salt):
    stored: tl.constexpr = weight_ptrs.dtype.element_ty
    if stored != weight.dtype:
        keys = ids
        if row_keys_ptr is not None:
            keys = tl.load(row_keys_ptr + ids, lengths > 0, 0)
        weight = _round_stochastically(weight, _rounding_noise(keys, columns, salt), stored)
    tl.store(weight_ptrs, weight, mask)


def salt_of(step: int) -> int:
    """The golden ratio spreads the steps over the positive int64."""
    return (step * 0x9E3779B97F4A7C15) % 2**62 | 2**62 | 1


def touched_rows(plan: Plan, weight: Spec, ids: Spec, grads: Spec, row_keys: Spec | None) -> tuple[int, dict[str, Any]]:
    """The programs of an optimizer's kernel, and the arguments that all of them take."""
    programs, arguments = sort_into_segments(plan, ids, grads, len(weight))
    keys = plan.contiguous(row_keys) if row_keys is not None and weight.itemsize == 2 else None
    return programs, arguments | {"weights": Table.of(weight), "row_keys_ptr": keys}
