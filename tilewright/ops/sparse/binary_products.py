"""sparse @ sparse. Torch computes the product, but not the gradients: it forms `grad @ b.T`, which can be dense."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.kernels.tiling.sizes import accumulator_dtype
from tilewright.ops.checks import autocast, autocast_dtype, check_floats
from tilewright.ops.library import between_graphs
from tilewright.ops.sparse.entries import Entries, merged, ravel, sum_runs, unravel
from tilewright.ops.sparse.entries_formats import join, split
from tilewright.ops.sparse.formats import Sparse

# The backward pass lists the scalar products, about this many at a time.
PRODUCTS_AT_ONCE = 2**20


class _Structure(NamedTuple):
    """The sorted (2, nnz) indices of a, b and a @ b, which are (m, k), (k, n) and (m, n)."""

    a: Tensor
    b: Tensor
    c: Tensor
    m: int
    k: int
    n: int


@between_graphs
def sparse_sparse_matmul(a: Sparse, b: Sparse) -> Sparse:
    """As `torch.matmul`, in the form of `a`. There is an entry wherever two entries meet, even if the sum is 0."""
    x, y = split("matmul", "input", a), split("matmul", "other", b)
    dtype = autocast_dtype(x.values)
    x, y = (each._replace(values=autocast(each.values, dtype)) for each in (x, y))
    check_floats("matmul", input=x.values, other=y.values)
    for name, each in (("input", x), ("other", y)):
        if not each.shape or each.values.dim() > 1:
            raise NotImplementedError(f"matmul: {name} must have at least one dimension, and only sparse ones")
    mismatch = f"matmul: the shapes {x.shape} and {y.shape} cannot be multiplied"
    row_vector, column_vector = len(x.shape) == 1, len(y.shape) == 1
    x, y = _unsqueeze(x, 0) if row_vector else x, _unsqueeze(y, 1) if column_vector else y
    if x.shape[-1] != y.shape[-2]:
        raise RuntimeError(mismatch)
    try:
        batch = tuple(torch.broadcast_shapes(x.shape[:-2], y.shape[:-2]))
    except RuntimeError:
        raise RuntimeError(mismatch) from None
    indices, values, shape = _batched_product(x, y, batch)
    kept = [*range(len(batch)), *([] if row_vector else [-2]), *([] if column_vector else [-1])]
    if not kept:
        return values.sum()
    return join(Entries(indices[kept], values, tuple(shape[dim] for dim in kept)), a)


def _unsqueeze(entries: Entries, dim: int) -> Entries:
    indices, values, shape = entries
    indices = torch.cat((indices[:dim], indices.new_zeros(1, len(values)), indices[dim:]))
    return Entries(indices, values, (*shape[:dim], 1, *shape[dim:]))


def _broadcast(entries: Entries, batch: tuple[int, ...]) -> Entries:
    while len(entries.shape) < len(batch) + 2:
        entries = _unsqueeze(entries, 0)
    indices, values, shape = entries
    for dim, size in enumerate(batch):
        if shape[dim] != size:
            indices = indices.repeat(1, size)
            indices[dim] = torch.arange(size, device=indices.device).repeat_interleave(len(values))
            values = values.repeat(size)
    return merged(indices, values, (*batch, *shape[-2:]))


def _batched_product(x: Entries, y: Entries, batch: tuple[int, ...]) -> Entries:
    dtype, shape = x.values.dtype, (*batch, x.shape[-2], y.shape[-1])
    x, y = (_broadcast(each._replace(values=each.values.to(accumulator_dtype(dtype))), batch) for each in (x, y))
    # One product serves the batch: x is block diagonal, and y is stacked. Only rows and columns in use get a number.
    rows, x_rows = ravel(x.indices[:-1], x.shape).unique_consecutive(return_inverse=True)
    x_inner = ravel(torch.cat((x.indices[:-2], x.indices[-1:])), y.shape)
    inner, numbers = torch.cat((x_inner, ravel(y.indices[:-1], y.shape))).unique(return_inverse=True)
    columns, y_columns = y.indices[-1].unique(return_inverse=True)
    a, b = torch.stack((x_rows, numbers[: len(x_rows)])), torch.stack((numbers[len(x_rows) :], y_columns))
    sizes = len(rows), len(inner), len(columns)
    c, known = _product(a, x.values.detach(), b, y.values.detach(), *sizes)
    values = _Contract.apply(_Structure(a, b, c, *sizes), 2, known, x.values, y.values, None)
    indices = torch.cat((unravel(rows, shape[:-1])[:, c[0]], columns[c[1]][None]))
    return Entries(indices, values.to(dtype), shape)


def _product(a: Tensor, a_values: Tensor, b: Tensor, b_values: Tensor, m: int, k: int, n: int) -> tuple[Tensor, Tensor]:
    if not (len(a_values) and len(b_values)):
        return a[:, :0], a_values[:0]
    x = torch.sparse_coo_tensor(a, a_values, (m, k), is_coalesced=True, check_invariants=False)
    y = torch.sparse_coo_tensor(b, b_values, (k, n), is_coalesced=True, check_invariants=False)
    product = torch.sparse.mm(x, y)
    return merged(product._indices(), product._values(), (m, n))[:2]


def _sampled(wanted: Tensor, y: Entries, z: Entries) -> Tensor:
    """`z @ y.T` at the indices `wanted`. Wherever (i, k) is wanted and y has (k, j), z must have (i, j)."""
    starts = torch.searchsorted(y.indices[0].contiguous(), torch.arange(y.shape[0] + 1, device=wanted.device))
    firsts, counts = starts[wanted[1]], starts.diff()[wanted[1]]
    pieces = ((counts.cumsum(0) - counts) // PRODUCTS_AT_ONCE).unique_consecutive(return_counts=True)[1]
    keys, result = z.keys, y.values.new_empty(len(counts))
    for low, high in itertools.pairwise([0, *pieces.cumsum(0).tolist()]):
        lengths = counts[low:high]
        owners = torch.repeat_interleave(lengths)
        shifts = firsts[low:high] - (lengths.cumsum(0) - lengths)
        in_y = shifts[owners] + torch.arange(len(owners), device=owners.device)
        in_z = torch.searchsorted(keys, torch.add(y.indices[1][in_y], wanted[0, low:high][owners], alpha=z.shape[1]))
        result[low:high] = sum_runs(y.values[in_y] * z.values[in_z], lengths)
    return result


class _Contract(torch.autograd.Function):
    """The gradient of `sum(a[i, k] * b[k, j] * c[i, j])` for the factor number `free`, which is passed as None.

    For c that is the product, for a and b its gradients, and every further derivative is one of the three again.
    """

    @staticmethod
    def forward(ctx: Any, structure: _Structure, free: int, known: Tensor | None, *factors: Any) -> Tensor:
        ctx.structure, ctx.free = structure, free
        ctx.save_for_backward(*factors)
        if known is not None:
            return known.detach()
        a, b, c, m, k, n = structure
        if free == 0:
            return _sampled(a, Entries(b, factors[1], (k, n)), Entries(c, factors[2], (m, n)))
        if free == 1:
            return _sampled(b.flip(0), merged(a.flip(0), factors[0], (k, m)), merged(c.flip(0), factors[2], (n, m)))
        return _product(a, factors[0], b, factors[1], m, k, n)[1].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        factors = [grad if each is None else each for each in ctx.saved_tensors]
        grads = [
            _Contract.apply(ctx.structure, free, None, *factors[:free], None, *factors[free + 1 :]) if needed else None
            for free, needed in enumerate(ctx.needs_input_grad[3:])
        ]
        return None, None, None, *grads
