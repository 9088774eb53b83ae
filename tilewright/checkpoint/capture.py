"""Describes a live model and its optimizers as the contents of a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from tilewright.checkpoint.contents import Contents, Entry, Group, Opaque, OptimizerContents, options_of
from tilewright.checkpoint.errors import CheckpointError, refusal
from tilewright.checkpoint.live import LiveModel, is_plain_entry
from tilewright.checkpoint.rng import Generators
from tilewright.checkpoint.selection import Selection, idle_patterns
from tilewright.checkpoint.storage.codec import freeze
from tilewright.checkpoint.storage.shares import Shard
from tilewright.checkpoint.tables.capturing import TableCapture
from tilewright.checkpoint.tables.tracking import Tracker
from tilewright.checkpoint.tensors import check_dense, local_box, local_tensor
from tilewright.checkpoint.values import Held, Values, own_copy
from tilewright.common.tensors import is_distributed


@dataclass(frozen=True)
class Capture:
    """With `snapshot`, the contents hold copies on the CPU, so training may go on while they are written."""

    model: LiveModel
    selection: Selection
    snapshot: bool
    tracker: Tracker | None = None
    _tables: dict[int, TableCapture] = field(default_factory=dict)

    def contents(self, optimizers: Sequence[Optimizer], state: Mapping[str, Any], rng: bool, extra: Any) -> Contents:
        if problems := idle_patterns(self.selection.only, self.model.entries):
            raise refusal("Nothing was saved", problems)
        self.model.refuse_lazy(self.selection)
        saved_optimizers = [self._optimizer(optimizer) for optimizer in optimizers]
        return Contents(
            "",
            self._weights(),
            lambda: saved_optimizers,
            {name: [self._frozen(each.state_dict(), f"state[{name!r}]")] for name, each in state.items()},
            [self._frozen(Generators().state_dict(), "the RNG state")] if rng else [],
            None if extra is None else self._frozen(extra, "extra"),
            module_metadata=self.model.module_metadata,
        )

    def _weights(self) -> dict[str, Entry]:
        weights: dict[str, Entry] = {}
        by_tie: dict[str, Entry] = {}
        for key, value in self.model.entries.items():
            if key in self.selection:
                if (first := self.model.ties[key][0]) not in by_tie:
                    by_tie[first] = self._weight(key, value)
                weights[key] = by_tie[first]
        return weights

    def _weight(self, key: str, value: Any) -> Entry:
        if key in self.model.tables:
            return self._table(key).table()
        return self._tensor(value, key) if is_plain_entry(key, value) else self._frozen(value, repr(key))

    def _table(self, key: str, with_moments: bool = False) -> TableCapture:
        """Optimizers ask first."""
        if id(table := self.model.tables[key]) not in self._tables:
            self._tables[id(table)] = TableCapture(
                key, table, self.tracker, snapshot=self.snapshot, with_moments=with_moments
            )
        return self._tables[id(table)]

    def _optimizer(self, optimizer: Optimizer) -> OptimizerContents:
        kind = type(optimizer).__name__
        state = {}
        groups: list[Group] = []
        if strays := [key for key in optimizer.state if not isinstance(key, Tensor)]:
            raise CheckpointError(f"The {kind} keeps state under {strays[0]!r}, which is no parameter")
        for group, group_keys in zip(optimizer.param_groups, self.model.parameter_keys(optimizer), strict=True):
            keys = []
            for param, tied in zip(group["params"], group_keys, strict=True):
                if (key := next((each for each in tied if each in self.selection), None)) is not None:
                    keys.append(key)
                    if own := optimizer.state.get(param):
                        state[key] = {name: self._state(value, key, name) for name, value in own.items()}
                    if key in self.model.tables and (moments := self._table(key, with_moments=True).moments()):
                        state.setdefault(key, {}).update(moments)
            groups.append(Group(keys, self._frozen(options_of(group), f"group {len(groups)} of the {kind}")))
        return OptimizerContents(state, groups, kind)

    def _state(self, value: Any, key: str, name: object) -> Entry:
        if not isinstance(name, str):
            raise CheckpointError(f"The optimizer state of {key!r} has the name {name!r}, which is no string")
        if isinstance(value, Tensor):
            return self._tensor(value, f"{name} of {key}")
        return self._frozen(value, f"the optimizer state {name!r} of {key!r}")

    def _tensor(self, tensor: Tensor, name: str) -> Values:
        check_dense(tensor, name)
        local = local_tensor(tensor)
        if local.is_meta:
            raise CheckpointError(f"{name!r} is on the meta device, and has no values to save")
        held = Held(own_copy(local) if self.snapshot else local)
        return Shard(tuple(tensor.shape), local_box(tensor, name), held) if is_distributed(tensor) else held

    def _frozen(self, value: Any, what: str) -> Opaque:
        return freeze(value, what, snapshot=self.snapshot)
