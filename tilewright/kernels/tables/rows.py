"""What the sparse optimizers' kernels share: the tables in their catalog, and the rounding of a 16-bit weight."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.kernels.shared.catalog import Extents, read
from tilewright.kernels.shared.hashing import stir
from tilewright.kernels.shared.touched import Touched, find_work, sum_rows


class Matrices(NamedTuple):
    start: Any
    row_stride: Any
    column_stride: Any

    @classmethod
    def of(cls, matrices: Sequence[Tensor]) -> "Matrices":
        return cls(matrices, *map(Extents, zip(*map(Tensor.stride, matrices), strict=True)))


class Rounding(NamedTuple):
    """`salt` stands for the step, and a hash table's `row_keys` for the numbers of its rows."""

    salt: Any
    row_keys: Any


class Updates(NamedTuple):
    """One optimizer's step on several tables. Each field has an entry for each table, and `state` is a list of such.

    All tensors but the ids are matrices, none is empty, and those of a field have one dtype and device. `numbers` are
    the named tuples of floats that the kernel takes.
    """

    weights: Sequence[Tensor]
    state: Sequence[Sequence[Tensor]]
    ids: Sequence[Tensor]
    grads: Sequence[Tensor]
    row_keys: Sequence[Tensor] | None
    steps: Sequence[int]
    numbers: Sequence[Any]

    def touched(self) -> Touched:
        return Touched(self.ids, self.grads, [each.shape[0] for each in self.weights])

    def groups(self, *state_names: str) -> dict[str, Any]:
        rounding = Rounding(None, None)
        if self.weights[0].itemsize == 2:
            # The golden ratio spreads the steps over the positive int64.
            rounding = Rounding([(step * 0x9E3779B97F4A7C15) % 2**62 | 2**62 | 1 for step in self.steps], self.row_keys)
        numbers = self.numbers[0]._make(zip(*self.numbers, strict=True))
        state = dict(zip(state_names, map(Matrices.of, self.state), strict=True))
        return {"WEIGHTS": Matrices.of(self.weights), "ROUNDING": rounding, "STEP": numbers, **state}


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
def matrix_of(work, MATRICES: tl.constexpr):
    entry = work.entry
    return Matrices(read(entry, MATRICES.start), read(entry, MATRICES.row_stride), read(entry, MATRICES.column_stride))


@triton.jit
def number_of(work, COLUMN: tl.constexpr, DTYPE: tl.constexpr):
    return read(work.entry, COLUMN).to(DTYPE)


@triton.jit
def row_pointers(matrix, ids, columns):
    return matrix.start + ids[:, None] * matrix.row_stride + columns[None, :] * matrix.column_stride


@triton.jit
def store_weight(work, weight_ptrs, weight, ids, exists, ROUNDING: tl.constexpr):
    if ROUNDING.salt is not None:
        keys = ids
        if ROUNDING.row_keys is not None:
            keys = tl.load(read(work.entry, ROUNDING.row_keys) + ids, exists, 0)
        noise = _rounding_noise(keys, work.columns, read(work.entry, ROUNDING.salt))
        weight = _round_stochastically(weight, noise, weight_ptrs.dtype.element_ty)
    tl.store(weight_ptrs, weight, exists[:, None] & (work.columns < work.width)[None, :])


@triton.jit
def sum_into_rows_kernel(job, G: tl.constexpr, TILE: tl.constexpr, SUMS: tl.constexpr):
    work = find_work(job, G, TILE)
    sums = matrix_of(work, SUMS)
    for first in range(work.start, work.stop, TILE.rows):
        ids, exists, total = sum_rows(work, first, work.columns, TILE)
        tl.store(row_pointers(sums, ids, work.columns), total, exists[:, None] & (work.columns < work.width)[None, :])


def sums_of_rows(
    shapes: Sequence[Sequence[int]], dtype: torch.dtype, ids: Sequence[Tensor], grads: Sequence[Tensor]
) -> list[Tensor]:
    """Dense matrices, in which each row is the sum of the gradients of its id. They share one storage."""
    sizes = [rows * width for rows, width in shapes]
    flat = grads[0].new_zeros(sum(sizes), dtype=dtype).split_with_sizes(sizes)
    sums = [each.view(shape) for each, shape in zip(flat, shapes, strict=True)]
    if used := [each for each in zip(sums, ids, grads, strict=True) if len(each[1])]:
        tables, ids, grads = zip(*used, strict=True)
        Touched(ids, grads, list(map(len, tables))).visit((sum_into_rows_kernel,), {"SUMS": Matrices.of(tables)})
    return sums
