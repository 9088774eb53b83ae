"""Differentiable steps between a torch sparse tensor and its values. Torch's own may pass through a dense tensor."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.ops.library import between_graphs
from tilewright.ops.sparse import batched_csr
from tilewright.ops.sparse.entries import sum_runs, values_at_keys
from tilewright.ops.sparse.pattern_indices import Merge, Rows, coordinates, positions, read_indices, unstacked
from tilewright.ops.sparse.shared_gradient import same_entries, share_gradient
from tilewright.runtime.pages import in_huge_pages


def values_of(tensor: Tensor, rows: Rows, merge: Merge | None) -> Tensor:
    """One value for each entry of `rows`, given what `read_indices` found in the tensor."""
    values = _read_values(tensor, merge)

    def track() -> tuple[Rows, Tensor]:
        # Copies, because `zero_`, `add_` or `t_` on the tensor may overwrite them before the backward pass.
        own = Rows(rows.crow.clone(), rows.col.clone(), rows.shape)
        tracked = _Values.apply(tensor, values, own, *_bypass_constructor(tensor, own, merge))
        return own, mend_accumulation(tensor, tracked)

    return share_gradient(tensor, values, rows, track)


def mend_accumulation(tensor: Tensor, values: Any) -> Tensor:
    """Return `values`, whose node's first input is `tensor`. If that is a leaf, take over adding to its `.grad`."""
    batched_csr.guard_gradient(tensor)
    node = values.grad_fn.next_functions[0][0]
    # The node lives as long as any graph that uses the leaf, which may be all through training.
    if tensor.is_leaf and not node.metadata.get(__name__):
        node.metadata[__name__] = True
        node.register_prehook(partial(_add_earlier_gradient, tensor))
    tracked: Tensor = values
    return tracked


def _add_earlier_gradient(leaf: Tensor, grads: tuple[Tensor | None, ...]) -> tuple[Tensor] | None:
    """Torch's `leaf.grad += grad` raises for float16 COO and 16-bit CSR on a CPU, and leaves batched CSR malformed."""
    old, new = leaf.grad, grads[0]
    if old is None or new is None or old.layout != leaf.layout or new.layout != leaf.layout:
        return None
    total = _sum_of_gradients(old, new) if old._nnz() else new
    if total is None and batched_csr.is_added_wrongly(new):
        raise batched_csr.refusal("would add this gradient to an earlier one with other entries")
    if total is None:
        return None
    leaf.grad = None
    return (total,)


def _sum_of_gradients(old: Tensor, new: Tensor) -> Tensor | None:
    if new.layout == torch.sparse_coo:
        return (old.float() + new.float()).half() if new.dtype == torch.float16 else None
    if new.dense_dim():
        return None
    (rows, merge), (old_rows, old_merge) = (read_indices("a gradient", each) for each in (new, old))
    if not same_entries(rows, old_rows):
        return None
    return assemble(rows, values_of(old, rows, old_merge) + values_of(new, rows, merge), new.layout)


@between_graphs
def assemble(rows: Rows, values: Tensor, layout: torch.layout) -> Tensor:
    if not (values.requires_grad and torch.is_grad_enabled()):
        return _build(rows, values, layout)
    tensor: Tensor = _Assemble.apply(values, rows, layout)
    return tensor


@between_graphs
def values_at(source: Tensor, rows: Rows, where: str = "a gradient") -> Tensor:
    """What a dense or sparse tensor of the same shape holds at each entry of `rows`."""
    if source.layout == torch.strided:
        return source[tuple(coordinates(rows))]
    stored, merge = read_indices(where, source)
    values = values_of(source, stored, merge)
    return values if same_entries(stored, rows) else values_at_keys(positions(stored), values, positions(rows))


def _read_values(tensor: Tensor, merge: Merge | None) -> Tensor:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        values = (tensor._values() if tensor.layout == torch.sparse_coo else tensor.values()).detach()
        indices = tensor._indices()[0] if tensor.layout == torch.sparse_coo else tensor.col_indices()
    if values.shape != indices.shape:
        raise ValueError(f"A sparse tensor has indices for {tuple(indices.shape)} values, not {tuple(values.shape)}")
    values = values.flatten()
    if merge is None:
        return values
    values = values.index_select(0, merge.order)
    return values if len(merge.counts) == len(values) else sum_runs(values, merge.counts)


