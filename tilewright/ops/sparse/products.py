"""Products of sparse and dense matrices. A sparse operand is a COO or CSR tensor, or a pair (pattern, values)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.ops.broadcasting import broadcasts_to
from tilewright.ops.checks import autocast, autocast_dtype, check_floats
from tilewright.ops.sparse import pattern_indices
from tilewright.ops.sparse.binary import add
from tilewright.ops.sparse.binary_products import sparse_sparse_matmul
from tilewright.ops.sparse.formats import Sparse, is_sparse, pattern_of, put_together, take_apart
from tilewright.ops.sparse.formats_autograd import values_of
from tilewright.ops.sparse.pattern import Pattern, rows_of, trusted_pattern
from tilewright.ops.sparse.products_operators import index_tensors, multiply, sample


def matmul(input: Sparse, other: Sparse) -> Any:
    """Like `torch.matmul`, where at least one operand is sparse. The result is dense unless both are."""
    if is_sparse(input) and is_sparse(other):
        return sparse_sparse_matmul(input, other)
    return _product("matmul", ("input", "other"), input, other)


def mv(input: Sparse, vec: Tensor) -> Tensor:
    """A sparse matrix, or each of a batch, times a dense vector."""
    if not isinstance(vec, Tensor) or is_sparse(vec):
        raise TypeError("mv: vec must be a dense tensor")
    if vec.dim() != 1:
        raise RuntimeError(f"mv: vec must have one dimension, but has the shape {tuple(vec.shape)}")
    return _product("mv", ("input", "vec"), input, vec)


def addmm(input: Sparse, mat1: Sparse, mat2: Sparse, *, beta: float = 1, alpha: float = 1) -> Any:
    """`beta * input + alpha * matmul(mat1, mat2)`. It is sparse only if all three are.

    If `beta` is 0, NaN in `input` does not count.
    """
    if not (isinstance(input, Tensor) or is_sparse(input)):
        raise TypeError(f"addmm: input must be a Tensor, not {type(input).__name__}")
    if not (is_sparse(mat1) and is_sparse(mat2)):
        return _product("addmm", ("mat1", "mat2", "input"), mat1, mat2, _dense(input), float(alpha), float(beta))
    product = sparse_sparse_matmul(mat1, mat2)
    if is_sparse(input):
        pattern, values = take_apart("addmm", "input", input)
        return add(put_together(pattern, _scaled(values, beta), input), product, alpha=alpha)
    addend, dense = _scaled(_dense(input), beta), _dense(product)
    check_floats("addmm", mat1=dense, input=addend)
    return torch.add(_expanded("addmm", addend, tuple(dense.shape)), dense, alpha=alpha)


def linear(input: Tensor, weight: Sparse, bias: Tensor | None) -> Tensor:
    """`input @ weight.mT + bias`, which reads the weight by its rows."""
    return _product("Linear", ("input", "weight", "bias"), input, weight, bias, beta=1.0, transposes_second=True)


def _scaled(values: Tensor, beta: float) -> Tensor:
    values = autocast(values, autocast_dtype(values))
    return values * beta if beta else values.masked_fill(values.new_ones((), dtype=torch.bool), 0)


def _dense(operand: Any) -> Any:
    if not is_sparse(operand):
        return operand
    pattern, values = take_apart("addmm", "input", operand)
    places = pattern_indices.traced_positions(rows_of(pattern))
    return values.new_zeros(math.prod(pattern.shape)).index_copy(0, places, values).view(pattern.shape)


def masked_matmul(a: Tensor, b: Tensor, mask: Sparse | Pattern) -> Any:
    """The entries of the dense `a @ b` that `mask` stores, whatever their values there.

    The result has the layout of `mask`. It is a pair (pattern, values) if `mask` is a pattern or a pair.
    """
    dtype = autocast_dtype(a)
    a, b = autocast(a, dtype), autocast(b, dtype)
    check_floats("masked_matmul", a=a, b=b)
    pattern = pattern_of("masked_matmul", "mask", mask)
    if pattern.device != a.device:
        raise RuntimeError(f"masked_matmul: a is on {a.device} and mask is on {pattern.device}")
    shapes = tuple(a.shape), tuple(b.shape), pattern.shape
    if a.dim() < 2 or b.dim() < 2 or a.shape[-1] != b.shape[-2] or pattern.shape[-2:] != (a.shape[-2], b.shape[-1]):
        raise RuntimeError(f"masked_matmul: a, b and mask must be (..., M, K), (..., K, N), (..., M, N), not {shapes}")
    batch = _broadcast("masked_matmul", *shapes)
    if pattern.shape[:-2] != batch:
        pattern = trusted_pattern(*pattern_indices.broadcast(rows_of(pattern), batch))
    left, right = (x.expand(*batch, -1, -1).reshape(math.prod(batch), *x.shape[-2:]) for x in (a, b.mT))
    return put_together(pattern, sample(*index_tensors(pattern), left, right, 1.0, a.dtype), mask)


def _broadcast(function: str, *shapes: Sequence[int]) -> tuple[int, ...]:
    """The batch dimensions that matrices of these shapes have together."""
    batch = [1] * max(len(shape) - 2 for shape in shapes)
    for shape in shapes:
        for dim in range(-1, 1 - len(shape), -1):
            if batch[dim] == 1:
                batch[dim] = shape[dim - 2]
            elif shape[dim - 2] != 1 and shape[dim - 2] != batch[dim]:
                raise RuntimeError(f"{function}: the batch dimensions of the shapes {shapes} do not broadcast")
    return tuple(batch)


def _product(
    function: str,
    names: tuple[str, ...],
    first: Any,
    second: Any,
    addend: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    transposes_second: bool = False,
) -> Tensor:
    dense_first = not is_sparse(first)
    if dense_first and not is_sparse(second):
        raise TypeError(f"{function}: an operand must be a sparse COO or CSR tensor, or a pair (pattern, values)")
    sparse_name, dense_name = (names[1], names[0]) if dense_first else names[:2]
    as_stored = None if dense_first else _as_stored(first, second)
    pattern, values = as_stored or take_apart(function, sparse_name, second if dense_first else first)
    dtype = autocast_dtype(values)
    dense, addend = autocast(first if dense_first else second, dtype), autocast(addend, dtype)
    # Under autocast the kernel reads the values as they are, so their gradient is never rounded to 16 bits.
    operands = {sparse_name: values if dtype is None else autocast(values.new_empty(0), dtype), dense_name: dense}
    check_floats(function, **operands, **({} if addend is None else {names[2]: addend}))

    shapes = (tuple(dense.shape), pattern.shape) if dense_first else (pattern.shape, tuple(dense.shape))
    if len(pattern.shape) < 2 or dense.dim() < 1:
        raise RuntimeError(f"{function}: needs a sparse matrix and a dense matrix or vector, not the shapes {shapes}")
    # With the dense operand first, this computes the transpose of sparse.mT @ dense.mT.
    is_vector = dense.dim() == 1
    dense = dense[:, None] if is_vector else dense.mT if dense_first else dense
    transpose = dense_first and not transposes_second
    height, depth = (pattern.shape[-1], pattern.shape[-2]) if transpose else pattern.shape[-2:]
    if depth != dense.shape[-2]:
        raise RuntimeError(f"{function}: the shapes {shapes[0]} and {shapes[1]} cannot be multiplied")
    batch, width = _broadcast(function, *shapes), dense.shape[-1]
    if addend is not None:
        ending = (height,) if is_vector else (width, height) if dense_first else (height, width)
        addend = _expanded(function, addend, (*batch, *ending))
        addend = addend[..., None] if is_vector else addend.mT if dense_first else addend

    # Where one sparse matrix meets many dense ones, those are laid side by side as one.
    rank = len(batch)
    stacked = (1,) * (rank + 2 - len(pattern.shape)) + pattern.shape[:-2]
    shared = [dim for dim in range(rank) if stacked[dim] == 1]
    kept = [dim for dim in range(rank) if stacked[dim] != 1]
    order = [*kept, rank, *shared, rank + 1]
    matrices, columns = math.prod(stacked), math.prod([batch[dim] for dim in shared]) * width
    dense = dense.expand(*batch, depth, width).permute(order).reshape(matrices, depth, columns)
    if addend is not None:
        addend = addend.permute(order).reshape(matrices, height, columns)
    options = height, transpose, dense_first, alpha, beta
    out: Tensor = multiply(*index_tensors(pattern), values, dense, addend, *options)
    sizes = (*batch, height, width)
    out = out.view([sizes[dim] for dim in order]).permute([order.index(dim) for dim in range(rank + 2)])
    return (out.squeeze(-1) if is_vector else out.mT if dense_first else out).contiguous()


def _as_stored(sparse: Sparse, dense: Any) -> tuple[Pattern, Tensor] | None:
    """Saves a CPU a pass over the columns. The kernel checks each one it reads, and a sum takes them in any order.

    Only the sparse tensor's gradient needs them coalesced, and a GPU's kernel could not raise an `IndexError`.
    """
    if not (isinstance(sparse, Tensor) and sparse.is_cpu and isinstance(dense, Tensor) and dense.numel()):
        return None
    if (sparse.requires_grad and torch.is_grad_enabled()) or not sparse.numel():
        return None
    rows = pattern_indices.stored_rows(sparse)
    return None if rows is None else (trusted_pattern(*rows), values_of(sparse, rows, None))


def _expanded(function: str, addend: Tensor, shape: tuple[int, ...]) -> Tensor:
    if not broadcasts_to(addend.shape, shape):
        raise RuntimeError(
            f"{function}: input of shape {tuple(addend.shape)} does not broadcast to the result's {shape}"
        )
    return addend.expand(shape)
