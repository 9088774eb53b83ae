"""The tiles that tuning may give a choice. Each must be right for every problem that could be given it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from tilewright.runtime.targets import Target

# The tunable part of a tile, by field name.
Fields = dict[str, int]
# Takes the target, then the tunable fields and the rounded problem, both as attributes.
Rule = Callable[[Target, Any, Any], bool]

WARPS = (1, 2, 4, 8, 16)
_DEFAULT_WARPS = 4
_MOST_THREADS = 1024
_MOST_A_THREAD = 64
# A smaller tile could need more programs than a grid has.
_FEWEST_ELEMENTS = 64
_MOST_CPU_ELEMENTS = 16384
# A GPU changes a tile's layout through shared memory. This many float64 fit in that of every card.
_MOST_GPU_ELEMENTS = 4096


@dataclass(frozen=True)
class Space:
    """The legal values of each field, rising, and a rule that they must meet together.

    `fields` starts with the tile's two sides. `gpu_fields` mean nothing to a CPU. Problems share a tuned tile if their
    sizes round up to the same powers of two, except for the parameters named in `exact`.
    """

    fields: Mapping[str, Sequence[int]]
    fits: Rule
    gpu_fields: Mapping[str, Sequence[int]] = field(default_factory=dict)
    exact: Collection[str] = ()

    def values(self, target: Target) -> Mapping[str, Sequence[int]]:
        return self.fields if target.is_cpu else {**self.fields, **self.gpu_fields}

    def fields_of(self, target: Target, tile: Any) -> Fields:
        return {name: getattr(tile, name) for name in self.values(target)}

    def refusal(self, target: Target, fields: Mapping[str, Any], problem: Mapping[str, Any]) -> str | None:
        """Why these fields are not legal, if they are not."""
        values = self.values(target)
        if fields.keys() != values.keys():
            return f"its tile must have the fields {', '.join(values)}"
        for name, legal in values.items():
            # 64.0 equals 64, and 1 equals True, but a kernel would not take one for the other.
            if type(fields[name]) is not type(legal[0]) or fields[name] not in legal:
                listed = f"{legal[0]} to {legal[-1]}" if isinstance(legal, range) else ", ".join(map(str, legal))
                return f"its tile has {name}={fields[name]!r}, and the legal values are {listed}"
        if not self.fits(target, SimpleNamespace(**fields), SimpleNamespace(**problem)):
            return "its tile does not fit this device and problem"
        return None

    def neighbours(self, target: Target, fields: Fields, problem: Mapping[str, Any]) -> list[Fields]:
        """The legal tiles one step away: in one field, or up in one side and down in the other."""
        values = self.values(target)
        # A default need not be legal for all the problems that would share a tuned tile.
        start = {name: _nearest(legal, fields[name]) for name, legal in values.items()}
        steps = {name: list(_steps(legal, start[name])) for name, legal in values.items()}
        moves = [{}, *({name: value} for name in values for value in steps[name])]
        if len(self.fields) > 1:
            first, second, *_ = self.fields
            moves += [
                {first: one, second: other}
                for one in steps[first]
                for other in steps[second]
                if (one > start[first]) != (other > start[second])
            ]
        tiles = (start | move for move in moves)
        return [tile for tile in tiles if tile != fields and not self.refusal(target, tile, problem)]


def _nearest(legal: Sequence[int], value: int) -> int:
    return value if value in legal else min(legal, key=lambda each: abs(each - value))


def _steps(legal: Sequence[int], value: int) -> Iterator[int]:
    """A range is climbed by doubling and halving, since its next number would make no difference."""
    if isinstance(legal, range):
        yield from (each for each in (value * 2, value // 2) if each in legal)
    else:
        place = legal.index(value)
        yield from (legal[each] for each in (place + 1, place - 1) if 0 <= each < len(legal))


def powers(smallest: int, largest: int) -> tuple[int, ...]:
    return tuple(1 << bits for bits in range(smallest.bit_length() - 1, largest.bit_length()))


def holds(target: Target, elements: int, tile: Any, most_on_gpu: int = _MOST_GPU_ELEMENTS) -> bool:
    """The rule for a tile without a dot. On a GPU, every thread has elements of its own, and not too many."""
    if target.is_cpu:
        return _FEWEST_ELEMENTS <= elements <= _MOST_CPU_ELEMENTS
    threads = target.warp_size * getattr(tile, "warps", getattr(tile, "num_warps", _DEFAULT_WARPS))
    most = min(most_on_gpu, threads * _MOST_A_THREAD)
    return threads <= _MOST_THREADS and max(threads, _FEWEST_ELEMENTS) <= elements <= most


def plane(
    sides: Mapping[str, Sequence[int]],
    *,
    warps: str | None = None,
    exact: Collection[str] = (),
    **others: Sequence[int],
) -> Space:
    """The space of a tile that has two sides and no dot. `warps` names the field that counts them."""
    first, second = sides

    def fits(target: Target, tile: Any, problem: Any) -> bool:
        return holds(target, getattr(tile, first) * getattr(tile, second), tile)

    return Space({**sides, **others}, fits, {warps: WARPS} if warps else {}, exact)
