"""The operations that rewrites/lookahead.py adds."""

from __future__ import annotations

from tilewright.compiler import elements
from tilewright.compiler.affine import contiguous_rows
from tilewright.compiler.buffers import CACHE_LINE
from tilewright.compiler.expr import TRUE
from tilewright.compiler.ir import Operation
from tilewright.compiler.lower.context import Context, handles

# The hardware follows a longer row by itself.
_MOST_BYTES = 512
# No system has smaller pages.
_PAGE_BITS = 12


@handles("cpu.peek")
def _peek(context: Context, op: Operation) -> None:
    wanted, read, was_read = map(context.writer.scalar, [*(context.exprs[value] for value in op.operands), TRUE][:3])
    element = op.result.type.element
    last = f"({wanted} + {elements.size(element) - 1})"
    is_safe = f"{was_read} && !((u64)(({wanted} ^ {read}) | ({last} ^ {read})) >> {_PAGE_BITS})"
    context.define(op.result, context.declare(element, f"LIKELY({is_safe}) ? load_{element}({wanted}) : 0"))


@handles("cpu.prefetch")
def _prefetch(context: Context, op: Operation) -> None:
    """The mask is that of this turn, and tells how long a row is."""
    writer, tile = context.writer, op.operands[0].type
    pointer, mask = [*(context.exprs[value] for value in op.operands), TRUE][:2]
    if (rows := contiguous_rows(pointer, mask, tile.shape, tile.element[1:])) is None:
        return
    size = elements.size(tile.element[1:])
    address, stop = map(writer.scalar, (rows.address, rows.span.stop_if_any))
    row_bytes = tile.shape[rows.axis] * size
    # Offsets are held to the row's last byte. It also lies on one more line if the row does not start on one.
    for offset in range(0, min(row_bytes + CACHE_LINE, _MOST_BYTES), CACHE_LINE):
        writer.line(f"__builtin_prefetch((char *){address} + min_i32({offset}, {stop} * {size} - 1));")
