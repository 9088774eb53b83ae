"""Other programs get a table as the tensors of its `state_dict()`, without moments."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from tilewright.checkpoint.contents import Entry
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.live import LiveModel
from tilewright.checkpoint.planning.transforms import Cast, Source
from tilewright.checkpoint.planning.weights import WeightsPlan, unwrapped
from tilewright.checkpoint.tables.capturing import TableCapture
from tilewright.checkpoint.tables.comparing import table_difference
from tilewright.checkpoint.tables.entries import Table
from tilewright.checkpoint.values import Values


class _InDtype(Table):
    def __init__(self, live: Table, dtype: torch.dtype) -> None:
        super().__init__(live.row, live.parts, live.facts)
        self._dtype = dtype

    def tensors(self, key: str) -> dict[str, Values]:
        dtype = self._dtype
        return {
            name: Cast(Source(name, each), dtype) if each.dtype == self.dtype != dtype else each
            for name, each in super().tensors(key).items()
        }


def exported_tables(model: LiveModel, weights: WeightsPlan, dtype: torch.dtype | None) -> dict[Entry, Table]:
    """For each stored table that reaches the model, what the model has now."""
    exported: dict[Entry, Table] = {}
    for key, value in weights.values.items():
        if isinstance(original := unwrapped(value), Table):
            live = _InDtype(TableCapture(key, model.tables[key], snapshot=False).table(), dtype or original.dtype)
            if len(live.parts) > 1:
                raise CheckpointError(
                    f"The table {key!r} is sharded, and cannot be exported. Save a checkpoint, and give that to "
                    "`tilewright ckpt convert` with a .safetensors target"
                )
            if (first := exported.setdefault(original, live)) is not live and table_difference(first, live):
                raise CheckpointError(
                    f"{key!r} and another table of the model are copies of one, and now differ; "
                    "leave all but one out with skip=[...]"
                )
    return exported


def as_tensors(weights: Mapping[str, Entry]) -> dict[str, Entry]:
    spread: dict[str, Entry] = {}
    for key, entry in weights.items():
        named: Mapping[str, Entry] = entry.tensors(key) if isinstance(entry, Table) else {key: entry}
        if taken := [name for name in named if name in spread]:
            raise CheckpointError(f"{taken[0]!r} is both a weight and a tensor of a hash table")
        spread |= named
    return spread
