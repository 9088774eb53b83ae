"""Tuned tiles: what they are stored under, and which stored ones may be used."""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import torch

from tilewright.common.dtypes import dtype_name
from tilewright.kernels.tiling import tuned_file
from tilewright.kernels.tiling.sizes import power_of_two
from tilewright.kernels.tiling.space import Fields, Space
from tilewright.kernels.tiling.tuned_file import TunedTilesError
from tilewright.runtime.targets import Target

_ENTRY_TYPES = {"hardware": str, "choice": str, "problem": dict, "tile": dict}
_DTYPES = {dtype_name(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}


class Renaming(NamedTuple):
    """What a choice is now called, and the new names of its parameters and of its tile's fields, by their old ones."""

    choice: str
    parameters: Mapping[str, str] = {}
    fields: Mapping[str, str] = {}


# By the name under which an earlier version stored a choice's tiles.
RENAMED = {
    "conv": Renaming("conv", parameters={"awkward": "costly_loads"}),
    "conv_weight_grad": Renaming("conv_weight_grad", parameters={"awkward": "costly_loads"}),
}


class Key(NamedTuple):
    """A choice, and the names and rounded values of the problems that share a tuned tile."""

    choice: str
    problem: tuple[tuple[str, Any], ...]

    def problem_as_json(self) -> dict[str, Any]:
        return {name: dtype_name(value) if isinstance(value, torch.dtype) else value for name, value in self.problem}


class _Declaration(NamedTuple):
    choose: Callable[..., Any]
    parameters: tuple[str, ...]
    space: Space


_declared: dict[str, _Declaration] = {}


def declare(choose: Callable[..., Any], space: Space) -> None:
    name, parameters = choose.__name__, tuple(inspect.signature(choose).parameters)[1:]
    if name in _declared and _declared[name].choose.__module__ != choose.__module__:
        raise ValueError(f"Tuned tiles are stored by name, and {_declared[name].choose.__module__} also has a {name}")
    if unknown := set(space.exact).difference(parameters):
        raise ValueError(f"{name} has no parameter {unknown.pop()}")
    _declared[name] = _Declaration(choose, parameters, space)


def key_of(choice: str, problem: Sequence[Hashable]) -> Key:
    _, parameters, space = _declared[choice]
    rounded = (
        (name, power_of_two(value) if type(value) is int and value > 0 and name not in space.exact else value)
        for name, value in zip(parameters, problem, strict=True)
    )
    return Key(choice, tuple(rounded))


def is_foreign(entry: Any, target: Target) -> bool:
    """Whether it belongs to other hardware, which alone can judge it."""
    return isinstance(entry, dict) and isinstance(entry.get("hardware"), str) and entry["hardware"] != target.hardware


def parse(entry: Any, target: Target) -> tuple[Key, Fields]:
    """Raises a TunedTilesError that says what is wrong with the entry."""
    if not isinstance(entry, dict) or not all(isinstance(entry.get(name), kind) for name, kind in _ENTRY_TYPES.items()):
        raise TunedTilesError("an entry must have the names hardware and choice, and the objects problem and tile")
    key = _parse_key(entry)
    fields = _renamed(entry["tile"], _renaming_of(entry).fields)
    if refusal := _declared[key.choice].space.refusal(target, fields, dict(key.problem)):
        raise TunedTilesError(f"{key.choice}: {refusal}")
    return key, fields


def _renaming_of(entry: dict[str, Any]) -> Renaming:
    return RENAMED.get(entry["choice"], Renaming(entry["choice"]))


def _renamed(values: dict[str, Any], new_names: Mapping[str, str]) -> dict[str, Any]:
    return {new_names.get(name, name): value for name, value in values.items()}


def _parse_key(entry: dict[str, Any]) -> Key:
    renaming = _renaming_of(entry)
    choice, problem = renaming.choice, _renamed(entry["problem"], renaming.parameters)
    if choice not in _declared:
        raise TunedTilesError(f"there is no tunable choice {choice!r}")
    choose, parameters, _ = _declared[choice]
    if problem.keys() != set(parameters):
        raise TunedTilesError(f"{choice}: its problem must have the fields {', '.join(parameters) or '(none)'}")
    kinds, values = get_type_hints(choose), []
    for name in parameters:
        value = _DTYPES.get(str(problem[name])) if kinds[name] is torch.dtype else problem[name]
        if not isinstance(value, kinds[name]):
            raise TunedTilesError(f"{choice}: its problem cannot have {name}={problem[name]!r}")
        values.append(value)
    return key_of(choice, values)


@functools.cache
def _stored() -> tuple[Path | None, list[Any]]:
    path = tuned_file.location()
    try:
        return path, [] if path is None else tuned_file.read(path)
    except TunedTilesError as error:
        _warn_once(f"Tilewright uses its default tiles: {error}.")
        return path, []


@functools.cache
def tiles_of(target: Target) -> dict[Key, Fields]:
    path, entries = _stored()
    tiles, faults = {}, []
    for entry in entries:
        if not is_foreign(entry, target):
            try:
                key, fields = parse(entry, target)
                tiles[key] = fields
            except TunedTilesError as error:
                faults.append(str(error))
    if faults:
        _warn_once(
            f"Tilewright ignores {len(faults)} of the tuned tiles in {path}, and uses its defaults instead "
            f"({faults[0]}). `tilewright tune --show` lists them, and `--forget` clears this device's."
        )
    return tiles


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def read_again() -> None:
    _stored.cache_clear()
    tiles_of.cache_clear()


def store(path: Path, target: Target, key: Key, fields: Fields | None) -> None:
    """None removes the key's tuned tile. All other entries stay as they are, understood or not."""
    identity = {"hardware": target.hardware, "choice": key.choice, "problem": key.problem_as_json()}
    with tuned_file.editing(path) as entries:
        entries[:] = [entry for entry in entries if is_foreign(entry, target) or not _has_key(entry, key)]
        if fields is not None:
            entries.append(identity | {"tile": fields})


def _has_key(entry: Any, key: Key) -> bool:
    match entry:
        case {"choice": str(), "problem": dict()}:
            with contextlib.suppress(TunedTilesError):
                return _parse_key(entry) == key
    return False


def forget(path: Path, target: Target) -> int:
    """Remove every entry but those of other hardware, and count them."""
    if all(is_foreign(entry, target) for entry in tuned_file.read(path)):
        return 0
    with tuned_file.editing(path) as entries:
        before = len(entries)
        entries[:] = [entry for entry in entries if is_foreign(entry, target)]
    return before - len(entries)
