"""Operations that make, view or rearrange tiles."""

from __future__ import annotations

import math

from tilewright.compiler import elements
from tilewright.compiler.buffers import flat_offset, long_axes
from tilewright.compiler.expr import TRUE, Expr, binary, const, convert, index, read, select, substitute, variable
from tilewright.compiler.ir import Operation
from tilewright.compiler.lower.context import Context, handles


@handles("tt.get_program_id")
def _program_id(context: Context, op: Operation) -> None:
    context.define(op.result, variable("xyz"[op.integer("axis")], "i32"))


@handles("tt.get_num_programs")
def _program_count(context: Context, op: Operation) -> None:
    context.define(op.result, convert(variable(f"launch->grid[{op.integer('axis')}]", "i64"), "i32"))


@handles("tt.make_range")
def _range(context: Context, op: Operation) -> None:
    # No expression depends on an axis of one element, so broadcasting changes nothing.
    position = index(0) if op.result.type.shape[0] > 1 else const(0)
    context.define(op.result, binary("add", position, op.integer("start")))


@handles("tt.splat", "tt.unsplat", "tt.broadcast")
def _same(context: Context, op: Operation) -> None:
    context.define(op.result, context.exprs[op.operands[0]])


@handles("tt.expand_dims")
def _expand(context: Context, op: Operation) -> None:
    source = context.tile(op.operands[0])
    moved = {axis: index(axis + 1) for axis in range(op.integer("axis"), len(source.shape))}
    context.define(op.result, substitute(source.expr, moved))


@handles("tt.trans")
def _transpose(context: Context, op: Operation) -> None:
    moved = {old: index(new) for new, old in enumerate(op.integers("order"))}
    context.define(op.result, substitute(context.exprs[op.operands[0]], moved))


@handles("tt.reshape")
def _reshape(context: Context, op: Operation) -> None:
    source, shape = context.tile(op.operands[0]), op.result.type.shape
    if (indices := _split_axes(source.shape, shape)) is not None:
        context.define(op.result, substitute(source.expr, indices))
    else:
        place = context.buffers.materialize(source, long_axes(source.shape))
        context.define(op.result, read(place.data, place.type, flat_offset(shape, long_axes(shape))))


def _split_axes(old: tuple[int, ...], new: tuple[int, ...]) -> dict[int, Expr] | None:
    """The old indices in terms of the new, unless some axes merge."""
    indices, remaining = {}, long_axes(new)
    for axis in long_axes(old):
        parts: list[int] = []
        while (extent := math.prod(new[part] for part in parts)) < old[axis]:
            parts.append(remaining.pop(0))
        if extent != old[axis]:
            return None
        indices[axis] = flat_offset(new, parts)
    return indices


@handles("tt.join")
def _join(context: Context, op: Operation) -> None:
    first, second = context.tiles(op.operands)
    context.define(op.result, select(binary("eq", index(len(first.shape)), 0), first.expr, second.expr))


@handles("tt.split")
def _split(context: Context, op: Operation) -> None:
    source = context.tile(op.operands[0])
    for half, result in enumerate(op.results):
        context.define(result, substitute(source.expr, {len(source.shape) - 1: const(half)}))


@handles("tt.cat")
def _concatenate(context: Context, op: Operation) -> None:
    halves = context.tiles(op.operands)
    place = context.buffers.allocate(halves[0].expr.type, op.result.type.shape, long_axes(op.result.type.shape))
    for number, half in enumerate(halves):
        offset = binary("add", flat_offset(half.shape, long_axes(half.shape)), number * math.prod(half.shape))
        context.buffers.fill(read(place.data, place.type, offset), half)
    context.define(op.result, place)


@handles("tt.gather")
def _gather(context: Context, op: Operation) -> None:
    (source, indices), axis = context.tiles(op.operands), op.integer("axis")
    unsigned = elements.zero_extended(indices.expr, op.operands[1].type.element)
    # Extents are powers of two, so this keeps any index inside the buffer.
    chosen = binary("and", convert(unsigned, "i32"), source.shape[axis] - 1)
    context.define(op.result, substitute(context.buffers.materialize(source), {axis: chosen}))


@handles("tt.histogram")
def _histogram(context: Context, op: Operation) -> None:
    writer, source, bins = context.writer, context.tile(op.operands[0]), op.result.type.shape
    counted = context.exprs[op.operands[1]] if len(op.operands) > 1 else TRUE
    counts = context.buffers.allocate("i32", bins)
    writer.line(f"__builtin_memset({counts.data}, 0, {bins[0]} * sizeof(i32));")
    with writer.nest(source.shape, long_axes(source.shape)):
        counted = binary("and", counted, binary("ult", source.expr, bins[0]))
        writer.line(f"if ({writer.scalar(counted)}) {counts.data}[{writer.scalar(source.expr)}]++;")
    context.define(op.result, counts)
