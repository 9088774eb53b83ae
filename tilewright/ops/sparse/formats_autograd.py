"""Differentiable steps between a torch sparse tensor and its values. Torch's own may pass through a dense tensor."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.kernels.sizes import accumulator_dtype
from tilewright.ops.sparse.pattern_indices import Merge, Rows, coordinates, positions, read_indices, unstacked
from tilewright.runtime.pages import in_huge_pages


def values_of(tensor: Tensor, rows: Rows, merge: Merge | None) -> Tensor:
    """One value for each entry of `rows`, given what `read_indices` found in the tensor."""
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return _read_values(tensor, merge)
    values: Any = _Values.apply(tensor, rows, merge, *_bypass_constructor(tensor, rows, merge))
    if tensor.is_leaf and tensor.layout == torch.sparse_csr:
        values.grad_fn.next_functions[0][0].register_prehook(partial(_add_earlier_gradient, tensor))
    return values


def _add_earlier_gradient(leaf: Tensor, grads: tuple[Tensor | None, ...]) -> tuple[Tensor] | None:
    """Torch's `leaf.grad += grad` raises for 16-bit CSR on a CPU, and leaves a batched CSR tensor malformed."""
    old, new = leaf.grad, grads[0]
    if old is None or new is None or old.layout != leaf.layout or new.layout != leaf.layout:
        return None
    if not (_same(old.crow_indices(), new.crow_indices()) and _same(old.col_indices(), new.col_indices())):
        return None
    rows = read_indices("a gradient", new)[0]
    total = assemble(rows, values_at(old, rows) + values_at(new, rows), leaf.layout)
    leaf.grad = None
    return (total,)


def assemble(rows: Rows, values: Tensor, layout: torch.layout) -> Tensor:
    if not (values.requires_grad and torch.is_grad_enabled()):
        return _build(rows, values, layout)
    tensor: Tensor = _Assemble.apply(values, rows, layout)
    return tensor


def values_at(source: Tensor, rows: Rows) -> Tensor:
    """What a dense or sparse tensor of the same shape holds at each entry of `rows`."""
    if source.layout == torch.strided:
        return source[tuple(coordinates(rows))]
    stored, merge = read_indices("a gradient", source)
    values = values_of(source, stored, merge)
    if _same(stored.col, rows.col) and _same(stored.crow, rows.crow):
        return values
    keys, wanted = positions(stored), positions(rows)
    places = torch.searchsorted(keys, wanted)
    found = torch.cat((keys, keys.new_full((1,), -1)))[places] == wanted
    return torch.cat((values, values.new_zeros(1))).index_select(0, torch.where(found, places, len(keys)))


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and ((a.dtype == b.dtype and a.data_ptr() == b.data_ptr()) or torch.equal(a, b))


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
    if len(merge.counts) == len(values):
        return values
    if not values.is_floating_point():
        return values.new_zeros(len(merge.counts)).index_add_(0, torch.repeat_interleave(merge.counts), values)
    wide = values.to(accumulator_dtype(values.dtype))
    return torch.segment_reduce(wide, "sum", lengths=merge.counts, unsafe=True).to(values.dtype)


def _build(rows: Rows, values: Tensor, layout: torch.layout) -> Tensor:
    values = values.detach().contiguous()
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(coordinates(rows), values, rows.shape, is_coalesced=True, check_invariants=False)
    # Copies, because `zero_` and `add_` on the result would resize and overwrite them.
    crow, col = (in_huge_pages(torch.empty_like(each)).copy_(each) for each in unstacked(rows))
    return torch.sparse_csr_tensor(crow, col, values.view(col.shape), rows.shape, check_invariants=False)


class _Values(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, rows: Rows, merge: Merge | None, bypass: Any, _: Tensor | None) -> Tensor:
        ctx.rows, ctx.layout, ctx.bypass = rows, tensor.layout, bypass
        return _read_values(tensor, merge)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        token = None
        if ctx.bypass is not None:
            ctx.bypass.task, token = torch._C._current_graph_task_id(), grad.new_empty(0)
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
    bypass = _Bypass()
    token = _Deliver.apply(node._saved_values, rows, merge, bypass)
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
        ctx.rows = rows
        ctx.set_materialize_grads(False)
        return _build(rows, values, layout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return None if grad is None else values_at(grad, ctx.rows), None, None
