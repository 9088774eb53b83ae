"""What each rank holds, and which part of that it writes."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tilewright.checkpoint.boxes import Box, Shape, tile_exactly
from tilewright.checkpoint.contents import Address, Contents, Entry, Opaque
from tilewright.checkpoint.errors import CheckpointError, refusal
from tilewright.checkpoint.storage.codec import Frozen, freeze, is_unicode
from tilewright.checkpoint.storage.safetensors_file import header_type
from tilewright.checkpoint.tables.entries import Keyed
from tilewright.checkpoint.tables.writing import TableOutline, writers_of
from tilewright.checkpoint.values import Patch, Patchwork, Values, as_bytes


class Shard(Patchwork):
    """One rank's part of a tensor of `shape`: `values` lie in `box`, which may be empty."""

    def __init__(self, shape: Sequence[int], box: Box, values: Values) -> None:
        if box.volume and values.shape != tuple(box.size):
            raise CheckpointError(f"A shard of shape {list(values.shape)} cannot fill a box of {list(box.size)}")
        super().__init__(shape, values.dtype, [Patch(values, Box.whole(box.size), box.start)] if box.volume else [])
        self.box, self.values = box, values
        self.is_partial = self.nbytes > 0 and box != Box.whole(shape)


class Form(NamedTuple):
    """A tensor on one rank, without its values. `box` is None if the rank has all of it."""

    shape: Shape
    dtype: torch.dtype
    box: Box | None


@dataclass
class Offer:
    """What a rank tells the others that it holds. The form of an entry that is no tensor is None."""

    forms: dict[Address, Form | None]
    ties: dict[str, str]
    optimizers: list[tuple[str, list[list[str]]]]
    state_digests: dict[str, str]
    has_rng: bool
    tables: dict[Address, TableOutline]
    module_metadata: dict[str, dict[str, Any]]


class Holdings:
    """One rank's contents, by address."""

    def __init__(self, contents: Contents, among_many: bool) -> None:
        entries = contents.by_address()
        forms = {
            address: _form(address, entry)
            for address, entry in entries.items()
            if address[0] in ("weights", "optimizer")
        }
        if among_many and (len(contents.rng) > 1 or any(len(states) != 1 for states in contents.state.values())):
            raise CheckpointError("Each of several ranks must pass only its own state and RNG")

        self.entries = {address: _checked(address, entry) for address, entry in entries.items()}
        firsts: dict[Entry, str] = {}
        self.offer = Offer(
            forms,
            {key: first for key, entry in contents.weights.items() if (first := firsts.setdefault(entry, key)) != key},
            [(optimizer.kind, [list(group.keys) for group in optimizer.groups]) for optimizer in contents.optimizers()],
            {name: _digest(self.entries["state", name, 0]) if among_many else "" for name in contents.state},
            bool(contents.rng),
            {address: TableOutline.of(entry) for address, entry in entries.items() if isinstance(entry, Keyed)},
            {name: _json_part(notes) for name, notes in contents.module_metadata.items()},
        )


