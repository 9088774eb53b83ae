"""A table, and each of its moments, as one entry of a checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.checkpoint.contents import Opaque
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.tables.rows import Layer, Owns, Rows, RowType, resolve
from tilewright.checkpoint.values import Held, Values
from tilewright.tables.state_dicts import Placement

# A sheet is one kind of data by key. Each has its own layers, so a new count does not write the key's row again.
ROWS, USAGE, WAITING, BLOOM = "rows", "usage", "waiting", "bloom"
# A key's count and the step of its last use. The Bloom filter's keys are the numbers of its counters.
_ROW_TYPES = {USAGE: RowType((2,), torch.int64), WAITING: RowType((2,), torch.int64), BLOOM: RowType((), torch.int32)}
SHEETS = (ROWS, *_ROW_TYPES)
_WHOLE = Placement()


class Part(NamedTuple):
    """What one rank holds: its number of rows, and the layers of each sheet, oldest first."""

    length: int
    sheets: Mapping[str, Sequence[Layer]]


class Facts(NamedTuple):
    """What all parts share. Without a Bloom filter, its size is 0."""

    seed: int
    steps: int
    bloom_size: int = 0
    bloom_hashes: int = 0


class Keyed(Opaque):
    """Rows by key, such as a moment. A rank that saves has None for the `parts` of other ranks."""

    def __init__(self, row: RowType, parts: Sequence[Part | None]) -> None:
        super().__init__(partial(_whole, row, parts))
        self.row, self.parts = row, parts
        self.dtype = row.dtype
        self.shape = (sum(part.length for part in parts if part), *row.shape)

    @property
    def nbytes(self) -> int:
        """Of the rows alone, each counted once."""
        return self.shape[0] * self.row.nbytes

    @property
    def layout(self) -> dict[str, int]:
        """The number of parts, and the most layers that any of their sheets has."""
        depths = (len(layers) for part in self.parts if part for layers in part.sheets.values())
        return {"parts": len(self.parts), "layers": max(depths, default=0)}

    def sheet(self, name: str, owns: Owns | None = None) -> Rows:
        return _sheet(self.row, self.parts, name, owns)

    def has(self, sheet: str) -> bool:
        return any(sheet in part.sheets for part in self.parts if part)


class Table(Keyed):
    """A hash table without its moments. In other people's files, the `facts` are not in a header."""

    def __init__(self, row: RowType, parts: Sequence[Part | None], facts: Callable[[], Facts]) -> None:
        super().__init__(row, parts)
        self.facts = facts

    def problem_in(self, target: Placement = _WHOLE) -> str | None:
        """A file that one rank made of its state dict lacks the other parts, and loads only on that rank."""
        held = [Placement(rank, len(self.parts)) for rank, part in enumerate(self.parts) if part]
        return None if len(held) == len(self.parts) or target in held else held[0].problem_in(target)

    def state(self, owns: Owns | None = None, target: Placement = _WHOLE) -> tuple[Rows, dict[str, Tensor]]:
        """The weight, still unread, and the other tensors of a state dict, for a table that is placed at `target`."""
        if problem := self.problem_in(target):
            raise CheckpointError(problem)
        rows, usage, facts = self.sheet(ROWS, owns), self.sheet(USAGE, owns), self.facts()
        if not torch.equal(rows.keys, usage.keys):
            raise CheckpointError("its rows and its counts are of different keys")
        scalars = {"seed": facts.seed, "steps": facts.steps}
        state = _usage_state("", usage)
        if self.has(WAITING):
            state |= _usage_state("waiting_", self.sheet(WAITING, owns))
        if facts.bloom_size:
            state["bloom_counters"], scalars["bloom_hashes"] = self.bloom_counters(), facts.bloom_hashes
        return rows, state | {name: torch.tensor(value, device="cpu") for name, value in scalars.items()}

    def tensors(self, key: str) -> dict[str, Values]:
        """As in the state dict of a model that has this table at `key`."""
        if problem := self.problem_in():
            raise CheckpointError(f"The table {key!r} is not whole: {problem}")
        rows, state = self.state()
        named = {"weight": rows, **{name: Held(tensor) for name, tensor in state.items()}}
        return {f"{key}.{name}" if key else name: values for name, values in named.items()}

    def bloom_counters(self) -> Tensor:
        """Each key was counted by one part, so the largest of their counters never falls short of its count."""
        counters = torch.zeros(self.facts().bloom_size, dtype=torch.int32, device="cpu")
        for part in self.parts:
            own = _sheet(self.row, [part], BLOOM)
            if len(own.keys) and not 0 <= own.keys[0] <= own.keys[-1] < len(counters):
                raise CheckpointError("it has counters outside its Bloom filter")
            counters.scatter_reduce_(0, own.keys, own.read(), "amax")
        return counters


def row_type(sheet: str, own: RowType) -> RowType:
    return _ROW_TYPES.get(sheet, own)


def _sheet(row: RowType, parts: Sequence[Part | None], name: str, owns: Owns | None = None) -> Rows:
    return resolve(row_type(name, row), [part.sheets.get(name, ()) for part in parts if part], owns)


def _whole(row: RowType, parts: Sequence[Part | None], verify: bool) -> tuple[Tensor, Tensor]:
    rows = _sheet(row, parts, ROWS)
    return rows.keys.clone(), rows.read()


def _usage_state(prefix: str, usage: Rows) -> dict[str, Tensor]:
    counts, last_used = usage.read().unbind(1)
    return {f"{prefix}keys": usage.keys, f"{prefix}counts": counts, f"{prefix}last_used": last_used}
