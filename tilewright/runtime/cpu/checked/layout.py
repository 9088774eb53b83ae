"""The structures of check.c, and which memory of a launch gets a shadow."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence

import torch

from tilewright.compiler.checked.instrument import Usage
from tilewright.runtime.cpu.checked.blanks import blank_of

_NO_SHADOW = -1


def _integers(names: str) -> list[tuple[str, type[ctypes.c_int64]]]:
    return [(name, ctypes.c_int64) for name in names.split()]


class Storage(ctypes.Structure):
    _fields_ = _integers("first stop shadow blank_size blank")


class Shadow(ctypes.Structure):
    _fields_ = _integers("first stop shift marks")


class Fault(ctypes.Structure):
    _fields_ = _integers("kind turn argument address size intended other_turn other_site")


def lay_out(
    tensors: Sequence[torch.Tensor], usages: Sequence[Usage]
) -> tuple[ctypes.Array[Storage], ctypes.Array[Shadow]]:
    """Storages that overlap share a shadow. Memory that the kernel never stores to needs none."""
    spans = [((storage := x.untyped_storage()).data_ptr(), storage.data_ptr() + storage.nbytes()) for x in tensors]
    storages = (Storage * len(spans))(
        *[Storage(*span, _NO_SHADOW, *blank_of(x)) for span, x in zip(spans, tensors, strict=True)]
    )
    shadows: list[Shadow] = []
    for group in _overlapping(spans):
        if any(usages[number].is_stored for number in group):
            first, stop = spans[group[0]][0], max(spans[number][1] for number in group)
            # No element of any view may share a cell with its neighbour.
            cell = math.gcd(*[math.gcd(usages[n].smallest_bytes, tensors[n].data_ptr() - first) for n in group])
            for number in group:
                storages[number].shadow = len(shadows)
            shadows.append(Shadow(first, stop, cell.bit_length() - 1))
    return storages, (Shadow * len(shadows))(*shadows)


def _overlapping(spans: Sequence[tuple[int, int]]) -> list[list[int]]:
    groups: list[list[int]] = []
    end = 0
    for number in sorted(range(len(spans)), key=spans.__getitem__):
        first, stop = spans[number]
        if first >= end:
            groups.append([])
        groups[-1].append(number)
        end = max(end, stop)
    return groups