class Division:
    """Which rank writes what. Every rank works out the same from the offers. The lowest holder of a replica writes."""

    def __init__(self, offers: list[Offer]) -> None:
        self._problems: list[str] = []
        self.ties: dict[str, str] = {}
        self.writers: dict[Address, list[int]] = {}
        holders: dict[Address, list[int]] = {}
        for rank, offer in enumerate(offers):
            for address in offer.forms:
                holders.setdefault(address, []).append(rank)
        for address, ranks in holders.items():
            self._divide(address, ranks, offers)
        self.optimizers = [self._merge(number, offers) for number in range(max(len(o.optimizers) for o in offers))]
        self.module_metadata = {name: notes for offer in offers for name, notes in offer.module_metadata.items()}
        names = dict.fromkeys(name for offer in offers for name in offer.state_digests)
        self.state_writers = {name: self._state_writers(name, offers) for name in names}
        if len({offer.has_rng for offer in offers}) > 1:
            self._problems.append("some ranks save their RNG and some do not")
        if self._problems:
            raise refusal("The parts of the checkpoint do not fit together", self._problems)

    def writes(self, rank: int, address: Address) -> bool:
        match address:
            case "group", number, position:
                return (rank, position) in self.optimizers[number][1]
            case "state", name, _:
                return rank in self.state_writers[name]
            case "rng", _:
                return True
            case ("extra",):
                return rank == 0
        return rank in self.writers[address]

    def _divide(self, address: Address, ranks: list[int], offers: list[Offer]) -> None:
        forms = [offers[rank].forms[address] for rank in ranks]
        first = forms[0]
        self.writers[address] = ranks[:1]
        for rank, form in zip(ranks[1:], forms[1:], strict=True):
            if (form and (form.shape, form.dtype)) != (first and (first.shape, first.dtype)):
                self._problems.append(
                    f"{describe(address)} is {_shown(first)} on rank {ranks[0]} and {_shown(form)} on rank {rank}"
                )
                return
        if address[0] == "weights" and (target := offers[ranks[0]].ties.get(address[1])) is not None:
            if all(offers[rank].ties.get(address[1]) == target for rank in ranks):
                self.ties[address[1]], self.writers[address] = target, []
                return
        if any(address in offers[rank].tables for rank in ranks):
            outlines = {rank: offers[rank].tables.get(address) for rank in ranks}
            self.writers[address] = writers_of(describe(address), outlines, self._problems)
        if first and any(form and form.box for form in forms):
            boxes: dict[Box, int] = {}
            for rank, form in zip(ranks, forms, strict=True):
                boxes.setdefault((form and form.box) or Box.whole(first.shape), rank)
            if not tile_exactly(boxes, first.shape):
                self._problems.append(f"the shards of {describe(address)} overlap, or leave part of it out")
            self.writers[address] = [rank for box, rank in boxes.items() if box.volume]

    def _merge(self, number: int, offers: list[Offer]) -> tuple[str, dict[tuple[int, int], list[str]]]:
        """The optimizer's kind, and the keys of each group by the rank and position that its options come from."""
        held = {rank: offer.optimizers[number] for rank, offer in enumerate(offers) if number < len(offer.optimizers)}
        kinds = sorted({kind for kind, _ in held.values()})
        if len(kinds) > 1:
            self._problems.append(f"optimizer {number} differs between ranks: {', '.join(kinds)}")
        groups: dict[tuple[int, int], list[str]] = {}
        seen: set[str] = set()
        for rank, (_, key_lists) in held.items():
            for position, keys in enumerate(key_lists):
                if (new := [key for key in keys if key not in seen]) or rank == next(iter(held)):
                    groups[rank, position] = new
            seen.update(*key_lists)
        return kinds[0], groups

    def _state_writers(self, name: str, offers: list[Offer]) -> list[int]:
        digests = {rank: offer.state_digests[name] for rank, offer in enumerate(offers) if name in offer.state_digests}
        if len(set(digests.values())) == 1:
            return [min(digests)]
        if len(digests) < len(offers):
            self._problems.append(f"state[{name!r}] differs between ranks, so every rank must have it")
        return list(digests)


def describe(address: Address) -> str:
    match address:
        case "weights", key:
            return repr(key)
        case "optimizer", _, key, name:
            return f"the optimizer state {name!r} of {key!r}"
        case "group", number, position:
            return f"group {position} of optimizer {number}"
        case "state", name, _:
            return f"state[{name!r}]"
    return address[0]


def _shown(form: Form | None) -> str:
    return f"{form.dtype} {list(form.shape)}" if form else "not a tensor"


def _form(address: Address, entry: Entry) -> Form | None:
    if isinstance(entry, Opaque):
        return None
    header_type(address[-1] if address[0] == "weights" else f"{address[2]}: {address[3]}", entry)
    return Form(entry.shape, entry.dtype, entry.box if isinstance(entry, Shard) and entry.is_partial else None)


def _checked(address: Address, entry: Entry) -> Values | Frozen | Keyed:
    names = {"weights": address[1:], "optimizer": address[2:], "state": address[1:2]}.get(address[0], ())
    if not all(isinstance(name, str) and is_unicode(name) for name in names):
        raise CheckpointError(f"Cannot save {describe(address)}: a name must be a string of valid Unicode")
    if isinstance(entry, Values | Frozen | Keyed):
        return entry
    return freeze(entry.read(True), describe(address), snapshot=False)


def _json_part(notes: dict[str, Any]) -> dict[str, Any]:
    """What JSON can hold of a module's metadata, which is seldom more than its version."""
    plain: dict[str, Any] = {}
    for name, value in notes.items():
        with contextlib.suppress(TypeError, ValueError):
            plain |= json.loads(json.dumps({name: value}, allow_nan=False))
    return plain


def _digest(state: Any) -> str:
    digest = hashlib.sha256(json.dumps(state.tree).encode())
    for tensor in state.tensors:
        digest.update(f"{tensor.dtype}{tensor.shape}".encode())
        digest.update(as_bytes(tensor.read()).numpy().data)
    return digest.hexdigest()
