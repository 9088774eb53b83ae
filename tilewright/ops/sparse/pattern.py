"""Where the entries of a sparse matrix lie, apart from their values."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright.ops.sparse import pattern_indices
from tilewright.ops.sparse.formats_autograd import assemble, values_at
from tilewright.ops.sparse.pattern_indices import INDEX_DTYPES, LAYOUTS, Rows


class Pattern:
    """The checked indices of a sparse matrix or a batch of them, and those of its transpose.

    They are in CSR form, with the columns of each row sorted and distinct, and a batch's matrices stacked by rows.
    A pair `(pattern, values)` stands for a sparse tensor, also under `torch.compile`. Its values are 1-D, in row-major
    order. Build a pattern outside compiled code, and never write to its indices.
    """

    crow_indices: Tensor
    col_indices: Tensor
    shape: tuple[int, ...]
    _transpose: tuple[Tensor, Tensor, Tensor] | None
    # For each list of masks that this pattern leads: the others, and the layout that attention built for the list.
    _attention_layouts: tuple[tuple[tuple[Pattern, ...], list[Tensor]], ...] = ()

    def __init__(self, crow_indices: Tensor, col_indices: Tensor, shape: Sequence[int]) -> None:
        sizes = tuple(operator.index(size) for size in shape)
        if not sizes or min(sizes) < 0:
            raise ValueError(f"Pattern: shape must have at least one size, and no negative one, but got {sizes}")
        if not (isinstance(crow_indices, Tensor) and isinstance(col_indices, Tensor)):
            raise TypeError("Pattern: crow_indices and col_indices must be tensors")
        rows, merge = pattern_indices.read_csr("Pattern", crow_indices, col_indices, sizes)
        if merge is not None:
            raise ValueError(
                "Pattern: the columns of each row must be sorted and distinct. Pattern.from_sparse takes any order"
            )
        self._keep(rows)

    def _keep(self, rows: Rows) -> None:
        # Copies, which the caller cannot change after the check, and which autograd can save.
        with torch.inference_mode(False):
            self.crow_indices, self.col_indices, self.shape = rows.crow.clone(), rows.col.clone(), rows.shape
            self._transpose = None
            # Now, because compiled code could not keep it.
            if len(self.shape) > 1:
                self.transpose()

    @classmethod
    def from_sparse(cls, tensor: Tensor) -> Pattern:
        """The pattern of a COO or CSR tensor. A position that is stored twice counts once."""
        pattern = cls.__new__(cls)
        pattern._keep(pattern_indices.read_indices("Pattern.from_sparse: tensor", tensor)[0])
        return pattern

    @classmethod
    def from_dense(cls, tensor: Tensor) -> Pattern:
        """The pattern of a dense tensor's nonzero elements."""
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or not tensor.dim():
            raise TypeError("Pattern.from_dense: tensor must be a dense tensor of at least one dimension")
        pattern = cls.__new__(cls)
        pattern._keep(
            pattern_indices.from_positions(tensor.flatten().nonzero()[:, 0], tuple(tensor.shape), torch.int64)
        )
        return pattern

    @classmethod
    def from_edges(cls, edges: Tensor, shape: int | Sequence[int]) -> Pattern:
        """`edges` is (2, count): rows and then columns, in any order. A repeated edge counts once.

        `shape` is the number of nodes, or those of the rows and the columns.
        """
        sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else (shape, shape)))
        if len(sizes) != 2 or min(sizes) < 0:
            raise ValueError(f"Pattern.from_edges: shape must be one size or two, and not negative, but got {shape}")
        pattern = cls.__new__(cls)
        positions = _positions_of_edges("Pattern.from_edges", edges, sizes)
        pattern._keep(pattern_indices.from_positions(positions.unique(), sizes, torch.int64))
        return pattern

    def edges(self) -> Tensor:
        """The coordinates of the entries, in their order, as (dimensions, nnz)."""
        return pattern_indices.coordinates(rows_of(self))

    def entries_of(self, edges: Tensor) -> Tensor:
        """The number of each edge's entry in a matrix. It puts values that come with an edge list in order."""
        if len(self.shape) != 2 or (isinstance(edges, Tensor) and edges.device != self.device):
            raise RuntimeError(f"Pattern.entries_of needs a matrix, on the device of the edges, but this is {self}")
        wanted = _positions_of_edges("Pattern.entries_of", edges, self.shape)
        own = pattern_indices.positions(rows_of(self))
        entries = torch.searchsorted(own, wanted)
        if len(missing := (torch.nn.functional.pad(own, (0, 1), value=-1)[entries] != wanted).nonzero()):
            raise IndexError(f"Pattern.entries_of: the pattern lacks the edge {edges[:, missing[0, 0]].tolist()}")
        return entries

    @property
    def nnz(self) -> int:
        """The number of entries, over the whole batch."""
        return self.col_indices.shape[0]

    @property
    def device(self) -> torch.device:
        return self.col_indices.device

    def transpose(self) -> tuple[Pattern, Tensor]:
        """The pattern with its last two dimensions swapped, and `order`: its values are `values[order]`."""
        if len(self.shape) < 2:
            raise ValueError(f"Pattern.transpose needs two dimensions, but the shape is {self.shape}")
        if self._transpose is None:
            # A later call may have to save it for the backward pass.
            with torch.inference_mode(False):
                flipped, order = pattern_indices.transposed(rows_of(self))
            self._transpose = (flipped.crow, flipped.col, order)
        crow, col, order = self._transpose
        return trusted_pattern(crow, col, (*self.shape[:-2], self.shape[-1], self.shape[-2])), order

    def to(self, device: torch.device | str | int) -> Pattern:
        device = torch.device(device)
        moved = trusted_pattern(self.crow_indices.to(device), self.col_indices.to(device), self.shape)
        if self._transpose is not None:
            crow, col, order = self._transpose
            moved._transpose = (crow.to(device), col.to(device), order.to(device))
        return moved

    def values_of(self, tensor: Tensor) -> Tensor:
        """What a dense, COO or CSR tensor of this shape holds at each entry. It is differentiable."""
        if tuple(tensor.shape) != self.shape:
            raise RuntimeError(f"Pattern.values_of: the tensor has the shape {tuple(tensor.shape)}, not {self.shape}")
        if tensor.device != self.device:
            raise RuntimeError(f"Pattern.values_of: the pattern is on {self.device} and the tensor on {tensor.device}")
        return values_at(tensor, rows_of(self), "Pattern.values_of: tensor")

    def to_sparse(self, values: Tensor, layout: torch.layout = torch.sparse_csr) -> Tensor:
        """A CSR or coalesced COO tensor that holds `values`. Their gradient never passes through a dense tensor."""
        if layout not in LAYOUTS:
            raise ValueError(f"Pattern.to_sparse: layout must be torch.sparse_csr or torch.sparse_coo, not {layout}")
        check_values("Pattern.to_sparse", self, values)
        return assemble(rows_of(self), values, layout)

    def __repr__(self) -> str:
        return f"Pattern(shape={self.shape}, nnz={self.nnz}, device='{self.device}')"


