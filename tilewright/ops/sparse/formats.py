"""Take a sparse operand apart into a pattern and values, and put a result together in the operand's form.

Both steps are differentiable any number of times and never make a dense tensor. The gradient of a torch sparse
tensor has its layout and its pattern, coalesced. Dynamo traces through both for a pair.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import torch
from torch import Tensor

from tilewright.ops.library import between_graphs
from tilewright.ops.sparse.formats_autograd import values_of
from tilewright.ops.sparse.pattern import Pattern, check_values, trusted_pattern
from tilewright.ops.sparse.pattern_indices import read_indices

Sparse: TypeAlias = Tensor | tuple[Pattern, Tensor]


def is_pair(operand: Any) -> bool:
    return isinstance(operand, tuple | list) and len(operand) == 2 and isinstance(operand[0], Pattern)


def is_sparse(operand: Any) -> bool:
    return is_pair(operand) or (isinstance(operand, Tensor) and operand.layout != torch.strided)


def take_apart(function: str, name: str, operand: Sparse, allows_heads: bool = False) -> tuple[Pattern, Tensor]:
    """The checked, coalesced pattern of a COO or CSR tensor or of a pair, and one value for each entry."""
    if is_pair(operand):
        pattern, values = operand
        check_values(f"{function}: {name}", pattern, values, allows_heads)
        return pattern, values
    if not isinstance(operand, Tensor):
        raise TypeError(
            f"{function}: {name} must be a sparse tensor or a pair (pattern, values), not {type(operand).__name__}"
        )
    return _take_tensor_apart(f"{function}: {name}", operand)


@between_graphs
def _take_tensor_apart(where: str, tensor: Tensor) -> tuple[Pattern, Tensor]:
    rows, merge = read_indices(where, tensor)
    return trusted_pattern(*rows), values_of(tensor, rows, merge)


def pattern_of(function: str, name: str, mask: Sparse | Pattern) -> Pattern:
    """`take_apart` for a mask, whose values do not count. It may be a bare pattern."""
    if isinstance(mask, Pattern):
        return mask
    if not isinstance(mask, Tensor):
        return take_apart(function, name, mask, allows_heads=True)[0]
    return trusted_pattern(*read_indices(f"{function}: {name}", mask)[0])


def put_together(pattern: Pattern, values: Tensor, like: Sparse | Pattern) -> Sparse:
    """A tensor with the layout of `like` if that is a tensor, and otherwise a pair."""
    return pattern.to_sparse(values, like.layout) if isinstance(like, Tensor) else (pattern, values)