def _build(rows: Rows, values: Tensor, layout: torch.layout) -> Tensor:
    values = values.detach().contiguous()
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(coordinates(rows), values, rows.shape, is_coalesced=True, check_invariants=False)
    # Copies, because `zero_` and `add_` on the result would resize and overwrite them.
    crow, col = (in_huge_pages(torch.empty_like(each)).copy_(each) for each in unstacked(rows))
    return torch.sparse_csr_tensor(crow, col, values.view(col.shape), rows.shape, check_invariants=False)


class _Values(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, values: Tensor, rows: Rows, bypass: Any, _: Tensor | None) -> Tensor:
        ctx.rows, ctx.layout, ctx.bypass = rows, tensor.layout, bypass
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        token = None
        if ctx.bypass is not None:
            ctx.bypass.task, token = torch._C._current_graph_task_id(), grad.new_empty(0)
        # Torch keeps a COO gradient as `.grad` without a copy, even if another gradient shares its values.
        grad = grad.clone() if ctx.layout == torch.sparse_coo else grad
        return assemble(ctx.rows, grad, ctx.layout), None, None, None, token


class _Bypass:
    """Takes the gradient of a CSR tensor away from the backward of `torch.sparse_csr_tensor`, for `_Deliver`.

    That backward makes the gradient dense, and fails on batches and on repeated columns. The gradient is taken last,
    so hooks and `autograd.grad` see it as usual. `task` is the backward pass in which `_Deliver` has yet to run.
    """

    task: int | None = None
    grad: Tensor | None = None

    def __call__(self, grads: tuple[Tensor | None, ...]) -> tuple[None] | None:
        if self.task != torch._C._current_graph_task_id():
            return None
        self.grad = grads[0]
        return (None,)


def _bypass_constructor(tensor: Tensor, rows: Rows, merge: Merge | None) -> tuple[_Bypass | None, Tensor | None]:
    """If `torch.sparse_csr_tensor` made the tensor: a bypass, and a token whose gradient goes to the values."""
    node: Any = tensor.grad_fn
    if not type(node).__name__.startswith("SparseCompressedTensorBackward"):
        return None, None
    # Under activation checkpointing, asking for the values would run the forward pass again.
    if not hasattr(node, "_raw_saved_values") or node._raw_saved_values.unpack_hook is not None:
        return None, None
    try:
        values = node._saved_values
    except RuntimeError:  # They were freed or changed, which is an error only in a backward pass.
        return None, None
    bypass = _Bypass()
    token = _Deliver.apply(values, rows, merge, bypass)
    node.register_prehook(bypass)
    # The engine runs the highest number first, and delivery must come after the constructor's node.
    token.grad_fn._set_sequence_nr(0)
    node._set_sequence_nr(max(node._sequence_nr(), 1))
    return bypass, token


class _Deliver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, rows: Rows, merge: Merge | None, bypass: _Bypass) -> Tensor:
        ctx.shape, ctx.rows, ctx.merge, ctx.bypass = values.shape, rows, merge, bypass
        return values.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        grad, ctx.bypass.grad, ctx.bypass.task = ctx.bypass.grad, None, None
        if grad is not None:
            grad = values_at(grad, ctx.rows)
            if ctx.merge is not None:
                order, counts = ctx.merge
                grad = grad[torch.empty_like(order).index_copy_(0, order, torch.repeat_interleave(counts))]
            grad = grad.reshape(ctx.shape)
        return grad, None, None, None


class _Assemble(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, rows: Rows, layout: torch.layout) -> Tensor:
        ctx.save_for_backward(rows.crow, rows.col)
        ctx.shape = rows.shape
        ctx.set_materialize_grads(False)
        # A copy, because autograd would not see that a change to the result has changed values that it saved.
        return _build(rows, values.clone(), layout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        crow, col = ctx.saved_tensors
        return None if grad is None else values_at(grad, Rows(crow, col, ctx.shape)), None, None
