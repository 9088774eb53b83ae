"""sparse @ sparse. Torch computes a GPU's product, but not the gradients: it forms `grad @ b.T`, which can be dense."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.kernels.sparse import sparse_product as kernels
from tilewright.kernels.tiling.sizes import accumulator_dtype
from tilewright.ops.checks import autocast, autocast_dtype, check_floats
from tilewright.ops.library import between_graphs
from tilewright.ops.sparse.entries import Entries, merged, ravel, sum_runs, unravel
from tilewright.ops.sparse.entries_formats import INT32_MAX, is_coo, join, split
from tilewright.ops.sparse.formats import Sparse, put_together, take_apart
from tilewright.ops.sparse.pattern import Pattern, rows_of, trusted_pattern
from tilewright.ops.sparse.pattern_indices import Rows, compress, coordinates
from tilewright.runtime import settings, torch_private

# The backward pass lists the scalar products, about this many at a time.
PRODUCTS_AT_ONCE = 2**20
# A dense row of scratch may be so long, or as long as b has entries. Else the columns in use are numbered first.
_LONGEST_SCRATCH = 2**18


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
    if torch_private.are_functorch_transforms_active():
        raise NotImplementedError("matmul: sparse @ sparse does not support torch.func. Use torch.autograd")
    if _are_plain_matrices(a, b):
        return _product_of_matrices(a, b)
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


def _uses_kernels(device: torch.device) -> bool:
    return kernels.method(settings.current.target_for(device)).uses_gustavson


def _are_plain_matrices(a: Any, b: Any) -> bool:
    """Whether our kernels can take them as they are. A COO tensor may have billions of rows, or dense dimensions."""
    x, y = (each if isinstance(each, Tensor) else each[0] for each in (a, b))
    if not (len(x.shape) == len(y.shape) == 2 and x.shape[1] == y.shape[0] and _uses_kernels(x.device)):
        return False
    coo_fits = all(each.sparse_dim() == 2 and _has_room_for(len(each), each) for each in (a, b) if is_coo(each))
    return coo_fits and _has_room_for(y.shape[1], y)


def _has_room_for(length: int, matrix: Tensor | Pattern) -> bool:
    return length <= max(_LONGEST_SCRATCH, matrix._nnz() if isinstance(matrix, Tensor) else matrix.nnz)


def _product_of_matrices(a: Sparse, b: Sparse) -> Sparse:
    """It needs no lists of entries."""
    (x, x_values), (y, y_values) = take_apart("matmul", "input", a), take_apart("matmul", "other", b)
    dtype = autocast_dtype(x_values)
    x_values, y_values = autocast(x_values, dtype), autocast(y_values, dtype)
    check_floats("matmul", input=x_values, other=y_values)
    rows, values = _multiply(rows_of(x), x_values.detach(), rows_of(y), y_values.detach())
    needs_gradient = torch.is_grad_enabled() and (x_values.requires_grad or y_values.requires_grad)
    # `_Contract` also refuses a tangent, which would be lost here.
    if needs_gradient or torch_private.forward_ad_level() >= 0:
        left, right = coordinates(rows_of(x)), coordinates(rows_of(y))
        structure = _Structure(left, right, coordinates(rows), x.shape[0], x.shape[1], y.shape[1])
        known, *factors = (each.to(accumulator_dtype(each.dtype)) for each in (values, x_values, y_values))
        values = _Contract.apply(structure, 2, known, *factors, None).to(values.dtype)
    return put_together(trusted_pattern(*rows), values, a)


def _multiply(a: Rows, a_values: Tensor, b: Rows, b_values: Tensor) -> tuple[Rows, Tensor]:
    shape = a.shape[0], b.shape[1]
    counts = kernels.count_entries(kernels.Csr(a.crow, a.col), kernels.Csr(b.crow, b.col), shape[1])
    crow = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    nnz = int(crow[-1])
    crow = crow if max(nnz, *shape) > INT32_MAX else crow.to(a.col.dtype)
    # No dispatcher lies between here and the kernel, to resolve a lazy negation.
    operands = (
        kernels.Csr(x.crow, x.col, data.resolve_neg().contiguous()) for x, data in ((a, a_values), (b, b_values))
    )
    col, values = kernels.sparse_product(*operands, crow, nnz, shape[1])
    return Rows(crow, col, shape), values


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
    if _uses_kernels(a_values.device):
        left, right = (
            Rows(compress(x[0], shape[0], x.dtype), x[1].contiguous(), shape) for x, shape in ((a, (m, k)), (b, (k, n)))
        )
        rows, values = _multiply(left, a_values, right, b_values)
        return coordinates(rows), values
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
