"""Embeddings of raw 64-bit keys, in one process or sharded over ranks."""

from __future__ import annotations

from typing import Any, Self

import torch
from torch import Tensor

from tilewright import ops
from tilewright.ops.embedding_bag import MODES
from tilewright.runtime.torch_private import disable_dynamo
from tilewright.tables.directory import PADDING_ROW
from tilewright.tables.gradients import RowsWithoutGradient
from tilewright.tables.graphs import note_tracing
from tilewright.tables.lookup import Request, locate
from tilewright.tables.sharded.collectives import has_process_group
from tilewright.tables.sharded.fetching import fetch_alone
from tilewright.tables.sharded.sharding import shard_table
from tilewright.tables.table import KeyedTable
from tilewright.tables.tiers.tiered import TieredStore
from tilewright.tables.watchers import watch_torch


class HashLookup(KeyedTable):
    """A table whose `read` turns rows into a result."""

    def __new__(cls, *_: Any, **__: Any) -> Self:
        """Copies and unpickled tables come through here too."""
        watch_torch()
        return super().__new__(cls)

    def read(self, rows: Tensor, weight: Tensor, sparse: bool, *arguments: Any) -> Tensor:
        raise NotImplementedError

    def leaves_graph(self) -> bool:
        """Whether a lookup under `torch.compile` runs outside the graph."""
        is_in_one_place = self.shard is None and self.hot_keys is None
        return self.training or not is_in_one_place or self.store.journal.was_interrupted

    def hold(self, keys: Tensor, result: Tensor) -> None:
        """Call this in the journal's `run` in which the rows were read."""
        if isinstance(self.store, TieredStore):
            self.store.hold(keys, result)

    def keys_to_look_up(self, keys: Tensor) -> Tensor:
        self.check_weight()
        return self.checked_keys(keys)

    def _look_up(self, keys: Tensor, *arguments: Any) -> Tensor:
        if not torch.compiler.is_compiling():
            return self._look_up_eagerly(keys, *arguments)
        if self.hot_keys is not None and torch.compiler.is_exporting():
            raise RuntimeError("torch.export cannot take a table with hot_keys. Load it into one without, or serve it")
        if self.leaves_graph():
            return self._look_up_outside_graph(keys, *arguments)
        if not torch.compiler.is_dynamo_compiling():
            # `torch.export` has put a tensor of its own in the parameter's place.
            values: Tensor = self.weight
        elif self.weight is self.store.weight:
            # Unlike the parameter, these stay as they are if another thread grows the table while the graph runs.
            values = self.store.rows
            note_tracing()
        else:
            return self._look_up_outside_graph(keys, *arguments)
        rows = self.store.directory.find(self.checked_keys(keys), self.padding_key)
        return self.read(rows, RowsWithoutGradient.apply(self.weight, values), False, *arguments)

    def _look_up_eagerly(self, keys: Tensor, *arguments: Any) -> Tensor:
        keys = self.keys_to_look_up(keys)
        if self.shard is not None:
            return self.read(*fetch_alone(Request(self, keys)), True, *arguments)

        def look_up() -> Tensor:
            self.hold(keys, result := self.read(*locate(self, keys), True, *arguments))
            return result

        return self.store.journal.run(look_up)

    _look_up_outside_graph = disable_dynamo(_look_up_eagerly)

    def _padding_row(self) -> int | None:
        return None if self.padding_key is None else PADDING_ROW


class HashEmbedding(HashLookup):
    """An embedding in which any int64 is a key with a row of its own. It grows as training meets new keys.

    A new row is drawn from `seed` and its key alone, with deviation `init_std`. A key reads zeros until it has been
    seen `min_count` times in training, as counted exactly or with `admission="bloom"`. `steps_to_live`, `min_norm` and
    `max_keys` are the limits of `evict()`. The gradient is sparse. With `hot_keys`, at most that many rows are on the
    device, and the others are in host memory or, with `spill_to`, in files in a folder.
    """

    def forward(self, input: Tensor) -> Tensor:
        return self._look_up(input)

    def read(self, rows: Tensor, weight: Tensor, sparse: bool, *arguments: Any) -> Tensor:
        return ops.embedding(rows, weight, self._padding_row(), sparse=sparse)


def check_bag_mode(mode: str) -> None:
    if mode not in MODES:
        raise ValueError(f"mode has to be one of sum, mean or max, not {mode!r}")


class HashEmbeddingBag(HashLookup):
    """`EmbeddingBag` over the rows of a `HashEmbedding`. Padding is left out of a bag; a key with no row is zeros."""

    def __init__(self, dim: int, *, mode: str = "mean", include_last_offset: bool = False, **options: Any) -> None:
        check_bag_mode(mode)
        super().__init__(dim, **options)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        return self._look_up(input, offsets, per_sample_weights)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"

    def read(self, rows: Tensor, weight: Tensor, sparse: bool, *arguments: Any) -> Tensor:
        offsets, per_sample_weights = arguments
        return ops.embedding_bag(
            rows,
            weight,
            offsets,
            mode=self.mode,
            sparse=sparse,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=self._padding_row(),
        )


class _ShardsItself(HashLookup):
    def __init__(self, dim: int, *, process_group: Any = None, **options: Any) -> None:
        super().__init__(dim, **options)
        if has_process_group():
            shard_table(self, process_group)

    def leaves_graph(self) -> bool:
        return super().leaves_graph() or has_process_group()

    def keys_to_look_up(self, keys: Tensor) -> Tensor:
        if self.shard is None and has_process_group():
            raise RuntimeError(
                f"The {type(self).__name__} was made before init_process_group(), so it is not sharded. "
                "Make it afterwards, or pass its model to tw.nn.data_parallel"
            )
        return super().keys_to_look_up(keys)


class ShardedHashEmbedding(_ShardsItself, HashEmbedding):
    """A `HashEmbedding` whose keys are divided among the ranks of `process_group`, by default all of them.

    Gradients are averaged over the ranks. Making it, a lookup, its optimizer's step, `insert` and `evict` are
    collective. `len`, `keys`, `export`, `state_dict` and `load_state_dict` are local, and cover this rank's keys.
    Without a process group it acts as one rank.
    """


class ShardedHashEmbeddingBag(_ShardsItself, HashEmbeddingBag):
    """A `HashEmbeddingBag` that is sharded as `ShardedHashEmbedding` is."""
