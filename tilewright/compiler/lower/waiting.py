"""Loops in which a program waits for another. A CPU runs only a few programs at once, so the wait may never end."""

from __future__ import annotations

from tilewright.compiler.expr import bitcast, convert
from tilewright.compiler.ir import BARRIERS, Module, Operation, Value
from tilewright.compiler.lower.context import Context

FORGET_MEMORY = '__asm__ volatile("" ::: "memory");'
_CALM_TURNS = 1000
_ATOMICS = ("tt.atomic_rmw", "tt.atomic_cas")
_NEVER_ENDS = (
    "A program waits for another that cannot run until the first ends, as at a barrier over the whole grid. "
    "Split the kernel at that barrier, "
    "or launch no more programs than torch.get_num_threads(), or than one in a forked process"
)


def _polls(op: Operation, module: Module) -> bool:
    if op.name == "tt.call":
        return any(_polls(inner, module) for inner in module.functions[op.symbol("callee")].walk())
    return op.name in (*_ATOMICS, *BARRIERS) or op.is_volatile


def is_waiting_loop(op: Operation, module: Module) -> bool:
    return op.name == "scf.while" and any(_polls(inner, module) for inner in op.walk())


class Wait:
    """A turn is idle if it starts with the same values as the last one, and finds the same in memory.

    Tiles take long to compare, so they are looked at only when the scalars have been the same for a while.
    """

    def __init__(self, context: Context, loop: Operation) -> None:
        self._context, self._loop = context, loop
        self._scalars, self._last_scalars, self._tiles, self._last_tiles, self._calm_turns, self._idle_turns = (
            context.declare("i64").data for _ in range(6)
        )

    def see(self, op: Operation) -> None:
        if op.name == "tt.load" and self._context.exprs[op.result].op == "global":
            # Only a dot can read it, so it counts as changed.
            self._context.writer.line(f"{self._idle_turns} = 0;")
        elif op.name in ("tt.load", *_ATOMICS):
            self._add(op.result)

    def start_turn(self, carried: list[Value]) -> None:
        writer, failure = self._context.writer, self._context.failure(self._loop, "deadlock", _NEVER_ENDS)
        for value in carried:
            self._add(value)
        calm, turns = self._calm_turns, self._idle_turns
        writer.line(FORGET_MEMORY)
        writer.line(f"{calm} = {self._scalars} == {self._last_scalars} ? {calm} + 1 : 0;")
        writer.line(f"{turns} = {calm} > {_CALM_TURNS} && {self._tiles} == {self._last_tiles} ? {turns} + 1 : 0;")
        for digest, last in ((self._scalars, self._last_scalars), (self._tiles, self._last_tiles)):
            writer.line(f"{last} = {digest}, {digest} = 0;")
        writer.line(f"if ({turns} && {turns} % PATIENCE == 0 && is_deadlocked({turns} == PATIENCE)) {failure}")

    def _add(self, value: Value) -> None:
        writer, tile = self._context.writer, self._context.tile(value)
        digest, header = (
            (self._tiles, f"if ({self._calm_turns} >= {_CALM_TURNS})") if tile.expr.axes else (self._scalars, "")
        )
        with writer.block(header), writer.nest(tile.shape, sorted(tile.expr.axes)):
            bits = writer.scalar(convert(bitcast(tile.expr, "i" + tile.expr.type[1:]), "i64"))
            writer.line(f"{digest} = {digest} * 0x2545f4914f6cdd1d + {bits};")
