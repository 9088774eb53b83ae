"""Looks into checkpoints without a model: what one holds, whether it is whole, and how two differ."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tilewright.checkpoint.contents import Contents, Entry, Group, Opaque
from tilewright.checkpoint.errors import CheckpointError, problems_of
from tilewright.checkpoint.foreign import Hints
from tilewright.checkpoint.foreign.copies import InertObjectError, described_copy
from tilewright.checkpoint.foreign.damage import is_summed
from tilewright.checkpoint.foreign.trainer_order import UnknownOrderError
from tilewright.checkpoint.opening import open_contents, own_folder
from tilewright.checkpoint.planning.weights import describe
from tilewright.checkpoint.storage.codec import same_value
from tilewright.checkpoint.storage.reading import verify_files
from tilewright.checkpoint.tables.comparing import table_difference
from tilewright.checkpoint.tables.entries import ROWS, Keyed, Table
from tilewright.checkpoint.tables.restoring import check_state
from tilewright.checkpoint.values import Values, same_bits, slabs
from tilewright.common.dtypes import dtype_name

WEIGHTS = "weights"


class Place(NamedTuple):
    """Where an entry stands. `name` tells apart the entries of one key, such as a weight's two moments."""

    section: str
    key: str
    name: str = ""

    def __str__(self) -> str:
        return " ".join(filter(None, self))


class Difference(NamedTuple):
    place: Place
    what: str


def entries(contents: Contents, weights_only: bool = False) -> dict[Place, Entry]:
    found = {Place(WEIGHTS, key): entry for key, entry in contents.weights.items()}
    if weights_only:
        return found
    for index, optimizer in enumerate(contents.optimizers()):
        for number, group in enumerate(optimizer.groups):
            found[Place(f"groups {index}", str(number))] = Opaque(partial(_group, group))
        for key, state in optimizer.state.items():
            found |= {Place(f"optimizer {index}", key, name): entry for name, entry in state.items()}
    for key, by_rank in contents.state.items():
        found |= {Place("state", key, f"rank {n}" if len(by_rank) > 1 else ""): each for n, each in enumerate(by_rank)}
    found |= {Place("rng", f"rank {rank}"): each for rank, each in enumerate(contents.rng)}
    return found | ({} if contents.extra is None else {Place("extra", ""): contents.extra})


def listing_of(contents: Contents, weights_only: bool) -> list[dict[str, Any]]:
    """A row for each entry, which JSON can hold."""
    rows = []
    first_keys: dict[Entry, str] = {}
    for place, entry in entries(contents, weights_only).items():
        row: dict[str, Any] = place._asdict() | dict.fromkeys(("dtype", "shape", "bytes", "tied_to"))
        if isinstance(entry, Keyed):
            row["table"] = entry.layout
        if isinstance(entry, Values | Keyed):
            row |= {"dtype": dtype_name(entry.dtype), "shape": list(entry.shape), "bytes": entry.nbytes}
        if place.section == WEIGHTS and first_keys.setdefault(entry, place.key) != place.key:
            row["tied_to"] = first_keys[entry]
        rows.append(row)
    return rows


def find_damage(path: Path, hints: Hints, weights_only: bool) -> list[str]:
    """Compares every checksum that the format has. Where it has none, this shows only that every entry reads."""
    if (folder := own_folder(path)) is not None and (problems := verify_files(folder)):
        return problems
    contents = open_contents(path, hints)
    try:
        found = entries(contents, weights_only)
    except (UnknownOrderError, InertObjectError):
        # Neither is damage. The optimizer's checksums are compared by `damage`.
        found = entries(replace(contents, optimizers=list))
    problems = contents.index_faults + ([] if weights_only else contents.damage())
    problems += problems_of(partial(_check_entry, place, entry, folder is not None) for place, entry in found.items())
    return list(dict.fromkeys(problems))


def has_checksums(path: Path, hints: Hints) -> bool:
    """Whether `find_damage` would notice any change to a stored value."""
    if own_folder(path) is not None:
        return True
    data_files = [file for file in open_contents(path, hints).files if not file.name.endswith((".json", ".metadata"))]
    return all(map(is_summed, data_files))


def differences(first: dict[Place, Entry], second: dict[Place, Entry]) -> Iterator[Difference]:
    for place in first | second:
        if place not in first or place not in second:
            yield Difference(place, f"only in the {'first' if place in first else 'second'}")
        elif what := _difference(first[place], second[place]):
            yield Difference(place, what)


def _check_entry(place: Place, entry: Entry, is_verified: bool) -> None:
    """Raises unless it reads. A tensor whose file `is_verified` need not be read again."""
    if isinstance(entry, Keyed):
        try:
            entry.sheet(ROWS)
            if isinstance(entry, Table):
                check_state(*entry.state())
        except CheckpointError as error:
            raise CheckpointError(f"{place}: {error}") from error
    elif isinstance(entry, Opaque):
        described_copy(entry)
    elif not is_verified:
        for box in slabs(entry):
            entry.read(box)


def _group(group: Group, verify: bool) -> dict[str, Any]:
    return group.options.read(verify) | {"params": group.keys}


def _difference(first: Entry, second: Entry) -> str:
    if isinstance(first, Keyed) and isinstance(second, Keyed):
        return table_difference(first, second)
    if isinstance(first, Keyed) or isinstance(second, Keyed):
        return f"a hash table only in the {'first' if isinstance(first, Keyed) else 'second'}"
    if isinstance(first, Opaque) and isinstance(second, Opaque):
        return _value_difference(described_copy(first), described_copy(second))
    if isinstance(first, Opaque) or isinstance(second, Opaque) or first.shape != second.shape:
        return f"{describe(first) or 'no tensor'} against {describe(second) or 'no tensor'}"
    gaps = [
        _largest_gap(*pair) for box in slabs(first) if not same_bits(*(pair := (first.read(box), second.read(box))))
    ]
    largest = math.nan if any(map(math.isnan, gaps)) else max(gaps, default=0.0)
    dtypes = "" if first.dtype == second.dtype else f"{describe(first)} against {describe(second)}; "
    return f"{dtypes}values differ by up to {largest:.3g}" if gaps or dtypes else ""


def _value_difference(first: Any, second: Any) -> str:
    if same_value(first, second):
        return ""
    if isinstance(first, dict) and isinstance(second, dict):
        names = [key for key in first | second if key not in first or not same_value(first[key], second.get(key, ...))]
        if names:
            return f"differs in {', '.join(map(str, names))}"
    return "differs"


def _largest_gap(first: torch.Tensor, second: torch.Tensor) -> float:
    """Infinities and NaN that both have in one place are no gap."""
    wide = torch.complex128 if first.is_complex() or second.is_complex() else torch.float64
    try:
        first, second = first.to(wide), second.to(wide)
    except RuntimeError:
        # Packed dtypes have no conversion.
        return math.nan
    is_same = (first == second) | (first.isnan() & second.isnan())
    return float((first - second).abs().masked_fill_(is_same, 0).max())
