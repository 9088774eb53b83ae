"""Recognises the state dicts of torch's optimizers, and keys them by the names of the weights."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Set
from pathlib import Path
from typing import Any

from torch import Tensor

from tilewright.checkpoint.contents import Group, Opaque, OptimizerContents, options_of
from tilewright.checkpoint.errors import CheckpointError, listed
from tilewright.checkpoint.foreign.copies import fresh_copy
from tilewright.checkpoint.foreign.hints import ParamNames
from tilewright.checkpoint.foreign.suffixes import MOMENTS, suffixed_state
from tilewright.checkpoint.foreign.trainer_order import Slot, TrainerOrder, UnknownOrderError
from tilewright.checkpoint.foreign.tree import as_entry, children, is_tensor
from tilewright.checkpoint.values import Values
from tilewright.checkpoint.wrappers import WRAPPER_NAMES

_FORMS_OF_NAMES = "param_names= must be a list of names, a list of such lists, or a mapping from numbers to names"
_HOW_TO_NAME = "Pass param_names=, with the weights' keys in the order in which the optimizer was given them"


def is_optimizer(node: Any) -> bool:
    if not isinstance(node, Mapping):
        return False
    return "param_groups" in node or _is_state_table(node.get("state")) or _is_state_table(node) or _is_flattened(node)


def shows_flattened_optimizer(key: str) -> bool:
    return key.startswith("param_groups.") or (key.startswith("state.") and key.rpartition(".")[2] in MOMENTS)


def _is_flattened(node: Mapping[Any, Any]) -> bool:
    """The form that `get_state_dict` gives with `flatten_optimizer_state_dict`."""
    prefixed = all(str(key).startswith(("state.", "param_groups.")) for key in node)
    return prefixed and any(map(shows_flattened_optimizer, node))


def _is_state_table(node: Any) -> bool:
    if not isinstance(node, Mapping) or not all(isinstance(state, Mapping) for state in node.values()):
        return False
    # The state dict of a hash table has moments too.
    states = (state for state in node.values() if "last_used" not in state)
    return any(is_tensor(state.get(name)) for state in states for name in MOMENTS)


def read_optimizers(
    node: Any, weights: Collection[str], param_names: ParamNames | None, path: Path, order: TrainerOrder | None = None
) -> list[OptimizerContents]:
    """`node` is the state dict of one optimizer, or a list or dict of them. `order` names a single one's parameters."""
    if is_optimizer(node):
        saved = [node]
    else:
        saved = [child for _, child in children(node)]
        if saved and isinstance(node, Mapping) and all(map(is_tensor, saved)):
            return [suffixed_state({str(key): as_entry(value) for key, value in node.items()}, weights, path)]
        if not isinstance(node, Mapping | list | tuple) or not all(map(is_optimizer, saved)):
            raise CheckpointError(
                f"the optimizer in {path} is not a state dict with 'state' and 'param_groups'; select one with "
                f"optimizer_key=. Its keys: {listed(key for key, _ in children(node))}"
            )
    optimizers = [_SavedOptimizer(one, weights, path) for one in saved]
    names = _names_for_each(optimizers, param_names, path)
    if order is not None and names == [None] and optimizers[0].is_nameless and optimizers[0].groups:
        names = [optimizers[0].worked_out(order)]
    return [optimizer.named(own, weights) for optimizer, own in zip(optimizers, names, strict=True)]


class _SavedOptimizer:
    """Parameters go by the text of their ids, which is all that torch.distributed.checkpoint keeps of a key."""

    def __init__(self, node: Mapping[Any, Any], weights: Collection[str], path: Path) -> None:
        self.path = path
        if _is_flattened(node):
            node = _unflattened(node, weights)
        elif _is_state_table(node):
            node = {"state": node}
        state, self.groups = node.get("state", {}), fresh_copy(node.get("param_groups", []))
        if not (
            isinstance(state, Mapping)
            and isinstance(self.groups, list | tuple)
            and all(isinstance(group, Mapping) and isinstance(group.get("params"), list) for group in self.groups)
        ):
            raise CheckpointError(f"{path}: the optimizer's 'state' or 'param_groups' is not as torch writes it")
        self.state = {str(key): value for key, value in state.items()}
        ids = [key for group in self.groups for key in group["params"]]
        if self.groups:
            self.numbered = any(isinstance(key, int) for key in ids)
        else:
            self.numbered = all(isinstance(key, int) for key in state)
            # Without groups, a parameter that has no state leaves only a gap in the numbers.
            ids = sorted(state) if self.numbered else list(state)
        self.ids = [str(key) for key in ids]

    def by_position(self, names: list[str]) -> dict[str, str]:
        if not self.groups and set(self.ids) <= (numbered := {str(i): name for i, name in enumerate(names)}).keys():
            return numbered
        if len(names) != len(self.ids):
            raise CheckpointError(
                f"param_names= has {len(names)} names, but the optimizer in {self.path} has {len(self.ids)} parameters"
            )
        return dict(zip(self.ids, names, strict=True))

    @property
    def is_nameless(self) -> bool:
        lists_names = all(len(group.get("param_names", ())) == len(group["params"]) for group in self.groups)
        return self.numbered and not (self.groups and lists_names)

    def own_names(self) -> dict[str, str]:
        if self.is_nameless:
            raise UnknownOrderError(f"{self._numbering()}. {_HOW_TO_NAME}")
        if not self.numbered:
            return {key: key for key in self.ids}
        return self.by_position([name for group in self.groups for name in group.get("param_names", ())])

    def worked_out(self, order: TrainerOrder) -> dict[str, str]:
        slots = [[self._slot(str(key)) for key in group["params"]] for group in self.groups]
        try:
            return order.names(slots, splits_by_decay=len(slots) == 2 and self.groups[1].get("weight_decay") == 0)
        except UnknownOrderError as reason:
            raise UnknownOrderError(f"{self._numbering()}, and {reason}. {_HOW_TO_NAME}") from None

    def _slot(self, number: str) -> Slot:
        state = children(self.state.get(number))
        return Slot(number, tuple((str(name), value.shape) for name, value in state if isinstance(value, Values)))

    def _numbering(self) -> str:
        return f"the optimizer in {self.path} keys its {len(self.ids)} parameters by integers"

    def named(self, names: dict[str, str] | None, weights: Collection[str]) -> OptimizerContents:
        source = f"the optimizer in {self.path}" if names is None else f"param_names= for {self.path}"
        advice = f". {_HOW_TO_NAME}" if names is None else ""
        names = _as_stored(self.own_names() if names is None else names, weights)
        if unnamed := [key for key in self.ids if key not in names]:
            raise CheckpointError(f"{source} has no name for the parameters {listed(unnamed)}")
        used = Counter(names[key] for key in dict.fromkeys(self.ids))
        if unknown := [name for name in used if name not in weights]:
            raise CheckpointError(
                f"{source} names {listed(unknown)}, not among the checkpoint's weights ({listed(weights)}){advice}"
            )
        if repeated := [name for name, count in used.items() if count > 1]:
            raise CheckpointError(f"{source} names {listed(repeated)} more than once")
        known = set(self.ids)
        if stray := [key for key, value in self.state.items() if key not in known or not isinstance(value, Mapping)]:
            raise CheckpointError(f"the optimizer in {self.path} has state of no parameter: {listed(stray)}")
        state = {
            names[key]: {str(name): as_entry(value) for name, value in values.items()}
            for key, values in self.state.items()
            if values
        }
        groups = [Group([names[str(key)] for key in group["params"]], _options(group)) for group in self.groups]
        return OptimizerContents(state, groups)


