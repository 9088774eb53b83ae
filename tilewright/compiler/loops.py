"""The loop IR. A nest says what to compute at each index of a tile, and is rearranged before it becomes C."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.compiler.affine import step
from tilewright.compiler.expr import Expr, at_start, binary, index, read, reads, rewrite, subexpressions, variable
from tilewright.compiler.writer import MOST_VECTORS, Writer

_LEAVES = ("const", "variable", "index")


@dataclass(frozen=True)
class Nest:
    """Loops over the axes in `order`, outermost first. At each index all values are computed, and then written.

    A place is the expression that reads a buffer.
    """

    shape: tuple[int, ...]
    order: tuple[int, ...]
    places: tuple[Expr, ...]
    values: tuple[Expr, ...]

    @property
    def domain(self) -> list[tuple[int, int]]:
        return [(axis, self.shape[axis]) for axis in self.order]


def write_nests(writer: Writer, nests: Sequence[Nest]) -> None:
    """As if one after the other."""
    for nest in fused(nests, writer.lanes):
        nest = with_dense_axes_merged(nest, writer.lanes)
        # A vector of addresses spans two registers, and C compilers do better with the plain loop.
        is_wide = all(
            place.type != "i64" and step(place.args[0], axis) == 1 for place in nest.places for axis in nest.order[-1:]
        )
        with writer.nest(nest.shape, nest.order, vector=is_wide, is_independent=True):
            for value in nest.values:
                writer.value(value)
            for place, value in zip(nest.places, nest.values, strict=True):
                writer.write(place, value)


def fused(nests: Sequence[Nest], lanes: int) -> list[Nest]:
    """Each nest joins an earlier one with which it shares work, if it may move up to there."""
    done: list[Nest] = []
    for nest in nests:
        if (position := _partner(done, nest, lanes)) is None:
            done.append(nest)
        else:
            first = done[position]
            done[position] = replace(first, places=first.places + nest.places, values=first.values + nest.values)
    return done


def _partner(earlier: Sequence[Nest], nest: Nest, lanes: int) -> int | None:
    for position, other in reversed(list(enumerate(earlier))):
        if _gains_by_fusing(other, nest, lanes) and _may_fuse(other, nest):
            return position
        if _buffers_read(nest, other) or _buffers_read(other, nest):
            break
    return None


def _buffers_read(reader: Nest, written: Nest) -> list[Expr]:
    names = {place.data for place in written.places}
    return [place for place in reads(*reader.values) if place.data in names]


def _may_fuse(first: Nest, second: Nest) -> bool:
    """The second may overwrite only what the first reads at the same index, and may not need the first's results."""
    return not _buffers_read(second, first) and set(_buffers_read(first, second)) <= set(second.places)


def _gains_by_fusing(first: Nest, second: Nest, lanes: int) -> bool:
    is_loop = math.prod(extent for _, extent in first.domain) > MOST_VECTORS * lanes
    if (
        not is_loop
        or first.domain != second.domain
        or (first.places[0].type == "i64") != (second.places[0].type == "i64")
    ):
        return False
    ours, theirs = (
        {part for part in subexpressions(*nest.values) if part.op not in _LEAVES} for nest in (first, second)
    )
    return any(first.order[-1] in part.axes and part.type[0] == "f" for part in ours & theirs)


def with_dense_axes_merged(nest: Nest, lanes: int) -> Nest:
    """Short rows that lie end to end in every buffer are one long row, which fills the lanes."""
    while len(nest.order) > 1 and nest.shape[nest.order[-1]] <= MOST_VECTORS * lanes:
        *rest, outer, inner = nest.order
        length, merged = nest.shape[inner], {}
        for place in reads(*nest.places, *nest.values):
            steps = [step(place.args[0], axis) for axis in (outer, inner)]
            if steps == [length, 1]:
                origin = at_start(at_start(place.args[0], outer), inner)
                merged[place] = read(place.data, place.type, binary("add", origin, index(inner)))
        # Each has a name of its own, or a choice between two would fold away with the indices in its mask.
        blanks = {place: variable(str(number), place.type) for number, place in enumerate(merged)}
        if any({outer, inner} & rewrite(expr, blanks).axes for expr in nest.places + nest.values):
            return nest
        shape = list(nest.shape)
        shape[outer], shape[inner] = 1, nest.shape[outer] * length
        places, values = (tuple(rewrite(expr, merged) for expr in exprs) for exprs in (nest.places, nest.values))
        nest = Nest(tuple(shape), (*rest, inner), places, values)
    return nest
