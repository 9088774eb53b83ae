"""What a checkpoint holds, whatever its format. Readers produce it, and the writer consumes it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilewright.checkpoint.values import Values


@dataclass(frozen=True, eq=False)
class Opaque:
    """Anything that is not a single tensor, such as a scheduler's state or a module's extra state.

    `read(verify)` gives a fresh Python object, with tensors of its own on the CPU.
    """

    read: Callable[[bool], Any]


Entry = Values | Opaque
# One of ("weights", key), ("optimizer", number, key, name), ("group", number, position), ("state", name, position),
# ("rng", position) and ("extra",).
Address = tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Group:
    """An optimizer's parameter group. `options` reads as a dict, without "params" and "param_names"."""

    keys: list[str]
    options: Opaque


def options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """What `Group.options` holds of one of torch's parameter groups."""
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


@dataclass(frozen=True)
class OptimizerContents:
    """`state` is keyed by the weight's key, then by the state's own name, such as "exp_avg".

    A flat file has no `groups`, and only our own format records the `kind`, which is the name of the class.
    """

    state: dict[str, dict[str, Entry]]
    groups: list[Group] = field(default_factory=list)
    kind: str = ""


@dataclass(frozen=True)
class OutlinedWeight:
    """A live tensor under its `keys`, which rules fill by renaming the stored `origins`.

    `decays` if Hugging Face's Trainer would give it weight decay. `group` numbers the live group that trains it.
    `equals` compares it with stored values, and gives None where it cannot.
    """

    keys: list[str]
    origins: list[str]
    decays: bool
    group: int | None
    equals: Callable[[Values], bool | None]


@dataclass(frozen=True)
class Outline:
    """A live model, with its parameters in order. `model_types` are those of its parts that come from transformers.

    `groups_keep_order` if each group of the live optimizers lists its parameters in the model's order.
    """

    parameters: list[OutlinedWeight]
    buffers: list[OutlinedWeight]
    model_types: set[str]
    group_sizes: list[int]
    groups_keep_order: bool


@dataclass(frozen=True)
class Contents:
    """Making one reads no tensor. Tied weights are one object under several keys.

    `optimizers` is called only when they are wanted. It may raise, as when integer keys lack `param_names`.
    `for_model` is there if a model's outline can stand in for those. It gives these contents with such `optimizers`.
    `state` has one value for each name, or one for each rank where the ranks differed. `rng` has one for each rank.
    `files` are all that belong to the checkpoint, and `format` is its kind in a few words, for people.
    `damage` compares all the checksums of another library's files, also of what no entry leads to.
    `index_faults` are what an index claims wrongly of its shards. Like damage, they stop a load that verifies.
    `module_metadata` is the `_metadata` of a state dict that torch.save wrote: each module's version, by its name.
    `inert_state` says why a dict of such a file is in `extra` and not in `state`, as in "holds a pickled ...".
    `ambiguous` are the keys of weights that may be in spconv's order; see planning/pointwise.py.
    """

    format: str
    weights: dict[str, Entry]
    optimizers: Callable[[], list[OptimizerContents]] = list
    state: dict[str, list[Opaque]] = field(default_factory=dict)
    rng: list[Opaque] = field(default_factory=list)
    extra: Opaque | None = None
    files: list[Path] = field(default_factory=list)
    module_metadata: dict[str, dict[str, Any]] = field(default_factory=dict)
    inert_state: dict[str, str] = field(default_factory=dict)
    ambiguous: list[str] = field(default_factory=list)
    damage: Callable[[], list[str]] = list
    index_faults: list[str] = field(default_factory=list)
    for_model: Callable[[Outline], Contents] | None = None

    def by_address(self) -> dict[Address, Entry]:
        entries: dict[Address, Entry] = {("weights", key): entry for key, entry in self.weights.items()}
        for number, optimizer in enumerate(self.optimizers()):
            for key, state in optimizer.state.items():
                entries |= {("optimizer", number, key, name): entry for name, entry in state.items()}
            entries |= {("group", number, n): group.options for n, group in enumerate(optimizer.groups)}
        for name, states in self.state.items():
            entries |= {("state", name, n): state for n, state in enumerate(states)}
        entries |= {("rng", n): state for n, state in enumerate(self.rng)}
        return entries if self.extra is None else entries | {("extra",): self.extra}
