"""A table's entries in the state dict of a model.

Those of a shard are named `shard_1_of_4.keys` and so on. Every format keeps names, so a shard cannot pass for a whole
table. A mark in a tensor of its own would not do: torch's DCP keeps one rank's tensor of each name, and reads only the
names that it is asked for.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.common.state_names import TABLE_STATE
from tilewright.tables.state import ADMITTED, NAMES, SCALARS, WAITING

_SHARD = re.compile(r"shard_(\d{1,7})_of_(\d{1,7})")


class Placement(NamedTuple):
    """The default is that of a whole table."""

    rank: int = 0
    ranks: int = 1

    @classmethod
    def named(cls, name: str) -> Placement | None:
        match = _SHARD.fullmatch(name)
        return cls(int(match[1]), int(match[2])) if match and int(match[1]) < int(match[2]) else None

    @classmethod
    def noted(cls, metadata: Mapping[str, Any]) -> Placement | None:
        """Some saved state dicts have a shard under the plain names, and its placement in its module's metadata."""
        match metadata.get("shard"):
            case [int(rank), int(ranks)]:
                return cls.named(cls(rank, ranks).name)
        return None

    @property
    def name(self) -> str:
        return f"shard_{self.rank}_of_{self.ranks}"

    @property
    def prefix(self) -> str:
        return "" if self.ranks == 1 else f"{self.name}."

    def problem_in(self, target: Placement) -> str | None:
        """Why what was saved here cannot load into `target`, if it cannot."""
        if self.ranks == 1 or self == target:
            return None
        return (
            f"it holds only the keys of rank {self.rank} of {self.ranks}, and this is rank {target.rank} of "
            f"{target.ranks}. Save and load a sharded table with FlexCheckpoint"
        )


def by_placement(entries: Mapping[str, Any]) -> tuple[dict[Placement, dict[str, Any]], list[str]]:
    """The states among the entries of one table, and the names that belong to none."""
    states: dict[Placement, dict[str, Any]] = {}
    unexpected = []
    for key, value in entries.items():
        shard, _, name = key.rpartition(".")
        placement = Placement.named(shard) if shard else Placement()
        if placement is None or name not in NAMES:
            unexpected.append(key)
        else:
            states.setdefault(placement, {})[name] = value
    return states, unexpected


def problem_with_memory(state: Mapping[str, Any]) -> str | None:
    for name, value in state.items():
        if isinstance(value, Tensor) and (value.is_meta or value.layout != torch.strided):
            return f"{name!r} is not a dense tensor with values"
    return None


def owned_part(state: Mapping[str, Tensor], owns: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
    part = dict(state)
    for names in ((*ADMITTED, *TABLE_STATE), WAITING):
        if names[0] in state:
            is_owned = owns(state[names[0]])
            part |= {name: state[name][is_owned.to(state[name].device)] for name in names if name in state}
    return part


def add_wrapper_name(wrapper: torch.nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """A load hook of a wrapper that has one child. Gives that child's name to the entries of tables that lack it."""
    inner = f"{prefix}{next(wrapper.named_children())[0]}."
    bare = (key for key in state_dict if key.startswith(prefix) and not key.startswith(inner))
    for table in [key.removesuffix("last_used") for key in bare if key.rpartition(".")[2] == "last_used"]:
        if all(table + name in state_dict for name in ("keys", *SCALARS)):
            for key in [table + name for name in NAMES if table + name in state_dict]:
                state_dict.setdefault(inner + key.removeprefix(prefix), state_dict.pop(key))
