"""Keeps a foreign kernel's borrowed loads safe from a store that leaves its own argument.

Such a kernel may reach one tensor from another, by adding the distance between them to a pointer.
"""

from __future__ import annotations

from tilewright.compiler import elements
from tilewright.compiler.buffers import long_axes
from tilewright.compiler.ir import Operation
from tilewright.compiler.lower.context import Context
from tilewright.compiler.lower.irregular import Access


def span_of(context: Context, access: Access) -> tuple[str, str]:
    """C for two addresses between which it lies. One without rows may lie anywhere."""
    writer, size = context.writer, elements.size(access.element)
    if not long_axes(access.shape):
        return (address := writer.scalar(access.pointer)), f"{address} + {size}"
    if not (rows := access.rows()):
        return "0", "__INT64_MAX__"
    low, high = context.declare("i64", "__INT64_MAX__").data, context.declare("i64").data
    with writer.nest(access.shape, [axis for axis in long_axes(access.shape) if axis != rows.axis]):
        address, start, stop = map(writer.scalar, (rows.address, rows.span.start, rows.span.stop))
        first, end = f"{address} + {start} * {size}", f"{address} + {stop} * {size}"
        with writer.block(f"if ({start} < {stop})"):
            writer.line(f"{low} = {first} < {low} ? {first} : {low};")
            writer.line(f"{high} = {end} > {high} ? {end} : {high};")
    return low, high


def end_loans(context: Context, store: Operation, access: Access, goes_elsewhere: str = "0") -> None:
    """Copy the rows of the tiles that the store may overwrite."""
    if not (loans := context.loans.pop(store, None)):
        return
    writer, (low, high) = context.writer, span_of(context, access)
    for loan in loans:
        with writer.block(f"if (UNLIKELY({goes_elsewhere} || ({low} < {loan.span[1]} && {loan.span[0]} < {high})))"):
            with writer.nest(loan.rows.shape, sorted(loan.rows.expr.axes)):
                number = writer.scalar(loan.rows.expr.args[0])
                row, copy = f"{loan.rows.expr.data}[{number}]", f"(i64){loan.copies} + {number} * {loan.row_bytes}"
                with writer.block(f"if ({row} != {copy})"):
                    writer.line(f"__builtin_memcpy((char *)({copy}), (char *){row}, {loan.readable_bytes});")
                    writer.line(f"{row} = {copy};")
                if loan.only_row:
                    writer.line(f"{loan.only_row} = {row};")
    writer.forget()
