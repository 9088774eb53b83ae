"""Atomic operations, one element at a time, all sequentially consistent."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.compiler import elements
from tilewright.compiler.buffers import long_axes
from tilewright.compiler.expr import TRUE, Expr, binary, select, variable
from tilewright.compiler.ir import Operation
from tilewright.compiler.lower.context import Context, handles
from tilewright.compiler.lower.obstacles import note_atomic

_UPDATES = dict(enumerate("and or xor add add max min umax umin exchange".split(), start=1))


@handles("tt.atomic_rmw")
def _update(context: Context, op: Operation) -> None:
    name, element = _UPDATES[op.integer("atomic_rmw_op")], op.result.type.element
    mask = context.exprs[op.operands[2]] if len(op.operands) > 2 else TRUE

    def updated(old: Expr) -> Expr:
        value = context.exprs[op.operands[1]]
        if name != "exchange":
            value = elements.narrowed(binary(name, elements.from_bits(old, element), value), element)
        return elements.to_bits(value, element)

    _swap_until_unchallenged(context, op, mask, updated)


@handles("tt.atomic_cas")
def _compare_and_swap(context: Context, op: Operation) -> None:
    expected, value = (elements.to_bits(context.exprs[operand], op.result.type.element) for operand in op.operands[1:])
    _swap_until_unchallenged(context, op, TRUE, lambda old: select(binary("eq", old, expected), value, old))


def _swap_until_unchallenged(context: Context, op: Operation, mask: Expr, new_bits: Callable[[Expr], Expr]) -> None:
    writer, shape, element = context.writer, op.result.type.shape, op.result.type.element
    register, bits = elements.register(element), 8 * elements.size(element)
    place = context.buffers.allocate(register, shape)
    note_atomic(context, op)
    with writer.nest(shape, long_axes(shape)):
        seen, address = context.declare("i" + register[1:]), writer.scalar(context.exprs[op.operands[0]])
        with writer.block(f"if ({writer.scalar(mask)})"):
            writer.line(f"{seen.data} = ATOMIC_BITS({seen.type}, {bits}, {address});")
            with writer.block("for (;;)"):
                writer.line(
                    f"if (SWAP_IF_EQUAL({bits}, {address}, {seen.data}, {writer.scalar(new_bits(seen))})) break;"
                )
        writer.write(place, elements.from_bits(variable(seen.data, seen.type, place.axes), element))
    context.define(op.result, place)
