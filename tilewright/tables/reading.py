"""Reads the rows or the bags of many features, and makes their gradients, with the launches that one would take.

Each result, and each table's gradient, is what `ops.embedding` or `ops.embedding_bag` would give.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.common.errors import KernelAssertionError
from tilewright.kernels.shared.catalog import Slices, sizes_of, starts_of
from tilewright.kernels.tables.many_bags import ManyBags, locate_many, reduce_many, weight_gradients
from tilewright.kernels.tables.moves import Sources, move_rows
from tilewright.kernels.tables.rows import sums_of_rows
from tilewright.kernels.tiling.sizes import accumulator_dtype
from tilewright.ops.embedding import id_error
from tilewright.ops.embedding_bag import offsets_error
from tilewright.runtime.pages import new_matrices
from tilewright.runtime.torch_private import has_storage
from tilewright.tables.directory import RESERVED_ROWS
from tilewright.tables.gradients import Claim
from tilewright.tables.grouping import end_to_end, floats_end_to_end, parts_of, repeated
from tilewright.tables.settings import INT64_MAX


class Feature(NamedTuple):
    """`ids` name `rows`, which is the memory of `weight`. `padding` is the id that gets no gradient, or -1.

    A hash table has a `claim`, and its reserved rows get none either if it `has_unknown` keys. `closed` offsets have
    the end of the last bag too.
    """

    name: str
    weight: Tensor
    rows: Tensor
    claim: Claim | None
    has_unknown: bool
    padding: int
    ids: Tensor
    offsets: Tensor | None = None
    sample_weights: Tensor | None = None
    closed: bool = False


class Reading:
    """It keeps copies of the ids, offsets and sample weights, laid end to end in the order of `features`."""

    def __init__(self, by_table: list[list[Feature]], mode: str | None, is_sparse: bool) -> None:
        self.by_table, self.mode, self.is_sparse = by_table, mode, is_sparse
        self.features = features = [feature for each in by_table for feature in each]
        self.counts = [feature.ids.numel() for feature in features]
        self.ids = Slices(end_to_end([feature.ids for feature in features]).long(), starts_of(self.counts))
        self.tables = Sources.of([feature.rows for feature in features])
        self.argmax: Slices | None = None
        self.bags: Any = None
        self.versions: list[tuple[Tensor, int]] = []

    def forward(self) -> list[Tensor]:
        like, widths = self.features[0].rows, self.tables.width
        try:
            if self.mode is not None:
                return self._reduce_bags(self.mode)
            results = new_matrices([feature.ids.shape for feature in self.features], widths, like.dtype, like.device)
            move_rows(self.tables, self.counts, results, like.device, picks=self.ids)
            return results
        except KernelAssertionError:
            raise self._fault() from None

    def table_gradients(self, grads: Sequence[Tensor | None], accumulators: Sequence[Any]) -> list[Tensor | None]:
        """A feature whose table needs no gradient has none among `grads`."""
        like = self.features[0].rows
        ids, counts, columns = self._positions_with_gradient(has_grad := [grad is not None for grad in grads])
        widths, totals, is_used = self.tables.width, counts, has_grad
        spans = [] if len(self.by_table) == len(counts) else list(pairwise(starts_of(map(len, self.by_table))))
        if spans:
            widths, totals = [widths[start] for start, _ in spans], [sum(counts[start:stop]) for start, stop in spans]
            is_used = [any(has_grad[start:stop]) for start, stop in spans]
        # A dense gradient is rounded only once it is summed.
        dtype = like.dtype if self.is_sparse else accumulator_dtype(like.dtype)
        parts = values = new_matrices([(total,) for total in totals], widths, dtype, like.device)
        if spans:
            tables = zip(values, spans, strict=True)
            parts = [part for each, (start, stop) in tables for part in each.split_with_sizes(counts[start:stop])]
        move_rows(self._as_sources(grads), counts, parts, like.device, **columns)
        firsts = [each[0] for each in self.by_table]
        if not self.is_sparse:
            dense = sums_of_rows([each.rows.shape for each in firsts], like.dtype, ids.split_with_sizes(totals), values)
            return [each if used else None for each, used in zip(dense, is_used, strict=True)]
        by_table = zip(firsts, accumulators, parts_of(ids, totals), values, strict=False)
        return [_sparse_gradient(*each) if used else None for each, used in zip(by_table, is_used, strict=True)]

    def sample_weight_gradients(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """For the features that have such weights. One whose weights need no gradient has none among `grads`."""
        counts = [0 if grad is None else count for grad, count in zip(grads, self.counts, strict=True)]
        found = self.features[0].rows.new_empty(sum(counts)).split_with_sizes(counts)
        bags, owners = self.bags._replace(id_count=counts), locate_many(self.bags, None)[0]
        weight_gradients(self.tables, self._as_sources(grads), bags, owners, found)
        return [
            None if grad is None else each.view(feature.ids.shape)
            for feature, grad, each in zip(self.features, grads, found, strict=True)
            if feature.sample_weights is not None
        ]

    def _reduce_bags(self, mode: str) -> list[Tensor]:
        features, like, ids = self.features, self.features[0].rows, self.ids.tensor
        offsets = _offsets(features, ids)
        offset_counts = [len(each) for each in offsets]
        numbers = [count - feature.closed for count, feature in zip(offset_counts, features, strict=True)]
        weights = None
        if any(feature.sample_weights is not None for feature in features):
            one = like.new_ones(1)
            given = [
                one.expand(n) if each.sample_weights is None else each.sample_weights
                for each, n in zip(features, self.counts, strict=True)
            ]
            weights = Slices(floats_end_to_end(given), self.ids.starts)
        self.bags = ManyBags(
            self.ids, weights, self.counts, Slices(torch.cat(offsets).long(), starts_of(offset_counts)), offset_counts,
            numbers, [feature.padding for feature in features], Slices(ids.new_empty(sum(numbers)), starts_of(numbers)),
        )  # fmt: skip
        if mode == "max":
            starts = starts_of([number * width for number, width in zip(numbers, self.tables.width, strict=True)])
            self.argmax = Slices(ids.new_empty(starts[-1], dtype=torch.int32), starts)
        results = new_matrices([(number,) for number in numbers], self.tables.width, like.dtype, like.device)
        reduce_many(self.tables, self.bags, mode, results, self.argmax)
        return results

    def _positions_with_gradient(self, is_used: list[bool]) -> tuple[Tensor, list[int], dict[str, Any]]:
        """Their ids, how many each feature has, and the columns by which `move_rows` makes their rows."""
        (ids, starts), counts, features = self.ids, self.counts, self.features
        by_position: dict[str, Tensor] = {}
        if self.mode is not None:
            wide = accumulator_dtype(features[0].rows.dtype)
            by_position["picks"], shares = locate_many(self.bags, wide if self.mode == "mean" else None)
            if (scales := shares if self.bags.weights is None else self.bags.weights.tensor.to(wide)) is not None:
                by_position["scales"] = scales
        drops = not all(is_used) or any(each.has_unknown or each.padding >= 0 or each.closed for each in features)
        if drops or self.mode == "max":
            facts = [
                (start, each.padding, RESERVED_ROWS * each.has_unknown if used else INT64_MAX)
                for each, start, used in zip(features, starts, is_used, strict=False)
            ]
            first, padding, least = repeated(facts, counts, ids).unbind(1)
            if self.mode in (None, "max"):
                by_position["positions" if self.mode else "picks"] = torch.arange(len(ids), device=ids.device) - first
        if drops:
            kept = ((ids >= least) & (ids != padding) & (by_position["picks"] >= 0)).nonzero().view(-1)
            starts = torch.searchsorted(kept, kept.new_tensor(starts)).tolist()
            counts = sizes_of(starts)
            by_position = {name: each.index_select(0, kept) for name, each in by_position.items()}
        columns = {name: Slices(each, starts) for name, each in by_position.items()}
        return ids.index_select(0, kept) if drops else ids, counts, columns | {"argmax": self.argmax}

    def _as_sources(self, grads: Sequence[Tensor | None]) -> Sources:
        """Nothing is read for a feature without a gradient, so its table stands in."""
        return Sources.of(
            [
                feature.rows if grad is None else _as_matrix(grad, width)
                for feature, grad, width in zip(self.features, grads, self.tables.width, strict=True)
            ]
        )

    def _fault(self) -> Exception:
        for feature in reversed(self.features):
            name, rows = f"TableCollection[{feature.name!r}]", len(feature.rows)
            if feature.offsets is not None and (error := offsets_error(name, feature.offsets, feature.ids.numel())):
                return error
            if ((feature.ids < 0) | (feature.ids >= rows)).any():
                return id_error(name, feature.ids, rows)
        raise AssertionError("A kernel refused ids and offsets that are all in range")


def _as_matrix(grad: Tensor, width: int) -> Tensor:
    """A kernel reads it by its address, but it may come sparse, lazily negated or lazily zero."""
    if grad.layout is torch.strided and not has_storage(grad):
        raise NotImplementedError("A TableCollection takes no batch of gradients. For that, call its tables")
    if grad.layout is not torch.strided or grad.is_neg() or not grad.data_ptr():
        grad = torch.empty(grad.shape, dtype=grad.dtype, device=grad.device).copy_(grad.to_dense())
    return grad if grad.ndim == 2 else grad.reshape(-1, width)


def _sparse_gradient(feature: Feature, accumulator: Any, indices: Tensor, values: Tensor) -> Tensor | None:
    if feature.claim is None:
        return torch.sparse_coo_tensor(indices, values, feature.rows.shape, check_invariants=False)
    return feature.claim.gradient(accumulator, indices, values)


def _offsets(features: Sequence[Feature], like: Tensor) -> list[Tensor]:
    """Each row of 2-D ids is a bag."""
    if not (shapes := [feature.ids.shape for feature in features if feature.offsets is None]):
        return [feature.offsets for feature in features]  # type: ignore[misc]
    numbers, lengths = zip(*shapes, strict=True)
    multiples = iter(like.new_tensor(lengths)[:, None] * torch.arange(max(numbers), device=like.device))
    return [next(multiples)[: len(each.ids)] if each.offsets is None else each.offsets for each in features]
