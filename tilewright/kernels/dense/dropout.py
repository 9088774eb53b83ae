"""Dropout. It is linear and symmetric, so its gradient is the same call with the same seed."""

from collections.abc import Iterator, Sequence

import triton
import triton.language as tl

from tilewright.kernels.shared.math import widen
from tilewright.kernels.shared.random import Dropout, gain_of, row_keys, stays
from tilewright.kernels.shared.strided import map_tile
from tilewright.kernels.tiling.sizes import cdiv, index_type
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec

# To the generator, the result's memory is rows of so many elements. Every tile's size divides this.
ROW = tl.constexpr(2**16)


@triton.jit(do_not_specialize=["dropout"])
def dropout_kernel(
    x_ptr, out_ptr, count, dropout, gain: tl.float64, INDEX: tl.constexpr, BLOCK: tl.constexpr, STEPS: tl.constexpr
):
    first = tl.program_id(0).to(INDEX) * STEPS * BLOCK
    for start in range(first, tl.minimum(first + STEPS * BLOCK, count), BLOCK):
        offs = start + tl.arange(0, BLOCK)
        x = widen(tl.load(x_ptr + offs, offs < count, other=0))
        place = tl.cast(start, INDEX)
        key, flips = row_keys(dropout, place // ROW)
        kept = stays(dropout, key, flips, (place % ROW).to(tl.int32) + tl.arange(0, BLOCK))
        # As in PyTorch, a NaN or an infinity that is dropped leaves a NaN.
        tl.store(out_ptr + offs, x * tl.where(kept, tl.cast(gain, x.dtype), 0), offs < count)


@planned
def dropout(plan: Plan, x: Spec, seed: Spec, p: float, strides: Sequence[int] | None) -> Iterator[Spec]:
    """The mask follows the result's memory. That has these dense `strides`, or else those of `empty_like`."""
    out = plan.empty_like(x) if strides is None else plan.empty_strided(x.shape, strides, x.dtype)
    yield out
    if any(size > 1 and own != wanted for size, own, wanted in zip(x.shape, x.strides, out.strides, strict=True)):
        x = plan.copy(out, x)
    count = out.numel()
    tile = map_tile(plan.target, count, True, False, x.itemsize)
    plan.launch(
        dropout_kernel, (cdiv(count, tile.columns * tile.steps),),
        x_ptr=x, out_ptr=out, count=count, dropout=Dropout.of(seed, p), gain=gain_of(p),
        INDEX=index_type(out), BLOCK=tile.columns, STEPS=tile.steps, num_warps=tile.num_warps,
    )  # fmt: skip
