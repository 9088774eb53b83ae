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
        _mend_constructor(tensor.grad_fn, own, merge)
        return own, mend_accumulation(tensor, _Values.apply(tensor, values, own))

    return share_gradient(tensor, values, rows, track)


def mend_accumulation(tensor: Tensor, values: Any) -> Tensor:
    """Return `values`, whose node's first input is `tensor`. If that is a leaf, take over adding to its `.grad`."""
    batched_csr.guard_gradient(tensor)
    node = values.grad_fn.next_functions[0][0]
    # The node lives as long as any graph that uses the leaf, which may be all through training.
    if tensor.is_leaf and not node.metadata.get(__name__):
        node.metadata[__name__] = True
        node.register_prehook(partial(_add_earlier_gradient, tensor))
    return values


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
    return _Assemble.apply(values, rows, layout)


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
    def forward(ctx: Any, tensor: Tensor, values: Tensor, rows: Rows) -> Tensor:
        ctx.rows, ctx.layout = rows, tensor.layout
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Torch keeps a COO gradient as `.grad` without a copy, even if another gradient shares its values.
        grad = grad.clone() if ctx.layout == torch.sparse_coo else grad
        return assemble(ctx.rows, grad, ctx.layout), None, None


def _mend_constructor(node: Any, rows: Rows, merge: Merge | None) -> None:
    """If `node` is the backward of `torch.sparse_csr_tensor`, give it a decoy to work on, and replace its result.

    It would make the gradient dense, and it fails on batches and on repeated columns. A node's hooks run after its
    tensor's, so those and `autograd.grad` see the gradient as usual.
    """
    if type(node).__name__.startswith("SparseCompressedTensorBackward") and not node.metadata.get(__name__):
        node.metadata[__name__] = True
        node.register_prehook(_hand_in_decoy)
        node.register_hook(partial(_replace_result, rows, merge))


class _Decoy(torch.nn.Parameter):
    """Gets through `grad.to_dense().sparse_mask(tensor).values()` at no cost, with a result of the right shape.

    Hiding the gradient would not do: a hook cannot replace a result of None. `Parameter` is the base because its
    constructor is the one public way to give a sparse tensor another class.
    """

    gradient: Tensor

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return args[1].detach() if operator is torch.ops.aten.sparse_mask.default else args[0]


def _hand_in_decoy(grads: tuple[Tensor | None]) -> tuple[Tensor] | None:
    if type(grad := grads[0]) is not Tensor:
        return None
    decoy = _Decoy(grad, requires_grad=False)
    decoy.gradient = grad
    return (decoy,)


def _replace_result(
    rows: Rows, merge: Merge | None, results: tuple[Tensor | None], grads: tuple[Tensor | None]
) -> tuple[Tensor] | None:
    if results[0] is None or not isinstance(grads[0], _Decoy):
        return None
    grad = values_at(grads[0].gradient, rows)
    if merge is not None:
        grad = grad[torch.empty_like(merge.order).index_copy_(0, merge.order, torch.repeat_interleave(merge.counts))]
    return (grad.reshape(results[0].shape),)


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
