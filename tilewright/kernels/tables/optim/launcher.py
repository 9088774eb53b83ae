"""Launch the update of a table's touched rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tilewright.kernels.shared.segments.launcher import sort_into_segments
from tilewright.kernels.tables.optim.kernels import update_rows_kernel
from tilewright.runtime.launch import launch

_GOLDEN_RATIO_64 = 0x9E3779B97F4A7C15


def update_rows(
    formula: Any,
    tables: Sequence[Tensor],
    ids: Tensor,
    grads: Tensor,
    *,
    step: int,
    rate: float,
    betas: tuple[float, float],
    eps: float,
    shrink: float,
    grad_factor: float,
    row_keys: Tensor | None,
) -> None:
    """`tables` are the weight and its two moments. They and `grads` are 2-D, and none is empty."""
    weight = tables[0]
    found = sort_into_segments(ids, grads, len(weight))
    launch(
        update_rows_kernel,
        (found.programs,),
        *found.arguments,
        *[(table, *table.stride()) for table in tables],
        row_keys.contiguous() if row_keys is not None and weight.itemsize == 2 else None,
        _salt(step),
        grad_factor,
        shrink,
        rate,
        betas[0],
        1 - betas[0],
        betas[1],
        1 - betas[1],
        eps,
        formula,
        num_warps=found.num_warps,
    )


def _salt(step: int) -> int:
    """Always odd and of 63 bits, since Triton compiles again for another integer type or a multiple of 16."""
    return (step * _GOLDEN_RATIO_64) % 2**62 | 2**62 | 1
