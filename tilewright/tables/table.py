"""A growing table with a row for each key, as a module."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from tilewright.common.state_names import TABLE_STATE
from tilewright.ops.checks import FLOAT_DTYPES
from tilewright.runtime.torch_private import load_pre_hooks, non_persistent_names
from tilewright.tables import graphs
from tilewright.tables.admission import new_admission
from tilewright.tables.attributes import StateAttributes
from tilewright.tables.contents import prepare_restore, state_of
from tilewright.tables.directory import RESERVED_ROWS, Directory, filled
from tilewright.tables.eviction import Limits, evict
from tilewright.tables.gradients import watch_weight
from tilewright.tables.listing import Listing, Slab, joined
from tilewright.tables.protection import plain_alias, protected_state, unprotected
from tilewright.tables.settings import INT64_MIN, checked_integer, checked_size
from tilewright.tables.sharded.ownership import owner_of
from tilewright.tables.sharded.shard import Shard
from tilewright.tables.state import REQUIRED, problem_with, problem_with_keys
from tilewright.tables.state_dicts import Placement, by_placement, owned_part, problem_with_memory
from tilewright.tables.store import Store
from tilewright.tables.streaming import are_tables_left_out
from tilewright.tables.tiers.spill import Spill
from tilewright.tables.tiers.tiered import TieredStore

_tables: weakref.WeakValueDictionary[int, KeyedTable] = weakref.WeakValueDictionary()


class Exported(NamedTuple):
    keys: Tensor
    rows: Tensor


def as_keys(keys: Tensor) -> Tensor:
    if not isinstance(keys, Tensor) or keys.dtype not in (torch.int64, torch.int32, torch.uint64):
        raise TypeError(f"Keys must be an int64 or int32 tensor, not {getattr(keys, 'dtype', type(keys).__name__)}")
    return keys.view(torch.int64) if keys.dtype == torch.uint64 else keys.long()


class KeyedTable(StateAttributes, torch.nn.Module):
    """`weight` is storage: which row a key has means nothing, and the number of rows grows.

    `shard_group` is the process group among which the keys are divided, if any. Then `insert` and `evict` are
    collective, and the other methods cover this rank's keys.
    """

    hot_keys: int | None = None

    def __new__(cls, *_: Any, **__: Any) -> Self:
        """Copies and unpickled tables come through here too."""
        table = super().__new__(cls)
        _tables[id(table)] = table
        return table

    def __init__(
        self,
        dim: int,
        *,
        capacity: int = 1024,
        seed: int | None = None,
        init_std: float = 1.0,
        padding_key: int | None = None,
        min_count: int = 0,
        admission: str = "exact",
        bloom_size: int = 2**22,
        bloom_hashes: int = 3,
        steps_to_live: int | None = None,
        min_norm: float | None = None,
        max_keys: int | None = None,
        hot_keys: int | None = None,
        spill_to: str | os.PathLike[str] | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if admission not in ("exact", "bloom"):
            raise ValueError(f"admission must be 'exact' or 'bloom', not {admission!r}")
        if dtype is not None and dtype not in FLOAT_DTYPES:
            raise TypeError(f"dtype must be float32, bfloat16, float16 or float64, not {dtype}")
        self.embedding_dim = checked_integer("dim", dim, 1)
        self.init_std = checked_size("init_std", init_std)
        self.padding_key = None if padding_key is None else checked_integer("padding_key", padding_key, INT64_MIN)
        self.min_count = checked_integer("min_count", min_count, 0, 2**30)
        self.limits = Limits(steps_to_live, min_norm, max_keys)
        bloom = checked_integer("bloom_size", bloom_size, 1), checked_integer("bloom_hashes", bloom_hashes, 1, 64)
        seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
        # An unsigned seed, as torch gives, is kept as the int64 with its bits.
        seed = (checked_integer("seed", seed, INT64_MIN, 2**64 - 1) - INT64_MIN) % 2**64 + INT64_MIN
        capacity = checked_integer("capacity", capacity, 0)
        new_store: Callable[..., Store] = Store
        self.hot_keys = None if hot_keys is None else checked_integer("hot_keys", hot_keys, 1)
        if self.hot_keys is not None:
            spill = Spill.to("cpu" if spill_to is None else spill_to)
            new_store = partial(TieredStore, hot_keys=self.hot_keys, spill=spill, capacity=capacity)
            capacity = min(capacity, self.hot_keys)
        elif spill_to is not None:
            raise ValueError("spill_to needs hot_keys, the number of rows that stay on the device")
        counter = partial(new_admission, self.min_count, bloom if admission == "bloom" else None)
        with torch.inference_mode(False):
            self.weight = torch.nn.Parameter(filled((RESERVED_ROWS + capacity, self.embedding_dim), 0, dtype, device))
            self.store = new_store(self.weight, seed, counter)
        self.shard: Shard | None = None
        self.shard_group: Any = None
        watch_weight(self.store)

    def __len__(self) -> int:
        """The number of keys that have a row."""
        return self.store.journal.run(self.store.key_count)

    def __bool__(self) -> bool:
        # Torch and users ask `if module:`, and an empty table is still a module.
        return True

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        watch_weight(self.store)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and value is not self._parameters.get("weight", value):
            raise self._replaced_weight()
        super().__setattr__(name, value)

    @property
    def seed(self) -> int:
        return self.store.journal.run(lambda: self.store.seed)

    @property
    def steps(self) -> int:
        """The optimizer's steps so far."""
        return self.store.journal.run(lambda: self.store.steps)

    @property
    def directory(self) -> Directory:
        return self.store.journal.run(lambda: self.store.directory)

    @property
    def capacity(self) -> int:
        """How many keys fit on the device before the table grows there."""
        return self.directory.capacity

    @property
    def row_keys(self) -> Tensor:
        return self.directory.keys

    @property
    def placement(self) -> Placement:
        return Placement() if self.shard is None else Placement(self.shard.exchange.rank, self.shard.exchange.ranks)

    def keys(self) -> Tensor:
        """The keys that have a row, ascending."""

        def unordered() -> Tensor:
            tiers = self.store.tiers()
            return joined(tiers, [tier.directory.keys[tier.directory.rows_in_use()] for tier in tiers])

        return self.store.journal.run(unordered).sort().values

    def owns(self, keys: Tensor) -> Tensor:
        """For each int64 key, whether this rank is the one to hold it."""
        rank, ranks = self.placement
        return torch.ones_like(keys, dtype=torch.bool) if ranks == 1 else owner_of(keys, ranks) == rank

    def export(self) -> Exported:
        """The keys, ascending, and a copy of their rows."""

        def export() -> Exported:
            listing = Listing.of(self.store.tiers())
            return Exported(listing.keys, listing.read("weight"))

        return self.store.journal.run(export)

    def insert(self, keys: Tensor, rows: Tensor) -> None:
        """Set the rows of distinct keys, in any mode and whatever `min_count` is. A known key keeps its moments."""
        if not isinstance(rows, Tensor) or not rows.is_floating_point():
            raise TypeError(f"rows must be a tensor of floats, not {getattr(rows, 'dtype', type(rows).__name__)}")
        keys = self.checked_keys(keys, any_device=True)
        if rows.shape != (shape := (*keys.shape, self.embedding_dim)):
            raise ValueError(f"rows must have the shape {list(shape)}, not {list(rows.shape)}")
        keys = keys.reshape(-1)
        if problem := problem_with_keys(keys, self.padding_key):
            raise ValueError(f"Cannot insert: {problem}")
        values = plain_alias(rows).reshape(-1, self.embedding_dim).to(self.store.rows)
        if self.shard is not None:
            keys, values = self.shard.exchange.converse(self.shard.route, keys, values)
        self.store.change(self.store.insert, keys, values, self._may_be_read_by_graphs())

    def evict(
        self, *, steps_to_live: int | None = None, min_norm: float | None = None, max_keys: int | None = None
    ) -> Tensor:
        """Remove the keys beyond any limit, given here or to the constructor, and return them in ascending order."""
        limits = Limits(steps_to_live, min_norm, max_keys).over(self.limits)
        if limits == Limits():
            raise ValueError("evict() needs a limit: steps_to_live, min_norm or max_keys")
        return evict(self.store, self.shard, limits, self._may_be_read_by_graphs())

    def checked_keys(self, keys: Tensor, any_device: bool = False) -> Tensor:
        device = self.store.rows.device
        if type(keys) is Tensor and keys.dtype == torch.int64 and keys.device == device:
            return keys
        keys = as_keys(keys)
        if keys.device != device and not any_device:
            raise RuntimeError(f"The keys are on {keys.device}, and the table is on {device}")
        return keys.to(device)

    def check_weight(self) -> None:
        """`torch.func.functional_call` and its like put another tensor in its place, without asking."""
        weight = self._parameters.get("weight")
        if weight is self.store.weight:
            return
        # A detached alias of the weight is harmless.
        if weight is None or weight.requires_grad or weight.data_ptr() != self.store.rows.data_ptr():
            raise self._replaced_weight()

    def state(self) -> dict[str, Tensor]:
        """A copy of everything, with keys ascending."""
        if self.store.rows.is_meta:
            raise RuntimeError(
                f"A {type(self).__name__} on the meta device has no state dict, since its keys decide the shapes. So "
                "Hugging Face's from_pretrained cannot load one. Build the model from its configuration, and load it "
                "with FlexCheckpoint or load_state_dict"
            )
        return self.store.journal.run(state_of, self.store)

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Replace everything by a `state` that `problem_with` accepts."""
        plain = {name: plain_alias(tensor) for name, tensor in state.items()}
        moments = [name for name in TABLE_STATE if name in plain]
        self.prepare_restore(plain, moments, [Slab.of(name, plain) for name in ("weight", *moments)])()

    def prepare_restore(
        self, state: Mapping[str, Tensor], moments: Sequence[str], slabs: Iterable[Slab]
    ) -> Callable[[], None]:
        """Returns a `restore` with the weight and the `moments` in `slabs`. If the disk lacks room, this raises."""
        write = prepare_restore(self.store, state, moments, slabs)

        def restore() -> None:
            if self.store.rows.is_meta:
                self._follow_weight()
            self.store.change(write, self._may_be_read_by_graphs())

        return restore

    def become_shard(self, shard: Shard) -> None:
        self.shard, self.shard_group = shard, shard.exchange.group
        if self.placement.ranks > 1:
            # Torch's `get_model_state_dict` follows each key as a path of attributes. Its `set_model_state_dict`
            # insists on a key for each parameter that is not listed here.
            vars(self)[self.placement.name] = weakref.proxy(self)
            non_persistent_names(self).add("weight")

    def extra_repr(self) -> str:
        options = {"padding_key": self.padding_key, "min_count": self.min_count or None, **vars(self.limits)}
        if isinstance(self.store, TieredStore):
            options |= {"hot_keys": self.hot_keys, "spill_to": repr(str(self.store.spill))}
        given = (f"{name}={value}" for name, value in options.items() if value is not None)
        return ", ".join([str(self.embedding_dim), f"keys={len(self)}", *given])

    def _may_be_read_by_graphs(self) -> bool:
        return not self.training and self.shard is None and graphs.may_be_running()

    def _replaced_weight(self) -> RuntimeError:
        return RuntimeError(
            f"The weight of a {type(self).__name__} cannot be replaced or tied, as only this table knows which key "
            "has which row. Share the module itself, set rows with insert(), average with tw.optim.update_average, "
            "or shard it with tw.nn.data_parallel"
        )

    def _follow_weight(self) -> None:
        self.store.change(self.store.follow, self.weight)
        watch_weight(self.store)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moments and keys are no buffers: those would be cast, and broadcast by DDP."""

        def apply() -> None:
            try:
                with unprotected():
                    super(KeyedTable, self)._apply(fn, recurse)
            finally:
                self._follow_weight()

        self.store.change(apply)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if not are_tables_left_out():
            prefix += self.placement.prefix
            destination.update({prefix + name: tensor for name, tensor in protected_state(self.state()).items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        if are_tables_left_out():
            return
        for hook in load_pre_hooks(self).values():
            hook(state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        entries = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        states, unexpected = by_placement(entries)
        unexpected_keys += [prefix + name for name in unexpected]
        if not states:
            missing_keys += [prefix + self.placement.prefix + name for name in REQUIRED]
            return
        saved = next(each for each in (self.placement, Placement(), *states) if each in states)
        state = states[saved]
        if problem := (
            (Placement.noted(local_metadata) or saved).problem_in(self.placement)
            or problem_with_memory(state)
            or problem_with(state, self.embedding_dim, self.padding_key)
        ):
            error_msgs.append(f"Cannot load the {type(self).__name__} {prefix[:-1]!r}: {problem}")
            return
        if self.weight.is_meta and local_metadata.get("assign_to_params_buffers"):
            self.to_empty(device=state["weight"].device)
        self.restore(state if self.shard_group is None else owned_part(state, self.owns))


def tables_by_weight() -> dict[int, KeyedTable]:
    """All live tables, by `id(parameter)`."""
    # A list of references, since another thread may be making a table. That one has no store yet.
    tables = (reference() for reference in _tables.valuerefs())
    return {id(table.store.weight): table for table in tables if table is not None and "store" in vars(table)}
