"""Loops in which a program waits for another. A CPU runs only a few programs at once, so the wait may never end."""

from __future__ import annotations

from tilewright.compiler.buffers import long_axes
from tilewright.compiler.expr import bitcast, convert
from tilewright.compiler.ir import Operation, Value
from tilewright.compiler.lower.context import Context

_ATOMICS = ("tt.atomic_rmw", "tt.atomic_cas")
_NEVER_ENDS = (
    "A program waits for another that cannot run until the first ends, as at a barrier over the whole grid. "
    "Split the kernel at that barrier, or launch no more programs than torch.get_num_threads()"
)


def _polls(op: Operation) -> bool:
    return op.name in _ATOMICS or op.attributes.get("isVolatile") == "true"


def is_waiting_loop(op: Operation) -> bool:
    inside = list(op.walk())
    has_tiles = any(long_axes(value.type.shape) for value in op.operands)
    return op.name == "scf.while" and any(map(_polls, inside)) and not has_tiles


class Wait:
    """A turn is idle if it starts with the same values as the last one, and finds the same in memory."""

    def __init__(self, context: Context, loop: Operation) -> None:
        self._context, self._loop = context, loop
        self._digest, self._last, self._idle_turns = (context.declare("i64").data for _ in range(3))

    def see(self, op: Operation) -> None:
        if _polls(op):
            self._add(op.result)

    def start_turn(self, carried: list[Value]) -> None:
        writer, failure = self._context.writer, self._context.failure(self._loop, "deadlock", _NEVER_ENDS)
        for value in carried:
            self._add(value)
        writer.line(f"{self._idle_turns} = {self._digest} == {self._last} ? {self._idle_turns} + 1 : 0;")
        writer.line(f"{self._last} = {self._digest}, {self._digest} = 0;")
        turns = self._idle_turns
        writer.line(f"if ({turns} && {turns} % PATIENCE == 0 && is_deadlocked({turns} == PATIENCE)) {failure}")

    def _add(self, value: Value) -> None:
        writer, tile = self._context.writer, self._context.tile(value)
        with writer.nest(tile.shape, sorted(tile.expr.axes)):
            bits = writer.scalar(convert(bitcast(tile.expr, "i" + tile.expr.type[1:]), "i64"))
            writer.line(f"{self._digest} = {self._digest} * 0x2545f4914f6cdd1d + {bits};")
