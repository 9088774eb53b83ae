"""Clip sparse and dense gradients by their joint norm."""

from __future__ import annotations

import math
import types
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.common.tensors import is_distributed
from tilewright.kernels.dense.clipping import dense_norm_parts, finish_norm, scale, sparse_norm_parts
from tilewright.kernels.shared.batches import passes
from tilewright.kernels.shared.touched import Touched
from tilewright.ops.checks import FLOAT_DTYPES
from tilewright.optim.fused import local_tensors
from tilewright.optim.sparse_gradients import check_layout, ids_and_rows, shard_group_of
from tilewright.runtime.torch_private import disable_dynamo
from tilewright.tables.grouping import floats_end_to_end, parts_of
from tilewright.tables.sharded.collectives import gather_rows
from tilewright.tables.sharded.notices import Purpose
from tilewright.tables.table import tables_by_weight
from tilewright.tables.watchers import collect_gradients

_NAME = "clip_grad_norm_"
# The process groups over which a gradient is divided. There are none if this rank has all of it.
Groups = tuple[Any, ...]


@disable_dynamo
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, for sparse and dense gradients together. Returns the norm before clipping.

    The rows of a repeated id are summed before the norm is taken. With a sharded table or a DTensor among the
    parameters, the norm covers all ranks, and each must make this call. `foreach` changes nothing.
    """
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not params and isinstance(parameters, types.GeneratorType):
        warnings.warn("`parameters` is an empty generator, so no gradient is clipped", stacklevel=4)
    order, max_norm = float(norm_type), float(max_norm)
    if not order > 0:
        raise ValueError(f"{_NAME}: norm_type must be above 0, but got {norm_type}")
    collect_gradients(params, Purpose.CLIPPING)
    tables = tables_by_weight()
    params = [param for param in params if param.grad is not None or shard_group_of(param, tables) is not None]
    if not params:
        return torch.tensor(0.0)

    with torch.no_grad():
        shares: dict[Groups, list[Tensor]] = {}
        for param in params:
            group = shard_group_of(param, tables)
            groups: Groups = () if group is None else (group,)
            if (grad := param.grad) is None:
                shares.setdefault(groups, [])
                continue
            _make_scalable(grad, order)
            if is_distributed(grad):
                grad, groups = _share_of(grad)
            shares.setdefault(groups, []).append(grad)
        device = params[0].device
        is_wide = any(param.dtype in (torch.float64, torch.complex128) for param in params)
        dtype = torch.float64 if is_wide else torch.float32
        parts = [part for groups, grads in shares.items() for part in _norm_parts(grads, groups, order, device)]
        _, norm, factor = finish_norm(_together(parts, device), order, max_norm, dtype)
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(
                f"The total norm of order {order} for gradients from `parameters` is non-finite, so it cannot be "
                "clipped. Pass `error_if_nonfinite=False` to scale the gradients by it anyway"
            )
        _scale([param.grad for param in params if param.grad is not None], factor)
    return norm


def _make_scalable(grad: Tensor, order: float) -> None:
    """Refuse what no kernel takes, and give an expanded or lazily conjugated gradient memory of its own."""
    check_layout(_NAME, grad)
    if grad.dtype not in FLOAT_DTYPES and not (grad.is_complex() and order == 2 and not grad.is_sparse):
        raise NotImplementedError(
            f"{_NAME} takes real gradients, and with norm_type=2 dense complex ones, but got {grad.dtype}"
        )
    if not grad.is_sparse and not is_distributed(grad) and (grad.is_conj() or 0 in grad.stride()):
        grad.data = grad.clone(memory_format=torch.contiguous_format)


def _share_of(grad: Any) -> tuple[Tensor, Groups]:
    """This rank's shard of a DTensor. A partial sum has no norm until it is completed."""
    from torch.distributed.tensor import Replicate

    placements = [Replicate() if each.is_partial() else each for each in grad.placements]
    groups = tuple(grad.device_mesh.get_group(dim) for dim, each in enumerate(placements) if not each.is_replicate())
    return grad.redistribute(placements=placements).to_local(), groups


def _norm_parts(grads: Sequence[Tensor], groups: Groups, order: float, device: torch.device) -> list[Tensor]:
    dense = local_tensors([grad for grad in grads if not grad.is_sparse and grad.numel()])
    parts = [part for members in passes(dense) for part in dense_norm_parts([dense[i] for i in members], order)]
    for sparse in _sparse_by_kind(grads):
        ids, rows = zip(*map(ids_and_rows, sparse), strict=True)
        table_rows = [math.prod(grad.shape[: grad.sparse_dim()]) for grad in sparse]
        parts.append(sparse_norm_parts(Touched(ids, [each.reshape(len(each), -1) for each in rows], table_rows), order))
    for group in groups:
        # Gathered and not reduced, since a reduction may drop NaN and need not give each rank the same bits.
        own, _, _ = finish_norm(_together(parts, device), order, math.inf, torch.float32)
        (gathered,), _ = gather_rows([own[None]], group)
        parts = list(gathered)
    return parts


def _together(parts: Sequence[Tensor], device: torch.device) -> Tensor:
    return torch.cat([torch.zeros(1, dtype=torch.float64, device=device), *(each.to(device) for each in parts)])


def _scale(grads: Sequence[Tensor], factor: Tensor) -> None:
    dense = [grad for grad in local_tensors([grad for grad in grads if not grad.is_sparse]) if grad.numel()]
    torch.autograd.graph.increment_version(dense)
    for members in passes(dense):
        scale([(dense[i],) for i in members], factor.to(dense[members[0]].device))
    for sparse in _sparse_by_kind(grads):
        # Not in place: these rows may be the incoming gradient itself, and those of another table too.
        rows = [grad._values() for grad in sparse]
        scaled = floats_end_to_end(rows)
        scale([(scaled,)], factor.to(scaled.device))
        for grad, old, new in zip(sparse, rows, parts_of(scaled, [each.numel() for each in rows]), strict=True):
            grad.data = torch.sparse_coo_tensor(
                grad._indices(), new.view(old.shape), grad.shape, device=grad.device, check_invariants=False,
                is_coalesced=grad.is_coalesced(),
            )  # fmt: skip


def _sparse_by_kind(grads: Sequence[Tensor]) -> Iterable[list[Tensor]]:
    """The sparse ones that have values, in groups that can share a launch."""
    by_kind: dict[tuple[Any, ...], list[Tensor]] = {}
    for grad in grads:
        if grad.is_sparse and grad._values().numel():
            by_kind.setdefault((grad.dtype, grad.device), []).append(grad)
    return by_kind.values()