def _as_stored(names: dict[str, str], weights: Collection[str]) -> dict[str, str]:
    """An optimizer may be named through a wrapper while the weights were saved without it, or the other way round."""
    if all(name in weights for name in names.values()):
        return names

    def bare(key: str) -> str:
        return ".".join(segment for segment in key.split(".") if segment not in WRAPPER_NAMES)

    stored = {bare(key): key for key in weights}
    if len(stored) < len(weights):
        return names
    return {number: stored.get(bare(name), name) for number, name in names.items()}


def _options(group: Mapping[str, Any]) -> Opaque:
    return Opaque(lambda verify: copy.deepcopy(options_of(group)))


def _names_for_each(optimizers: list[_SavedOptimizer], given: Any, path: Path) -> list[dict[str, str] | None]:
    if given is None:
        return [None] * len(optimizers)
    if isinstance(given, Mapping) and all(isinstance(name, str) for name in given.values()):
        if len(optimizers) > 1:
            raise CheckpointError(f"{path} has {len(optimizers)} optimizers; give param_names= one list for each")
        return [{str(key): name for key, name in given.items()} for _ in optimizers]
    if not isinstance(given, Collection) or isinstance(given, str | Mapping | Set):
        raise CheckpointError(_FORMS_OF_NAMES)
    items = list(given)
    if _are_names(items):
        if len(optimizers) == 1:
            return [optimizers[0].by_position(items)]
        counts = [len(optimizer.ids) for optimizer in optimizers]
        if len(items) != sum(counts):
            raise CheckpointError(
                f"param_names= has {len(items)} names, but the optimizers in {path} have {counts} parameters"
            )
        remaining = iter(items)
        items = [[next(remaining) for _ in range(count)] for count in counts]
    if not all(map(_are_names, items)):
        raise CheckpointError(_FORMS_OF_NAMES)
    if len(items) != len(optimizers):
        raise CheckpointError(f"param_names= has {len(items)} lists, but {path} has {len(optimizers)} optimizer(s)")
    return [optimizer.by_position(list(names)) for optimizer, names in zip(optimizers, items, strict=True)]


def _are_names(items: Any) -> bool:
    return isinstance(items, list | tuple) and all(isinstance(item, str) for item in items)


def _unflattened(node: Mapping[str, Any], weights: Collection[str]) -> dict[str, Any]:
    """The flattened form repeats a group's options for each parameter, so equal options make one group."""
    state: dict[Any, dict[str, Any]] = {}
    options: dict[Any, dict[str, Any]] = {}
    for key, value in node.items():
        section, _, rest = key.partition(".")
        owner, name = _split_at_weight(rest, weights)
        (state if section == "state" else options).setdefault(owner, {})[name] = value
    groups: dict[str, dict[str, Any]] = {}
    for owner, unread in options.items():
        own = options_of(fresh_copy(unread))
        groups.setdefault(_fingerprint(own.items()), own | {"params": []})["params"].append(owner)
    return {"state": state, "param_groups": list(groups.values())}


def _split_at_weight(key: str, weights: Collection[str]) -> tuple[str | int, str]:
    stem = key
    while stem := stem.rpartition(".")[0]:
        if stem in weights:
            return stem, key[len(stem) + 1 :]
    stem, _, name = key.rpartition(".")
    return int(stem) if stem.isdecimal() else stem, name


def _fingerprint(options: Iterable[tuple[str, Any]]) -> str:
    # A tensor prints rounded, and a learning rate may be one.
    return repr(sorted((name, repr(value.tolist() if isinstance(value, Tensor) else value)) for name, value in options))
