"""One feature of a call of a `TableCollection`, and whether it can share launches with the others.

One that cannot is given to its table's own `forward`, which also words any error in its arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.nn.deferring import is_plain
from tilewright.nn.embedding import Embedding, EmbeddingBag
from tilewright.nn.hash_embedding import HashEmbedding, HashEmbeddingBag, HashLookup
from tilewright.nn.mapped_embedding import MappedEmbedding, MappedEmbeddingBag
from tilewright.ops.checks import autocast_dtype
from tilewright.ops.embedding import ID_DTYPES
from tilewright.ops.embedding_bag import MODES, MOST_IDS_FOR_MAX
from tilewright.runtime.torch_private import (
    are_functorch_transforms_active,
    dispatch_modes,
    forward_ad_level,
    forward_pre_hooks,
    has_any_global_hook,
    has_call_hooks,
)
from tilewright.tables.directory import PADDING_ROW
from tilewright.tables.gradients import Claim
from tilewright.tables.lookup import Request
from tilewright.tables.reading import Feature

BAGS = (torch.nn.EmbeddingBag, HashEmbeddingBag, MappedEmbeddingBag)
_STOCK_FORWARDS = {kind.forward for kind in (Embedding, EmbeddingBag, HashEmbedding, HashEmbeddingBag)}
_KEY_DTYPES: tuple[torch.dtype, ...] = (*ID_DTYPES, torch.uint64)


def can_share() -> bool:
    """Tracers, transforms and CUDA graphs must see an operator for each table."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return False
    is_traced = torch.jit.is_tracing() or are_functorch_transforms_active() or forward_ad_level() >= 0
    return not (is_traced or has_any_global_hook() or dispatch_modes())


def is_stock(table: Any) -> bool:
    """Whether its `forward` is our own lookup."""
    return type(table).forward in _STOCK_FORWARDS and "forward" not in vars(table)


def is_sharded(table: Any) -> bool:
    return isinstance(table, HashLookup) and table.shard is not None


def is_fetched_together(table: Any) -> bool:
    """For a sharded table, all ranks must answer alike. So what only watches a call, as one rank may, has no say."""
    return is_sharded(table) and is_stock(table) and not forward_pre_hooks(table)


class Call(NamedTuple):
    """`mode` is None unless the table is a bag."""

    name: str
    table: Any
    arguments: tuple[Any, ...]
    mode: str | None
    ids: Any
    offsets: Any = None
    sample_weights: Any = None

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.table, HashLookup) or self.table.sparse

    def alone(self) -> Tensor:
        return self._named(self.table, *self.arguments)

    def request(self) -> Request:
        return Request(self.table, self._named(self.table.keys_to_look_up, self.ids))

    def is_regular(self) -> bool:
        """Whether the call would do nothing but look up, with options and arguments of the usual kinds."""
        table, ids = self.table, self.ids
        if not is_stock(table) or has_call_hooks(table):
            return False
        if isinstance(table, HashLookup):
            rows, id_dtypes = table.store.rows, _KEY_DTYPES
        else:
            rows, id_dtypes = table._parameters.get("weight"), ID_DTYPES
            if table.max_norm is not None or table.scale_grad_by_freq or not _is_matrix(rows, table.padding_idx):
                return False
        if not (rows.is_cpu or rows.is_cuda) or not _is_beside(ids, rows, id_dtypes):
            return False
        return self.mode is None or self._has_regular_bags(rows)

    def plain_feature(self) -> Feature:
        weight = self.table._parameters["weight"]
        return self.feature(self.ids, weight, weight.detach())

    def feature(
        self, ids: Tensor, weight: Tensor, rows: Tensor, claim: Claim | None = None, has_unknown: bool = False
    ) -> Feature:
        name, table, _, mode, _, offsets, weights = self
        if isinstance(table, HashLookup):
            padding = -1 if table.padding_key is None else PADDING_ROW
        else:
            padding = -1 if table.padding_idx is None else table.padding_idx
        if mode is None:
            return Feature(name, weight, rows, claim, has_unknown, padding, ids)
        weights, closed = None if weights is None else weights.to(rows.dtype), table.include_last_offset
        return Feature(
            name, weight, rows, claim, has_unknown, padding, ids, offsets, weights, closed and offsets is not None
        )

    def _has_regular_bags(self, rows: Tensor) -> bool:
        ids, offsets, weights = self.ids, self.offsets, self.sample_weights
        if self.mode not in MODES or ids.numel() >= MOST_IDS_FOR_MAX:
            return False
        if weights is not None:
            # Under autocast, weights that a layer computed are 16-bit while the table stays as it is.
            is_cast = autocast_dtype(rows) is not None and rows.dtype != torch.float64
            dtypes = (torch.float32, torch.bfloat16, torch.float16) if is_cast else (rows.dtype,)
            if self.mode != "sum" or not _is_beside(weights, rows, dtypes) or weights.shape != ids.shape:
                return False
        if offsets is None:
            return ids.ndim == 2 and len(ids) > 0
        is_flat = _is_beside(offsets, rows, ID_DTYPES) and ids.ndim == offsets.ndim == 1
        return is_flat and len(offsets) > self.table.include_last_offset

    def _named(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        try:
            return function(*arguments)
        except Exception as error:
            error.add_note(f"In the feature {self.name!r} of a TableCollection")
            raise


def as_call(name: str, tables: Mapping[str, Any], given: Any) -> Call:
    if (table := tables.get(name)) is None:
        raise KeyError(f"The TableCollection has no table {name!r}. It has {', '.join(map(repr, tables))}")
    mode = table.mode if isinstance(table, BAGS) else None
    if not isinstance(given, (tuple, list)):
        return Call(name, table, (given,), mode, given)
    arguments = tuple(given)
    is_embedding = mode is None and isinstance(table, (torch.nn.Embedding, HashEmbedding, MappedEmbedding))
    if not 1 <= len(arguments) <= (1 if is_embedding else 3):
        wanted = (
            "only ids, as its table is no bag" if is_embedding else "ids, (ids, offsets) or (ids, offsets, weights)"
        )
        raise TypeError(f"The feature {name!r} takes {wanted}, but has {len(arguments)} parts")
    return Call(name, table, arguments, mode, *arguments)


def _is_matrix(weight: Any, padding: Any) -> bool:
    if not is_plain(weight) or weight.ndim != 2 or not weight.numel() or weight.is_neg():
        return False
    return padding is None or (type(padding) is int and 0 <= padding < len(weight))


def _is_beside(tensor: Any, rows: Tensor, dtypes: tuple[torch.dtype, ...]) -> bool:
    return is_plain(tensor, dtypes) and tensor.device == rows.device
