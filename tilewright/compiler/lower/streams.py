"""Which accesses walk through memory in order, so that what lies just past them is worth fetching early."""

from __future__ import annotations

import math

from tilewright.compiler import elements
from tilewright.compiler.expr import Expr, binary, const, substitute
from tilewright.compiler.ir import Operation, Value
from tilewright.compiler.lower.context import Context

# In bytes. A smaller tile says little of what comes next, and a larger one is a block of a matrix.
_SMALLEST_STREAM, _LARGEST_STREAM = 512, 32768
_PAGE, _NEAREST = 4096, 256
# A whole number of pixels for most counts of channels, so that a program fetches the channels that it will read.
# It also spans the two lines of an image that a strided window skips.
_MANY_PIXELS = 60 * 1024


def distance_ahead(context: Context, access: Operation, row_address: Expr, along: int) -> str:
    """C for the bytes by which prefetches should run ahead of the access, or nothing if they would not help."""
    is_load = access.name == "tt.load"
    tile = (access.result if is_load else access.operands[1]).type
    item = elements.size(tile.element)
    size, row = math.prod(tile.shape) * item, tile.shape[along] * item
    is_block = size > max(row, _LARGEST_STREAM)
    if size < _SMALLEST_STREAM or (is_block and is_load) or _may_be_looked_up(access.operands[0]):
        return ""
    if not row_address.axes:
        return _last_stride(context, row_address) if context.is_foreign else str(_PAGE)
    origin = dict.fromkeys(row_address.axes, const(0))
    first, second = (substitute(row_address, origin | {max(origin): const(number)}) for number in (0, 1))
    pitch = context.writer.scalar(binary("sub", second, first))
    # A block asks for its own next rows. A small tile asks for the one below, or beside if its rows lie apart.
    below = f"max_i64({_PAGE}, {pitch} * {size // row})"
    ahead = (
        f"{pitch} * {-(-_PAGE // row)}" if is_block else f"(u64){pitch} <= {4 * row} ? {below} : {max(row, _NEAREST)}"
    )
    return str(context.declare("i64", ahead).data)


def _last_stride(context: Context, address: Expr) -> str:
    """A program that takes rows in turn with others skips theirs, as far each time."""
    writer, last = context.writer, context.writer.declare_for_program("i64")
    stride = context.declare("i64", f"{last} ? max_i64({writer.scalar(address)} - {last}, {_PAGE}) : {_PAGE}")
    writer.line(f"{last} = {writer.scalar(address)};")
    return str(stride.data)


def distance_for_registers(access: Operation) -> str:
    """A tile that is kept in registers is one of many that lie side by side."""
    return "" if _may_be_looked_up(access.operands[0]) else str(_MANY_PIXELS)


def _may_be_looked_up(pointer: Value) -> bool:
    """Rows that are found through an index lie anywhere, and their neighbours would only waste bandwidth."""
    sources = [pointer]
    for value in sources:
        if (op := value.definition) is not None:
            if op.name == "tt.load" or op.regions or op.name.startswith(("tt.atomic", "tt.call")):
                return True
            sources += [operand for operand in op.operands if operand not in sources]
        elif value.block is not None and (owner := value.block.parent) is not None and owner.name != "tt.func":
            if owner.name != "scf.for" or value is not value.block.arguments[0]:
                return True
    return False