def _positions_of_edges(where: str, edges: Tensor, shape: tuple[int, ...]) -> Tensor:
    if not isinstance(edges, Tensor) or edges.layout != torch.strided or edges.dtype not in INDEX_DTYPES:
        raise TypeError(f"{where}: edges must be a dense tensor of int32 or int64")
    if edges.dim() != 2 or len(edges) != 2:
        raise ValueError(f"{where}: edges must have the shape (2, count), not {tuple(edges.shape)}")
    pattern_indices.check_coordinates(f"{where}: edges", edges, shape)
    return torch.add(edges[1].long(), edges[0].long(), alpha=shape[1])


def trusted_pattern(crow: Tensor, col: Tensor, shape: tuple[int, ...]) -> Pattern:
    """A pattern of indices that are known to be right. They are not copied, and are transposed only on demand."""
    pattern = object.__new__(Pattern)
    pattern.crow_indices, pattern.col_indices, pattern.shape, pattern._transpose = crow, col, shape, None
    return pattern


def rows_of(pattern: Pattern) -> Rows:
    return Rows(pattern.crow_indices, pattern.col_indices, pattern.shape)


def check_values(where: str, pattern: Pattern, values: Tensor, allows_heads: bool = False) -> None:
    if not isinstance(values, Tensor) or values.layout != torch.strided:
        raise TypeError(f"{where}: the values of a pattern must be a dense tensor")
    if values.dim() not in ((1, 2) if allows_heads else (1,)) or values.shape[0] != pattern.nnz:
        raise RuntimeError(
            f"{where}: a pattern of {pattern.nnz} entries needs as many values in one dimension, "
            f"{'or as (entries, heads), ' if allows_heads else ''}"
            f"but they have the shape {tuple(values.shape)}"
        )
    if values.device != pattern.device:
        raise RuntimeError(f"{where}: the pattern is on {pattern.device} and its values are on {values.device}")
