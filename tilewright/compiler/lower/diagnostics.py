"""Assertions, printing, and the hints that mean nothing to one thread."""

from __future__ import annotations

from tilewright.compiler import elements
from tilewright.compiler.buffers import long_axes
from tilewright.compiler.expr import const, convert, index
from tilewright.compiler.ir import BARRIERS, Operation
from tilewright.compiler.lower.context import Context, handles


@handles(*BARRIERS, "llvm.intr.assume")
def _ignore(context: Context, op: Operation) -> None:
    pass


@handles("tt.assert")
def _assert(context: Context, op: Operation) -> None:
    writer, condition = context.writer, context.tile(op.operands[0])
    with writer.nest(condition.shape, sorted(condition.expr.axes)):
        writer.line(f"if (!{writer.scalar(condition.expr)}) {context.failure(op, 'assert', op.text('message'))}")


@handles("tt.print")
def _print(context: Context, op: Operation) -> None:
    writer = context.writer
    prefix = '"' + "".join(f"\\{byte:03o}" for byte in op.text("prefix").encode()) + '"'
    if not op.operands:
        writer.line(f'printf("pid (%d, %d, %d)%s\\n", x, y, z, {prefix});')
    for operand, signed in zip(op.operands, op.integers("isSigned"), strict=True):
        expr, shape, element = context.exprs[operand], operand.type.shape, operand.type.element
        if op.attributes["hex"] == "true" or element[0] == "*":
            expr, code = elements.to_bits(expr, element), "0x%lx"
        else:
            code = "%f" if expr.type[0] == "f" else "%ld" if signed and element != "i1" else "%lu"
        if code in ("0x%lx", "%lu") and expr.type == "i32":
            expr = elements.unsigned_to_i64(expr, element)
        with writer.nest(shape, long_axes(shape)):
            position = [index(axis) if extent > 1 else const(0) for axis, extent in enumerate(shape)]
            values = [*map(writer.scalar, position), prefix, writer.scalar(convert(expr, expr.type[0] + "64"))]
            layout = f"pid (%d, %d, %d) idx ({', '.join(['%d'] * len(shape))})%s{code}"
            writer.line(f'printf("{layout}\\n", x, y, z, {", ".join(values)});')
    writer.line("fflush(0);")
