"""Reads the record of a table or a moment. A malformed one raises ValueError."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tilewright.checkpoint.storage.safetensors_file import are_sizes
from tilewright.checkpoint.tables.entries import ROWS, SHEETS, Facts, Keyed, Part, Table, row_type
from tilewright.checkpoint.tables.rows import Layer, RowType
from tilewright.checkpoint.values import Values

ReadTensor = Callable[[Any], Values]


def read_keyed(name: str, record: dict[str, Any], dtype: torch.dtype, tensor: ReadTensor) -> Keyed:
    width, records = record.get("width"), record["parts"]
    if not (type(width) is int and width > 0 and dtype.is_floating_point and type(records) is list and records):
        raise ValueError(f"the table {name!r} lacks a valid width, dtype or list of parts")
    row = RowType((width,), dtype)
    if "table" not in record:
        return Keyed(row, [None if each is None else _part(name, each, row, tensor) for each in records])
    facts = _facts(name, record["table"])
    return Table(row, [_part(name, each, row, tensor) for each in records], lambda: facts)


def _facts(name: str, record: Any) -> Facts:
    match record:
        case {"seed": str(seed), "steps": steps, "bloom_size": size, "bloom_hashes": hashes}:
            if -(2**63) <= int(seed) < 2**63 and all(are_sizes([each]) for each in (steps, size, hashes)):
                return Facts(int(seed), steps, size, hashes)
    raise ValueError(f"the table {name!r} lacks a valid seed, step count or Bloom filter")


def _part(name: str, record: Any, row: RowType, tensor: ReadTensor) -> Part:
    match record:
        case {"length": length, "sheets": dict(sheets)} if are_sizes([length]) and ROWS in sheets:
            known = (sheet for sheet in SHEETS if sheet in sheets)
            return Part(length, {sheet: _layers(name, sheets[sheet], row_type(sheet, row), tensor) for sheet in known})
    raise ValueError(f"a part of the table {name!r} is missing")


def _layers(name: str, records: Any, row: RowType, tensor: ReadTensor) -> list[Layer]:
    if type(records) is not list or not all(type(record) is dict for record in records):
        raise ValueError(f"the table {name!r} has no list of layers")
    layers = [Layer(*(tensor(record.get(field)) for field in Layer._fields)) for record in records]
    for keys, rows, removed in layers:
        are_keys = all(each.dtype == torch.int64 and len(each.shape) == 1 for each in (keys, removed))
        if not are_keys or (rows.shape, rows.dtype) != ((*keys.shape, *row.shape), row.dtype):
            raise ValueError(f"the keys and rows of the table {name!r} do not fit together")
    return layers
