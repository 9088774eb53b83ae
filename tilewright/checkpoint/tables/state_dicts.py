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
from tilewright.common.state_names import MOMENTS
from tilewright.tables.state import NAMES, REQUIRED, problem_with_layout

Members = dict[str, Values]


def with_tables(contents: Contents) -> Contents:
    """Reads no tensor. A table's moments go to the optimizer state."""
    found = dict(_find(contents.weights))
    if not found:
        return contents
    homes = {_key(key, name): key for key, members in found.items() for name in members}
    # One table under two names has the same tensors under both.
    by_members = {tuple(members.values()): _table(members) for members in found.values()}
    tables = {key: by_members[tuple(members.values())] for key, members in found.items()}
    weights = {homes.get(key, key): tables[homes[key]] if key in homes else e for key, e in contents.weights.items()}
    return dataclasses.replace(contents, weights=weights, optimizers=partial(_optimizers, contents, found, homes))


def _find(weights: Mapping[str, Entry]) -> Iterator[tuple[str, Members]]:
    for key in [key.rpartition(".")[0] for key in weights if key.endswith("last_used")]:
        members = {name: entry for name in NAMES if isinstance(entry := weights.get(_key(key, name)), Values)}
        if key not in weights and members.keys() >= set(REQUIRED) and len(members["weight"].shape) == 2:
            forms = {name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in members.items()}
            if problem := problem_with_layout(forms, max(members["weight"].shape[1], 1)):
                raise CheckpointError(f"The state dict of the table {key!r} is malformed: {problem}")
            yield key, members


def _table(members: Members) -> Table:
    sheets = {ROWS: _sheet(members["keys"], members["weight"]), USAGE: _usage(members, "")}
    if "waiting_keys" in members:
        sheets[WAITING] = _usage(members, "waiting_")
    if counters := members.get("bloom_counters"):
        numbers = _Computed(counters.shape, torch.int64, partial(torch.arange, *counters.shape, device="cpu"))
        sheets[BLOOM] = _sheet(numbers, counters)

    def facts() -> Facts:
        bloom = (counters.shape[0], int(members["bloom_hashes"].read())) if counters else (0, 0)
        return Facts(int(members["seed"].read()), int(members["steps"].read()), *bloom)

    return Table(_row(members["weight"]), [Part(members["keys"].shape[0], sheets)], facts)


def _optimizers(contents: Contents, found: Mapping[str, Members], homes: Mapping[str, str]) -> list[OptimizerContents]:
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
    for key, members in found.items():
        if moments := {name: _moment(members["keys"], members[name]) for name in MOMENTS if name in members}:
            owners = [each for each in optimizers if key in each.state or any(key in g.keys for g in each.groups)]
            for owner in owners:
                owner.state.setdefault(key, {}).update(moments)
            if not owners:
                flat[key] = {"step": _Computed((), torch.float32, partial(_as_step, members["steps"])), **moments}
    return [*optimizers, OptimizerContents(flat)] if flat else optimizers


def _as_step(steps: Values) -> Tensor:
    return steps.read().float()


def _moment(keys: Values, rows: Values) -> Keyed:
    return Keyed(_row(rows), [Part(keys.shape[0], {ROWS: _sheet(keys, rows)})])


def _usage(members: Members, prefix: str) -> list[Layer]:
    keys, *columns = (members[prefix + name] for name in ("keys", "counts", "last_used"))
    return _sheet(keys, _Computed((*keys.shape, 2), torch.int64, lambda: torch.stack([c.read() for c in columns], 1)))


def _sheet(keys: Values, rows: Values) -> list[Layer]:
    return [Layer(keys, rows, Held(torch.empty(0, dtype=torch.int64, device="cpu")))]


def _row(rows: Values) -> RowType:
    return RowType(rows.shape[1:], rows.dtype)


def _key(table: str, name: str) -> str:
    return f"{table}.{name}" if table else name


class _Computed(Values):
    def __init__(self, shape: Sequence[int], dtype: torch.dtype, compute: Callable[[], Tensor]) -> None:
        super().__init__(shape, dtype)
        self._compute = compute

    def pieces(self, box: Box) -> Iterator[Piece]:
        yield Piece(box, lambda: box.of(self._compute()))
