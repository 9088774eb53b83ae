"""Functions that are applied to each element: a kernel's own, libdevice's, and inline assembly."""

from __future__ import annotations

import math

from tilewright.compiler import elements
from tilewright.compiler.buffers import flat_offset, long_axes
from tilewright.compiler.elementwise import RULES
from tilewright.compiler.expr import Expr, Tile, binary, const, read, variable
from tilewright.compiler.ir import Operation, unsupported
from tilewright.compiler.lower.context import Context, handles
from tilewright.compiler.lower.control import lower_function


@handles("tt.elementwise_inline_asm")
def _assembly(context: Context, op: Operation) -> None:
    # `gdc_wait` and `gdc_launch_dependents` order launches, which never overlap here.
    if not op.text("asm_string").startswith("griddepcontrol."):
        remedy = "Write it in Triton, or keep it for a GPU under `if tl.target_info.is_cuda():`"
        raise unsupported(op, "inline assembly (tl.inline_asm_elementwise)", remedy)
    context.define(op.result, const(0))


@handles("tt.map_elementwise")
def _map(context: Context, op: Operation) -> None:
    """The function takes `pack` neighbours of each operand, and returns as many for each result."""
    writer, buffers, (blocks,), pack = context.writer, context.buffers, op.regions, op.integer("pack")
    shape, order = op.result.type.shape, long_axes(op.result.type.shape)
    if pack == len(blocks) == 1 and all(inner.name in RULES for inner in blocks[0].operations[:-1]):
        known = dict(zip(blocks[0].arguments, (context.exprs[each] for each in op.operands), strict=True))
        for inner in blocks[0].operations:
            operands = [known.get(each) or context.exprs[each] for each in inner.operands]
            if inner.results:
                known[inner.result] = RULES[inner.name](inner, *operands)
        for result, expr in zip(op.results, operands, strict=True):
            context.exprs[result] = buffers.materialize(Tile(expr, shape)) if expr.axes else expr
        return
    places = [buffers.allocate(elements.register(each.type.element), shape, order) for each in op.results]
    first, count = writer.fresh("n"), math.prod(shape)

    def neighbours(tiles: list[Expr]) -> list[Expr]:
        positions = [binary("add", variable(first, "i32"), each) for each in range(pack)]
        return [read(tile.data, tile.type, position) for tile in tiles for position in positions]

    with buffers.temporary():
        sources = [buffers.copy(tile, order) for tile in context.tiles(op.operands)]
        with writer.block(f"for (i32 {first} = 0; {first} < {count}; {first} += {pack})"):
            for argument, item in zip(blocks[0].arguments, neighbours(sources), strict=True):
                context.define(argument, item)
            results = [context.declare(place.type) for place in neighbours(places)]
            with writer.block():
                lower_function(context, blocks, results)
            for place, item in zip(neighbours(places), results, strict=True):
                writer.write(place, item)
    for result, place in zip(op.results, places, strict=True):
        context.define(result, read(place.data, place.type, flat_offset(shape, order)))
