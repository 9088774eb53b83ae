"""Launch the kernels that measure and scale gradients. They take the tiles of the optimizers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.common.errors import KernelAssertionError
from tilewright.kernels.dense.clipping import kernels
from tilewright.kernels.shared.batches import Slot, batches, passes
from tilewright.kernels.shared.segments import id_error, sort_into_segments
from tilewright.runtime.executor import planned
from tilewright.runtime.launch import launch
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec

_ORDERS = {1.0: "1", 2.0: "2", math.inf: "inf"}
_PARTS_BLOCK = 1024


class Norm(NamedTuple):
    """`joined` is a part that stands for all that went into `norm`. Gradients times `factor` are clipped."""

    joined: Tensor
    norm: Tensor
    factor: Tensor


def _order_arguments(order: float) -> tuple[float, str]:
    return order, _ORDERS.get(order, "other")


def dense_norm_parts(tensors: Sequence[Tensor], order: float) -> list[Tensor]:
    """No tensor may be empty, or have a stride of zero."""
    return [parts for members in passes(tensors) for parts in _dense_norm_parts([tensors[i] for i in members], order)]


@planned
def _dense_norm_parts(plan: Plan, tensors: Sequence[Spec], order: float) -> tuple[Spec, ...]:
    found = []
    for batch in batches(plan.target, [(tensor,) for tensor in tensors]):
        found.append(parts := plan.empty((batch.programs,), torch.float64))
        arguments = dict(parts_ptr=parts, order=order, ORDER=_ORDERS.get(order, "other"))
        plan.launch(kernels.dense_norm_parts_kernel, (batch.programs,), **batch.arguments, **arguments)
    return tuple(found)


@planned
def _sparse_norm_parts(plan: Plan, ids: Spec, rows: Spec, table_rows: int, order: float) -> Spec:
    programs, arguments = sort_into_segments(plan, ids, rows, table_rows)
    parts, name = plan.empty((programs,), torch.float64), _ORDERS.get(order, "other")
    plan.launch(kernels.sparse_norm_parts_kernel, (programs,), **arguments, parts_ptr=parts, order=order, ORDER=name)
    return parts


def sparse_norm_parts(ids: Tensor, rows: Tensor, table_rows: int, order: float) -> Tensor:
    """The rows of a repeated id are summed first. `rows` is 2-D and not empty."""
    try:
        return _sparse_norm_parts(ids, rows, table_rows, order)
    except KernelAssertionError:
        raise id_error(ids, table_rows) from None


def finish_norm(
    parts: Sequence[Tensor], order: float, max_norm: float, dtype: torch.dtype, device: torch.device
) -> Norm:
    together = torch.cat([torch.zeros(1, dtype=torch.float64, device=device), *(each.to(device) for each in parts)])
    result = Norm(together.new_empty(1), together.new_empty((), dtype=dtype), together.new_empty(()))
    _, name = _order_arguments(order)
    launch(kernels.finish_norm_kernel, (1,), together, len(together), *result, order, max_norm, name, _PARTS_BLOCK)
    return result


def scale_tensors(slots: Sequence[tuple[Tensor, ...]], factor: Tensor) -> None:
    """A slot is a tensor to scale in place, or a destination and its source."""
    for members in passes([slot[0] for slot in slots]):
        _scale_tensors([slots[i] for i in members], factor.to(slots[members[0]][0].device))


@planned
def _scale_tensors(plan: Plan, slots: Sequence[Slot], factor: Spec) -> None:
    for batch in batches(plan.target, slots):
        plan.launch(kernels.scale_kernel, (batch.programs,), **batch.arguments, factor_ptr=factor)
