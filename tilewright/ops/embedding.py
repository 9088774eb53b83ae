"""Looking up rows of a table. `embedding_bag` shares its checks and the forms of its gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.common.errors import KernelAssertionError
from tilewright.common.tensors import is_expanded
from tilewright.kernels.shared.segments import sum_rows_by_id
from tilewright.kernels.tables.embedding import lookup, renormalize_rows
from tilewright.ops.checks import as_int, check_floats, device_mismatch, is_integer
from tilewright.ops.library import define
from tilewright.runtime.torch_private import jagged_dim

ID_DTYPES = (torch.int64, torch.int32)


class IdError(IndexError, RuntimeError):
    """An id is outside its table. PyTorch raises either type, depending on the function and its options."""


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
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


def id_error(function: str, ids: Tensor, rows: int) -> IdError:
    ids = ids.long()
    wrong = ids[(ids < 0) | (ids >= rows)]
    return IdError(f"{function}: id {int(wrong[0])} is out of range for a table of {rows} rows")


def check_companion(function: str, name: str, tensor: Any, weight: Any) -> None:
    for label, each in ((name, tensor), ("weight", weight)):
        if not isinstance(each, Tensor):
            raise TypeError(f"{function}: {label} must be a Tensor, not {type(each).__name__}")
    if tensor.layout != (torch.jagged if tensor.is_nested else torch.strided):
        raise NotImplementedError(f"{function}: {name} must be a dense or jagged tensor")
    if tensor.device != weight.device:
        raise device_mismatch(function, "weight", weight, name, tensor)


def padding_row(function: str, padding_idx: int | None, rows: int, error: type[Exception]) -> int:
    """The row that gets no gradient, or -1."""
    if padding_idx is None:
        return -1
    if not is_integer(padding_idx):
        raise TypeError(f"{function}: padding_idx must be an int, not {type(padding_idx).__name__}")
    row = as_int(padding_idx)
    if row < -rows or (row > 0 and row >= rows):
        raise error(f"{function}: padding_idx must be within the table's {rows} rows, but got {row}")
    return row + rows if row < 0 else row


def check_gradient_options(function: str, by_frequency: bool, sparse: bool) -> None:
    """As in torch, only the backward pass refuses them."""
    if by_frequency and sparse:
        raise RuntimeError(f"{function}: scale_grad_by_freq is not supported with sparse gradients")


def renormalize(weight: Tensor, ids: Tensor, max_norm: float, norm_type: float) -> None:
    """Shrink the rows that `ids` name to `max_norm`, in place and unseen by autograd."""
    _renorm(weight.detach(), ids, max_norm, norm_type)


def sparse_table(ids: Tensor, values: Tensor, rows: int) -> Tensor:
    """It copies `ids` and keeps `values`. So will `.grad`, which optimizers change in place."""
    indices = ids.unsqueeze(0).to(torch.int64, memory_format=torch.contiguous_format, copy=True)
    return torch.sparse_coo_tensor(indices, values, (rows, values.shape[1]), check_invariants=False)


def empty_table_gradient(grad: Tensor, rows: int, sparse: bool) -> Tensor:
    if not sparse:
        return grad.new_empty((rows, grad.shape[-1]))
    return sparse_table(grad.new_empty(0, dtype=torch.int64), grad.new_empty((0, grad.shape[-1])), rows)


def define_table_gradient(name: str, parameters: str, run: Callable[..., Tensor], **autograd: Any) -> dict[bool, Any]:
    """An operator for each value of `sparse`. The sparse one reads its size back, which a CUDA graph cannot hold."""
    return {
        sparse: define(
            f"{name}_{kind}_backward(Tensor grad, SymInt rows, bool sparse, {parameters}) -> Tensor",
            run=run,
            fake=lambda grad, rows, sparse, *_: empty_table_gradient(grad, rows, sparse),
            reads_back=sparse,
            **autograd,
        )
        for sparse, kind in ((False, "dense"), (True, "sparse"))
    }


def _run(weight: Tensor, ids: Tensor, padding: int, by_frequency: bool, sparse: bool) -> Tensor:
    try:
        return lookup(weight, ids)
    except KernelAssertionError:
        raise id_error("embedding", ids, weight.shape[0]) from None


def _run_renorm(weight: Tensor, ids: Tensor, max_norm: float, norm_type: float) -> None:
    if is_expanded(weight):
        raise RuntimeError("max_norm writes to the weight, whose elements share memory. Clone it first")
    torch.autograd.graph.increment_version(weight)
    try:
        renormalize_rows(weight, ids.flatten(), max_norm, norm_type)
    except KernelAssertionError:
        raise id_error("embedding", ids, weight.shape[0]) from None


def _table_gradient(grad: Tensor, rows: int, sparse: bool, ids: Tensor, padding: int, by_frequency: bool) -> Tensor:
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


def _save(ctx: Any, output: Tensor, weight: Tensor, ids: Tensor, *options: Any) -> None:
    ctx.save_for_backward(ids)
    ctx.rows, ctx.options = weight.shape[0], options


def _backward(ctx: Any, grad: Tensor) -> Tensor:
    padding, by_frequency, sparse = ctx.options
    check_gradient_options("embedding", by_frequency, sparse)
    return _gradients[sparse](grad, ctx.rows, sparse, *ctx.saved_tensors, padding, by_frequency)


def _save_second(ctx: Any, output: Tensor, *args: Any) -> None:
    *_, ids, ctx.padding, ctx.by_frequency = args
    ctx.save_for_backward(ids)


def _second_backward(ctx: Any, grad: Tensor) -> Tensor:
    (ids,) = ctx.saved_tensors
    rows = _embedding(grad.to_dense(), ids, -1, False, False)
    if ctx.by_frequency:
        in_order, ids = ids.reshape(-1).sort().values, ids.contiguous()
        rows = rows / (torch.searchsorted(in_order, ids, right=True) - torch.searchsorted(in_order, ids)).unsqueeze(-1)
    return rows.masked_fill((ids == ctx.padding).unsqueeze(-1), 0)


_embedding = define(
    "embedding(Tensor weight, Tensor ids, SymInt padding, bool by_frequency, bool sparse) -> Tensor",
    run=_run,
    fake=lambda weight, ids, *options: lookup.fake(weight, ids),
    save=_save,
    backward=_backward,
)
_gradients = define_table_gradient(
    "embedding",
    "Tensor ids, SymInt padding, bool by_frequency",
    _table_gradient,
    save=_save_second,
    backward=_second_backward,
)
_renorm = define(
    "embedding_renorm_(Tensor(a!) weight, Tensor ids, float max_norm, float norm_type) -> ()",
    run=_run_renorm,
    fake=lambda *arguments: None,
)
