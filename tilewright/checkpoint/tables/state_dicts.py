"""Recognises the tensors of a table's `state_dict()` among the weights, and makes them one entry."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from tilewright.checkpoint.boxes import Box
from tilewright.checkpoint.contents import Contents, Entry, Group, OptimizerContents
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.tables.entries import BLOOM, ROWS, USAGE, WAITING, Facts, Keyed, Part, Table
from tilewright.checkpoint.tables.rows import Layer, RowType
from tilewright.checkpoint.values import Held, Piece, Values
from tilewright.common.state_names import TABLE_STATE
from tilewright.tables.state import NAMES, REQUIRED, problem_with_layout
from tilewright.tables.state_dicts import Placement

Members = dict[str, Values]
# The members of each rank's part, or None if the file lacks it. A table that was not sharded has one part.
Parts = list[Members | None]


def with_tables(contents: Contents) -> Contents:
    """Reads no tensor. A table's moments go to the optimizer state."""
    found: dict[str, Parts] = {}
    homes: dict[str, str] = {}
    for path, members in _find(contents.weights):
        key, (rank, ranks) = _key_and_placement(path, contents)
        if len(parts := found.setdefault(key, [None] * ranks)) != ranks:
            raise CheckpointError(f"The table {key!r} is there both in {len(parts)} parts and in {ranks}")
        parts[rank] = members
        homes |= {_key(path, name): key for name in members} | {_key(key, "weight"): key}
    if not found:
        return contents
    # One table under two names has the same tensors under both.
    by_tensors = {_tensors(parts): _table(parts) for parts in found.values()}
    tables = {key: by_tensors[_tensors(parts)] for key, parts in found.items()}
    weights = {homes.get(key, key): tables[homes[key]] if key in homes else e for key, e in contents.weights.items()}
    return dataclasses.replace(contents, weights=weights, optimizers=partial(_optimizers, contents, found, homes))


def _key_and_placement(path: str, contents: Contents) -> tuple[str, Placement]:
    parent, _, last = path.rpartition(".")
    if shard := Placement.named(last):
        return parent, shard
    return path, Placement.noted(contents.module_metadata.get(path, {})) or Placement()


def _find(weights: Mapping[str, Entry]) -> Iterator[tuple[str, Members]]:
    for key in [key.rpartition(".")[0] for key in weights if key.endswith("last_used")]:
        members = {name: entry for name in NAMES if isinstance(entry := weights.get(_key(key, name)), Values)}
        if key not in weights and members.keys() >= set(REQUIRED) and len(members["weight"].shape) == 2:
            forms = {name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in members.items()}
            if problem := problem_with_layout(forms, max(members["weight"].shape[1], 1)):
                raise CheckpointError(f"The state dict of the table {key!r} is malformed: {problem}")
            yield key, members


def _tensors(parts: Parts) -> tuple[Values, ...]:
    return tuple(values for members in filter(None, parts) for values in members.values())


def _table(parts: Parts) -> Table:
    def facts() -> Facts:
        if len(found := {_facts(members) for members in filter(None, parts)}) > 1:
            raise CheckpointError(
                "its shards differ in seed, step count or Bloom filter, so they are of different saves"
            )
        return found.pop()

    return Table(_common_row(parts, "weight"), [_part(members) if members else None for members in parts], facts)


def _part(members: Members) -> Part:
    sheets = {ROWS: _sheet(members["keys"], members["weight"]), USAGE: _usage(members, "")}
    if "waiting_keys" in members:
        sheets[WAITING] = _usage(members, "waiting_")
    if counters := members.get("bloom_counters"):
        numbers = _Computed(counters.shape, torch.int64, partial(torch.arange, *counters.shape, device="cpu"))
        sheets[BLOOM] = _sheet(numbers, counters)
    return Part(members["keys"].shape[0], sheets)


def _facts(members: Members) -> Facts:
    counters = members.get("bloom_counters")
    bloom = (counters.shape[0], int(members["bloom_hashes"].read())) if counters else (0, 0)
    return Facts(int(members["seed"].read()), int(members["steps"].read()), *bloom)


def _optimizers(contents: Contents, found: Mapping[str, Parts], homes: Mapping[str, str]) -> list[OptimizerContents]:
    """The optimizer knows a table by its `weight`. If none does, the table's own count of steps stands in."""
    optimizers = [
        OptimizerContents(
            {homes.get(key, key): dict(state) for key, state in each.state.items()},
            [Group([homes.get(key, key) for key in group.keys], group.options) for group in each.groups],
            each.kind,
        )
        for each in contents.optimizers()
    ]
    flat: dict[str, dict[str, Entry]] = {}
    for key, parts in found.items():
        if members := next((each for each in parts if each and each.keys() & set(TABLE_STATE)), None):
            moments = {name: _moment(parts, name) for name in TABLE_STATE if name in members}
            owners = [each for each in optimizers if key in each.state or any(key in g.keys for g in each.groups)]
            for owner in owners:
                owner.state.setdefault(key, {}).update(moments)
            if not owners:
                flat[key] = {"step": _Computed((), torch.float32, partial(_as_step, members["steps"])), **moments}
    return [*optimizers, OptimizerContents(flat)] if flat else optimizers


def _as_step(steps: Values) -> Tensor:
    return steps.read().float()


def _moment(parts: Parts, name: str) -> Keyed:
    def part(members: Members) -> Part:
        return Part(members["keys"].shape[0], {ROWS: _sheet(members["keys"], members[name])})

    return Keyed(_common_row(parts, name), [part(each) if each and name in each else None for each in parts])


def _usage(members: Members, prefix: str) -> list[Layer]:
    keys, *columns = (members[prefix + name] for name in ("keys", "counts", "last_used"))
    return _sheet(keys, _Computed((*keys.shape, 2), torch.int64, lambda: torch.stack([c.read() for c in columns], 1)))


def _sheet(keys: Values, rows: Values) -> list[Layer]:
    return [Layer(keys, rows, Held(torch.empty(0, dtype=torch.int64, device="cpu")))]


def _common_row(parts: Parts, name: str) -> RowType:
    rows = {RowType(each[name].shape[1:], each[name].dtype) for each in parts if each and name in each}
    if len(rows) > 1:
        raise CheckpointError(f"The shards of a table differ in the width or dtype of {name!r}")
    return rows.pop()


def _key(table: str, name: str) -> str:
    return f"{table}.{name}" if table else name


class _Computed(Values):
    def __init__(self, shape: Sequence[int], dtype: torch.dtype, compute: Callable[[], Tensor]) -> None:
        super().__init__(shape, dtype)
        self._compute = compute

    def pieces(self, box: Box) -> Iterator[Piece]:
        yield Piece(box, lambda: box.of(self._compute()))
