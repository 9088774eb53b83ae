"""Work on any number of tensors of any sizes in one launch, which reads their addresses from a catalog.

A catalog has an entry for each piece of work. Its columns are given in named tuples, and the kernel gets tuples of
the same types that say how to `read` each. Unlike the slots of batches.py, it is copied to the device in each call, so
no CUDA graph can capture it. In return, neither the number of entries nor their sizes make a new kernel.
"""

import functools
import math
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.runtime import settings
from tilewright.runtime.arguments import POINTER_TYPES, SUSPECT_ADDRESSES, address_of
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.reach import set_reach
from tilewright.runtime.spec import ALIGNMENT, Length, Spec
from tilewright.runtime.targets import Target

ASSERTING = {"debug": True, "sanitize_overflow": False}


class Slices(NamedTuple):
    """A column of places in one tensor, in elements from its start."""

    tensor: Tensor
    starts: Sequence[int]


class Extents(list[int]):
    """A column of widths or strides. A compiler is told if all are 1, or all multiples of 8."""


@dataclass(frozen=True)
class Column:
    """`kind` is "integer", "float", "one", or the name of the type that an address points to."""

    position: int
    kind: str
    is_aligned: bool


class Catalog(NamedTuple):
    """`words` has a row for each column, and `count` entries in each row."""

    words: Any
    count: Any


@triton.jit
def read(entry, COLUMN: tl.constexpr):
    if COLUMN.kind == "one":
        value = tl.full((), 1, tl.int64)
    else:
        value = tl.load(entry.words + COLUMN.position * entry.count)
        if COLUMN.kind == "float":
            value = value.to(tl.float64, bitcast=True)
        elif COLUMN.kind == "integer":
            if COLUMN.is_aligned:
                value = value // 8 * 8
        else:
            value = value.to(tl.pointer_type(tl.dtype(COLUMN.kind)))
            if COLUMN.is_aligned:
                value = tl.multiple_of(value, 16)
    return value


@triton.jit
def find_entry(catalog, STARTS: tl.constexpr, place):
    """The last entry that starts at `place` or before it, and by how much. The first starts at 0."""
    entry, choices = catalog.words, tl.cast(catalog.count, tl.int32)
    while choices > 1:
        half = choices // 2
        entry += tl.where(tl.load(entry + half + STARTS.position * catalog.count) <= place, half, 0)
        choices -= half
    found = Catalog(entry, tl.cast(catalog.count, tl.int32))
    return found, place - read(found, STARTS)


def target_of(device: torch.device) -> Target:
    return settings.current.target_for(device)


def starts_of(sizes: Iterable[int]) -> list[int]:
    """Where each of some runs starts if they are laid end to end, and then where the last one ends."""
    return list(accumulate(sizes, initial=0))


def sizes_of(starts: Iterable[int]) -> list[int]:
    """The inverse of `starts_of`."""
    return [stop - start for start, stop in pairwise(starts)]


def usual_width(widths: Sequence[int]) -> int:
    """The one that a launch's tile is chosen for."""
    return sorted(widths)[len(widths) // 2]


def rounded_up(count: int) -> int:
    """Nearby counts share a plan. The spare programs of such a grid fall to the last entry, beyond its end."""
    return int(Length(count))


def make_catalog(groups: Iterable[Any], count: int, device: torch.device) -> tuple[Tensor, list[Any]]:
    """The words, and how to read each group of columns.

    A column is None, one tensor for all entries, `Slices`, or a list of tensors or of numbers. The tensors of a column
    have one dtype, and are on `device`. A list of integers may be longer than `count`.
    """
    packing = _Packing(count, gives_hints=not target_of(device).is_cpu)
    described = [group._make(map(packing.add, group)) for group in groups]
    words = torch.frombuffer(packing.words, dtype=torch.int64)
    if device.type != "cpu":
        words = words.to(device, non_blocking=True)
    set_reach(words, packing.reached)
    return words, described


class _Packing:
    def __init__(self, count: int, gives_hints: bool) -> None:
        self.words, self.reached = array("q"), list[Tensor]()
        self._count, self._gives_hints = count, gives_hints

    def add(self, column: Any) -> Any:
        if column is None:
            return None
        count, form = self._count, type(column)
        position = len(self.words) // count
        if form is Extents:
            if column.count(1) == count:
                return _column(0, "one", False)
            self.words.fromlist(column)
            return _column(position, "integer", self._gives_hints and math.gcd(*column) % 8 == 0)
        if form is Slices:
            tensors, first, size = [column.tensor], column.tensor.data_ptr(), column.tensor.itemsize
            addresses = [first + start * size for start in column.starts[:count]]
        elif form is not list and form is not tuple:
            tensors, addresses = [column], [column.data_ptr()] * count
        elif type(column[0]) is int:
            self.words.extend(column[:count])
            return _column(position, "integer", False)
        elif type(column[0]) is float:
            self.words.frombytes(array("d", column).tobytes())
            return _column(position, "float", False)
        else:
            tensors, addresses = column, list(map(Tensor.data_ptr, column))
        if min(addresses) < SUSPECT_ADDRESSES:
            for tensor in tensors:
                address_of(tensor)
        self.reached += tensors
        self.words.fromlist(addresses)
        dtype = tensors[0].dtype
        # Runs of int64 are ids, which start anywhere. A hint would only make more variants.
        is_aligned = self._gives_hints and dtype != torch.int64 and math.gcd(*addresses) % ALIGNMENT == 0
        return _column(position, dtype, is_aligned)


@functools.cache
def _column(position: int, kind: str | torch.dtype, is_aligned: bool) -> Any:
    """Triton 3.6 passes on only a wrapped constant, and the interpreter never unwraps one. This serves both."""
    name = kind if isinstance(kind, str) else POINTER_TYPES[kind][1:].replace("i", "int")
    wrapped = tl.constexpr(column := Column(position, name, is_aligned))
    vars(wrapped).update(vars(column))
    return wrapped


def launch_over(kernel: Any, groups: dict[str, Any], device: torch.device, **constants: Any) -> None:
    """Calls `kernel(catalog, **groups, **constants)`, with how to read each group of columns.

    The group `C` has the column `first_program`, with one more number than there are entries: the end of the grid.
    """
    starts = groups["C"].first_program
    if starts[-1]:
        words, described = make_catalog(groups.values(), len(starts) - 1, device)
        named = (*zip(groups, described, strict=True), *constants.items())
        _launch(kernel, rounded_up(starts[-1]), words, len(starts) - 1, named)


@planned
def _launch(plan: Plan, kernel: Any, programs: int, words: Spec, count: int, named: Any) -> None:
    plan.launch(kernel, (programs,), catalog=Catalog(words, count), **dict(named))
