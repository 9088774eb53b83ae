"""Looking up rows of a table."""

from __future__ import annotations

from typing import Any

import torch

from tilewright.common.errors import KernelAssertionError
from tilewright.common.tensors import is_expanded
from tilewright.kernels.shared.segments import sum_rows_by_id
from tilewright.kernels.tables.embedding import lookup, renormalize_rows
from tilewright.ops.checks import check_floats
from tilewright.ops.embedding_checks import ID_DTYPES, check_companion, check_gradient_options, id_error, padding_row
from tilewright.ops.library import define
from tilewright.runtime.torch_private import jagged_dim


def embedding(
    input: torch.Tensor,
    weight: torch.Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> torch.Tensor:
    """Like `torch.nn.functional.embedding`."""
    check_floats("embedding", weight=weight)
    check_companion("embedding", "input", input, weight)
    if weight.dim() != 2:
        raise RuntimeError(f"embedding: weight must be 2-D, but has shape {list(weight.shape)}")
    if input.dtype not in ID_DTYPES:
        raise RuntimeError(f"embedding: input must be int64 or int32, not {input.dtype}")
    if input.is_nested:
        rows = embedding(input.values(), weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
        jagged: Any = input
        return torch.nested.nested_tensor_from_jagged(rows, jagged.offsets(), jagged.lengths(), jagged_dim(input))
    padding = padding_row("embedding", padding_idx, weight.shape[0], AssertionError)
    if max_norm is not None:
        renormalize(weight, input, max_norm, norm_type)
    return _embedding(weight, input, padding, scale_grad_by_freq, sparse)


def renormalize(weight: torch.Tensor, ids: torch.Tensor, max_norm: float, norm_type: float) -> None:
    """Shrink the rows that `ids` name to `max_norm`, in place and unseen by autograd."""
    _renorm(weight.detach(), ids, max_norm, norm_type)


def sparse_table(ids: torch.Tensor, values: torch.Tensor, rows: int) -> torch.Tensor:
    """It copies `ids` and keeps `values`. So will `.grad`, which optimizers change in place."""
    indices = ids.unsqueeze(0).to(torch.int64, memory_format=torch.contiguous_format, copy=True)
    return torch.sparse_coo_tensor(indices, values, (rows, values.shape[1]), check_invariants=False)


def empty_table_gradient(grad: torch.Tensor, rows: int, sparse: bool) -> torch.Tensor:
    if not sparse:
        return grad.new_empty((rows, grad.shape[-1]))
    return sparse_table(grad.new_empty(0, dtype=torch.int64), grad.new_empty((0, grad.shape[-1])), rows)


def _run(weight: torch.Tensor, ids: torch.Tensor, padding: int, by_frequency: bool, sparse: bool) -> torch.Tensor:
    try:
        return lookup(weight, ids)
    except KernelAssertionError:
        raise id_error("embedding", ids, weight.shape[0]) from None


def _run_renorm(weight: torch.Tensor, ids: torch.Tensor, max_norm: float, norm_type: float) -> None:
    if is_expanded(weight):
        raise RuntimeError("max_norm writes to the weight, whose elements share memory. Clone it first")
    torch.autograd.graph.increment_version(weight)
    try:
        renormalize_rows(weight, ids.flatten(), max_norm, norm_type)
    except KernelAssertionError:
        raise id_error("embedding", ids, weight.shape[0]) from None


def _table_gradient(
    grad: torch.Tensor, ids: torch.Tensor, rows: int, padding: int, by_frequency: bool, sparse: bool
) -> torch.Tensor:
    """`padding` is the id that gets no gradient, or -1."""
    ids, shape = ids.reshape(-1), (ids.numel(), grad.shape[-1])
    if not sparse:
        return sum_rows_by_id(ids, grad.reshape(shape), rows, skipped_id=padding, average=by_frequency)
    if padding >= 0:
        kept = (ids != padding).nonzero().squeeze(1)
        return sparse_table(ids.index_select(0, kept), lookup(grad.reshape(shape), kept), rows)
    values = grad.new_empty(shape)
    values.view(grad.shape).copy_(grad)
    return sparse_table(ids, values, rows)


def _save(ctx: Any, output: torch.Tensor, weight: torch.Tensor, ids: torch.Tensor, *options: Any) -> None:
    ctx.save_for_backward(ids)
    ctx.rows, ctx.options = weight.shape[0], options


def _backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
    _, by_frequency, sparse = ctx.options
    check_gradient_options("embedding", by_frequency, sparse)
    (ids,) = ctx.saved_tensors
    return (_any_backward if sparse else _dense_backward)(grad, ids, ctx.rows, *ctx.options)


def _save_second(ctx: Any, output: torch.Tensor, grad: torch.Tensor, ids: torch.Tensor, *options: Any) -> None:
    ctx.save_for_backward(ids)
    _, ctx.padding, ctx.by_frequency, _ = options


def _second_backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
    (ids,) = ctx.saved_tensors
    rows = _embedding(grad.to_dense(), ids, -1, False, False)
    if ctx.by_frequency:
        in_order, ids = ids.reshape(-1).sort().values, ids.contiguous()
        rows = rows / (torch.searchsorted(in_order, ids, right=True) - torch.searchsorted(in_order, ids)).unsqueeze(-1)
    return rows.masked_fill((ids == ctx.padding).unsqueeze(-1), 0)


def _define_backward(name: str, reads_back: bool) -> Any:
    return define(
        f"{name}(Tensor grad, Tensor ids, SymInt rows, SymInt padding, bool by_frequency, bool sparse) -> Tensor",
        run=_table_gradient,
        fake=lambda grad, ids, rows, padding, by_frequency, sparse: empty_table_gradient(grad, rows, sparse),
        save=_save_second,
        backward=_second_backward,
        reads_back=reads_back,
    )


_embedding = define(
    "embedding(Tensor weight, Tensor ids, SymInt padding, bool by_frequency, bool sparse) -> Tensor",
    run=_run,
    fake=lambda weight, ids, *options: lookup.fake(weight, ids),
    save=_save,
    backward=_backward,
)
# A sparse gradient waits for its number of entries. The dense one is an operator apart, so CUDA graphs can hold it.
_any_backward = _define_backward("embedding_backward", reads_back=True)
_dense_backward = _define_backward("embedding_dense_backward", reads_back=False)
_renorm = define(
    "embedding_renorm_(Tensor(a!) weight, Tensor ids, float max_norm, float norm_type) -> ()",
    run=_run_renorm,
    fake=lambda *arguments: None,
)
