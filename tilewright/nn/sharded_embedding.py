"""Hash tables that are sharded from the start."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tilewright.nn.hash_embedding import HashEmbedding, HashEmbeddingBag, HashLookup
from tilewright.tables.collectives import has_process_group
from tilewright.tables.sharding import shard_table


class _ShardsItself(HashLookup):
    def __init__(self, dim: int, *, process_group: Any = None, **options: Any) -> None:
        super().__init__(dim, **options)
        if has_process_group():
            shard_table(self, process_group)

    def _look_up(self, keys: Tensor, *arguments: Any) -> Tensor:
        if self.shard is None and has_process_group():
            raise RuntimeError(
                f"The {type(self).__name__} was made before init_process_group(), so it is not sharded. "
                "Make it afterwards, or pass its model to tw.nn.data_parallel"
            )
        return super()._look_up(keys, *arguments)


class ShardedHashEmbedding(_ShardsItself, HashEmbedding):
    """A `HashEmbedding` whose keys are divided among the ranks of `process_group`, by default all of them.

    Gradients are averaged over the ranks. Making it, a lookup, its optimizer's step, `insert` and `evict` are
    collective. `len`, `keys`, `export`, `state_dict` and `load_state_dict` are local, and cover this rank's keys.
    Without a process group it acts as one rank.
    """


class ShardedHashEmbeddingBag(_ShardsItself, HashEmbeddingBag):
    """A `HashEmbeddingBag` that is sharded as `ShardedHashEmbedding` is."""
