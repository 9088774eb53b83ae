"""A growing table with a row for each key, and all that belongs to a row: its count, its age and its moments."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from tilewright.common.state_names import MOMENTS
from tilewright.kernels.sizes import accumulator_dtype
from tilewright.ops.checks import FLOAT_DTYPES
from tilewright.ops.hashing import initial_rows
from tilewright.tables import registry
from tilewright.tables.admission import Admission, BloomCounts, ExactCounts
from tilewright.tables.directory import COUNT, LAST_USED, RESERVED_ROWS, UNKNOWN_ROW, Directory, filled, lengthened
from tilewright.tables.eviction import Limits, idle_or_small, least_used
from tilewright.tables.exchange import Purpose
from tilewright.tables.gradients import RowsOf, watch_weight
from tilewright.tables.ownership import owner_of
from tilewright.tables.replay import Found, RecentLookups, is_recomputing
from tilewright.tables.settings import INT64_MIN, checked_integer, checked_size
from tilewright.tables.shard import Shard
from tilewright.tables.sharding import owned_part, placement, problem_with_placement
from tilewright.tables.state import BLOOM, NAMES, REQUIRED, WAITING, problem_with, problem_with_keys
from tilewright.tables.streaming import are_tables_left_out
from tilewright.tables.watchers import watch_torch


class Exported(NamedTuple):
    keys: Tensor
    rows: Tensor


class KeyedTable(torch.nn.Module):
    """`weight` is storage: which row a key has is of no meaning, and the number of rows grows.

    `steps` counts the optimizer's steps. `shard_group` is the process group among which the keys are divided, if any.
    Then `insert` and `evict` are collective, and the other methods cover this rank's keys.
    """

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
        self._bloom = bloom if admission == "bloom" else None
        seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
        # An unsigned seed, as torch gives, is kept as the int64 with its bits.
        self.seed = (checked_integer("seed", seed, INT64_MIN, 2**64 - 1) - INT64_MIN) % 2**64 + INT64_MIN
        rows = RESERVED_ROWS + checked_integer("capacity", capacity, 0)
        self.weight = torch.nn.Parameter(filled((rows, self.embedding_dim), 0, dtype, device))
        self.shard: Shard | None = None
        self.shard_group: Any = None
        self.removals = 0
        self._start_empty()
        self._enrol()

    def __len__(self) -> int:
        """The number of keys that have a row."""
        return len(self.directory)

    def __bool__(self) -> bool:
        # Torch and users ask `if module:`, and an empty table is still a module.
        return True

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._enrol()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and value is not self._parameters.get("weight", value):
            raise RuntimeError(
                f"The weight of a {type(self).__name__} cannot be replaced or tied, as only this table knows which key "
                "has which row. Share the module itself, set rows with insert(), or shard it with tw.nn.data_parallel"
            )
        super().__setattr__(name, value)

    def train(self, mode: bool = True) -> Self:
        if not torch.compiler.is_compiling():
            self._clear_reserved_rows()
        return super().train(mode)

    @property
    def capacity(self) -> int:
        """How many keys fit before the table grows."""
        return self.directory.capacity

    @property
    def row_keys(self) -> Tensor:
        return self.directory.keys

    def keys(self) -> Tensor:
        """The keys that have a row, ascending."""
        return self.row_keys[self.directory.rows_in_use()].sort().values

    def owns(self, keys: Tensor) -> Tensor:
        """For each int64 key, whether this rank is the one to hold it."""
        rank, ranks = placement(self)
        return torch.ones_like(keys, dtype=torch.bool) if ranks == 1 else owner_of(keys, ranks) == rank

    def export(self) -> Exported:
        """The keys, ascending, and a copy of their rows."""
        rows = self.directory.rows_by_key()
        return Exported(self.row_keys[rows], self.weight.data[rows])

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
        values = rows.detach().reshape(-1, self.embedding_dim).to(self.weight.device, self.weight.dtype)
        if self.shard is not None:
            keys, values = self.shard.route(keys, values)
        with torch.inference_mode(False):
            places = self.directory.find(keys)
            is_new = places == UNKNOWN_ROW
            places[is_new] = self._add(keys[is_new], 0, self.steps)
            self.weight.data[places] = values
            self._admission.discard(keys)

    def evict(
        self, *, steps_to_live: int | None = None, min_norm: float | None = None, max_keys: int | None = None
    ) -> Tensor:
        """Remove the keys beyond any limit, given here or to the constructor, and return them in ascending order."""
        limits = Limits(steps_to_live, min_norm, max_keys).over(self.limits)
        if limits == Limits():
            raise ValueError("evict() needs a limit: steps_to_live, min_norm or max_keys")
        self._refuse_pending_gradient()
        with torch.inference_mode(False):
            rows = self.directory.rows_in_use()
            leaves = idle_or_small(self.directory, self.weight.data, rows, self.steps, limits)
            if limits.max_keys is not None:
                leaves[~leaves] = self._beyond_size(rows[~leaves], limits.max_keys)
            if limits.steps_to_live is not None:
                self._admission.forget(self.steps - limits.steps_to_live)
            keys = self._remove(rows[leaves])
            return keys if self.shard is None else self.shard.all_evicted(keys)

    def checked_keys(self, keys: Tensor, any_device: bool = False) -> Tensor:
        if not isinstance(keys, Tensor) or keys.dtype not in (torch.int64, torch.int32, torch.uint64):
            raise TypeError(f"Keys must be an int64 or int32 tensor, not {getattr(keys, 'dtype', type(keys).__name__)}")
        if keys.device != self.weight.device and not any_device:
            raise RuntimeError(f"The keys are on {keys.device}, and the table is on {self.weight.device}")
        return (keys.view(torch.int64) if keys.dtype == torch.uint64 else keys).to(self.weight.device, torch.int64)

    def locate(self, keys: Tensor, occurrences: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The row of each key, and the weight to read those rows from, which must get a sparse gradient.

        In training this counts and admits the keys. `occurrences` tells how often each stands for itself.
        """
        self._clear_reserved_rows()
        found = self._recent.recall(keys) if self.training and is_recomputing() else None
        if found is None and (not self.training or is_recomputing()):
            found = Found(self.directory.find(keys, self.padding_key), True)
        elif found is None:
            with torch.inference_mode(False):
                found = self._count_and_admit(keys, occurrences)
            self._recent.remember(keys, found)
        if not (torch.is_grad_enabled() and self.weight.requires_grad):
            return found.rows, self.weight.data
        watch_weight(self)
        # A recomputation must save tensors of the same shapes, even if the table has grown since.
        last_row = (int(found.rows.max()) if keys.numel() else 0) if self.training else len(self.weight)
        count = max(last_row + 1, RESERVED_ROWS)
        return found.rows, RowsOf.apply(self.weight, self, count, found.has_unknown)

    def moment(self, name: str) -> Tensor:
        """An optimizer's state for each row. It is zero for a new key."""
        dtype = accumulator_dtype(self.weight.dtype)
        if name not in self.moments:
            self.moments[name] = filled(self.weight.shape, 0, dtype, self.weight.device)
        self.moments[name] = self.moments[name].to(dtype)
        return self.moments[name]

    def clear_moments(self) -> None:
        self.moments.clear()

    def end_step(self, *, skipped: bool) -> None:
        """Keys do not age in a step that a loss scaler skipped."""
        self.steps += not skipped
        self.has_new_gradient = False
        self._recent.clear()

    def state(self) -> dict[str, Tensor]:
        """A copy of everything, with keys ascending."""
        rows, usage = self.directory.rows_by_key(), self.directory.usage
        by_row = {"keys": self.row_keys, "weight": self.weight.data, "counts": usage[:, COUNT]}
        by_row |= {"last_used": usage[:, LAST_USED], **self.moments}
        scalars = {"seed": torch.tensor(self.seed, device="cpu"), "steps": torch.tensor(self.steps, device="cpu")}
        return {name: tensor[rows] for name, tensor in by_row.items()} | scalars | self._admission.state()

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Replace everything by a `state` that `problem_with` accepts."""
        device = self.weight.device
        with torch.inference_mode(False):
            self.weight.grad = None
            self.removals += 1
            self._start_empty()
            self.seed, self.steps = int(state["seed"]), int(state["steps"])
            self._grow(len(state["keys"]))
            rows = self._add(*(state[name].to(device) for name in ("keys", "counts", "last_used")))
            for name in ("weight", *(name for name in MOMENTS if name in state)):
                target = self.weight.data if name == "weight" else self.moment(name)
                target[rows] = state[name].detach().to(device, target.dtype)
            self._admission.restore({name: state[name].to(device) for name in (*WAITING, *BLOOM) if name in state})

    def extra_repr(self) -> str:
        options = {"padding_key": self.padding_key, "min_count": self.min_count or None, **vars(self.limits)}
        given = (f"{name}={value}" for name, value in options.items() if value is not None)
        return ", ".join([str(self.embedding_dim), f"keys={len(self.directory)}", *given])

    def _enrol(self) -> None:
        registry.register(self)
        watch_torch()
        watch_weight(self)

    def _clear_reserved_rows(self) -> None:
        """An initialiser that is run over all parameters also fills the rows that padding and unknown keys read."""
        self.weight.data[:RESERVED_ROWS].zero_()

    def _start_empty(self) -> None:
        device = self.weight.device
        self.weight.data.zero_()
        self.directory = Directory(len(self.weight) - RESERVED_ROWS, device)
        self.moments: dict[str, Tensor] = {}
        self.steps = 0
        self.has_new_gradient = False
        self._recent = RecentLookups()
        self._admission = Admission(self.min_count)
        if self.min_count > 1 and self._bloom:
            self._admission = BloomCounts(self.min_count, *self._bloom, device)
        elif self.min_count > 1:
            self._admission = ExactCounts(self.min_count, device)

    def _count_and_admit(self, keys: Tensor, occurrences: Tensor | None) -> Found:
        step = self.steps + 1
        rows = self.directory.touch(keys, occurrences, step, self.padding_key)
        positions = (rows.view(-1) == UNKNOWN_ROW).nonzero().view(-1)
        if not len(positions):
            return Found(rows, False)
        absent, which, seen = keys.reshape(-1)[positions].unique(return_inverse=True, return_counts=True)
        if occurrences is not None:
            seen = torch.zeros_like(seen).index_add_(0, which, occurrences.reshape(-1)[positions])
        totals = self._admission.count(absent, seen, step)
        is_admitted = totals >= self.min_count
        admitted, places = absent[is_admitted], torch.full_like(absent, UNKNOWN_ROW)
        values = initial_rows(admitted, self.embedding_dim, self.seed, self.init_std, self.weight.dtype)
        places[is_admitted] = new_rows = self._add(admitted, totals[is_admitted], step)
        self.weight.data.index_copy_(0, new_rows, values)
        rows.view(-1)[positions] = places[which]
        return Found(rows, len(admitted) < len(absent))

    def _add(self, keys: Tensor, counts: Tensor | int, last_used: Tensor | int) -> Tensor:
        self._grow(self.directory.capacity_for(len(keys)))
        return self.directory.add(keys, counts, last_used)

    def _grow(self, capacity: int) -> None:
        """All is allocated before anything is replaced, so running out of memory loses nothing."""
        if capacity <= self.capacity:
            return
        rows = RESERVED_ROWS + capacity
        weight, moments = lengthened(self.weight.data, rows), {n: lengthened(m, rows) for n, m in self.moments.items()}
        self.directory.grow(capacity)
        grad, self.weight.grad = self.weight.grad, None
        self.weight.data, self.moments = weight, moments
        if grad is not None and grad.is_sparse:
            self.weight.grad = torch.sparse_coo_tensor(
                grad._indices(), grad._values(), weight.shape, check_invariants=False
            )
        elif grad is not None:
            self.weight.grad = lengthened(grad, rows)

    def _beyond_size(self, rows: Tensor, max_keys: int) -> Tensor:
        choose = least_used if self.shard is None else self.shard.least_used
        return choose(self.row_keys[rows], self.directory.usage[rows], max_keys)

    def _refuse_pending_gradient(self) -> None:
        grad = self.weight.grad
        is_pending = self.has_new_gradient and grad is not None and (not grad.is_sparse or grad._nnz() > 0)
        if is_pending if self.shard is None else self.shard.on_any_rank(Purpose.EVICT, is_pending):
            raise RuntimeError("Cannot evict while gradients are pending. Call the optimizer's step() or zero_grad()")

    def _remove(self, rows: Tensor) -> Tensor:
        keys = self.row_keys[rows].sort().values
        if len(rows):
            self.directory.remove(rows)
            for tensor in (self.weight.data, *self.moments.values()):
                tensor.index_fill_(0, rows, 0)
            # A gradient that was already applied would reach the rows' next keys if it were accumulated into.
            self.weight.grad = None
            self.removals += 1
            self._recent.clear()
        return keys

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moments and keys are no buffers: those would be cast, and broadcast by DDP."""
        was_meta = self.weight.is_meta
        super()._apply(fn, recurse)
        if was_meta:
            self._start_empty()
        elif (device := self.weight.device) != self.row_keys.device:
            self.directory.move(device)
            self._admission.move(device)
            self.moments = {name: tensor.to(device) for name, tensor in self.moments.items()}
            self._recent.clear()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if not are_tables_left_out():
            destination.update({prefix + name: tensor for name, tensor in self.state().items()})
        if self.shard_group is not None and prefix[:-1] in (metadata := getattr(destination, "_metadata", {})):
            metadata[prefix[:-1]]["shard"] = placement(self)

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
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        state = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        unexpected_keys += [prefix + name for name in state if name not in NAMES]
        misplaced = problem_with_placement(self, local_metadata.get("shard"))
        if state.keys().isdisjoint(NAMES):
            missing_keys += [prefix + name for name in REQUIRED]
        elif problem := misplaced or problem_with(state, self.embedding_dim, self.padding_key):
            error_msgs.append(f"Cannot load the {type(self).__name__} {prefix[:-1]!r}: {problem}")
        else:
            if self.weight.is_meta and local_metadata.get("assign_to_params_buffers"):
                self.to_empty(device=state["weight"].device)
            self.restore(owned_part(self, state))
