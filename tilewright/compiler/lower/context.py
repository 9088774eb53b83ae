"""The state of one kernel's lowering, and the walk over its operations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.compiler import elements
from tilewright.compiler.buffers import Buffers, flat_offset
from tilewright.compiler.elementwise import RULES
from tilewright.compiler.expr import Expr, Tile, variable
from tilewright.compiler.host import InstructionSet
from tilewright.compiler.ir import Module, Operation, Value, unsupported
from tilewright.compiler.lower.policy import Policy, is_lazy
from tilewright.compiler.lower.reuse import dying_buffer, owns_its_buffer
from tilewright.compiler.writer import Writer

Handler = Callable[["Context", Operation], None]
HANDLERS: dict[str, Handler] = {}


def handles(*names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


@dataclass(frozen=True)
class Check:
    kind: str
    message: str
    location: str


@dataclass(frozen=True)
class Note:
    """How an access of a tile was lowered, and why in no better way."""

    location: str
    kind: str
    method: str
    reason: str


@dataclass(frozen=True)
class MainLoop:
    """Of a dot whose steps go to the library several at a time. All but the tables' `pitch` are C."""

    tables: list[list[str]]
    pitch: int
    pending: str
    is_last: str


@dataclass(frozen=True)
class Loan:
    """A tile that is read where it lies. `rows` holds an address for each row, and the rest is C."""

    rows: Tile
    only_row: str | None
    span: tuple[str, str]
    copies: str
    row_bytes: int
    readable_bytes: str


class Context:
    """A kernel that `is_foreign` is not ours, so it may do anything that Triton allows, such as wrap an index."""

    def __init__(self, module: Module, instruction_set: InstructionSet, is_foreign: bool) -> None:
        self.module = module
        self.is_foreign = is_foreign
        self.instruction_set = instruction_set
        self.writer = Writer(instruction_set.lanes)
        self.buffers = Buffers(self.writer)
        self.checks: list[Check] = []
        self.hazards: set[Value] = set()
        # For a store of a foreign kernel, the tiles that are borrowed while it is made.
        self.loans: dict[Operation, list[Loan]] = {}
        self.exprs: dict[Value, Expr] = {}
        self.main_loops: dict[Operation, MainLoop] = {}
        self.policy = Policy()
        self.notes: list[Note] = []
        # For a load, the scalar mask that says whether its rows now lie in a buffer of the program's own.
        self.detours: dict[Operation, Expr] = {}
        # Each is called after every operation, for as long as it is in the list.
        self.watchers: list[Callable[[Operation], None]] = []

    def tile(self, value: Value) -> Tile:
        return Tile(self.exprs[value], value.type.shape)

    def tiles(self, values: Sequence[Value]) -> list[Tile]:
        return [self.tile(value) for value in values]

    def define(self, value: Value, expr: Expr) -> None:
        if not expr.axes and expr.op != "const":
            expr = variable(self.writer.scalar(expr), expr.type)
        elif self.policy.deserves_buffer(value, expr):
            tile, now = Tile(expr, value.type.shape), value.definition
            order = self.buffers.loop_order(tile.shape, expr.axes, expr)
            # The second half of a split has yet to read what the first would overwrite.
            place = self._in_place(value, tile, order, now) if now and is_lazy(now) and len(now.results) == 1 else None
            expr = place or self.buffers.materialize(tile)
        self.exprs[value] = expr

    def declare(self, register: str, initial: str = "0") -> Expr:
        name = self.writer.fresh("v")
        self.writer.line(f"{register} {name} = {initial};")
        return variable(name, register)

    def take(self, value: Value, user: Operation, order: Sequence[int] | None = None) -> Expr:
        """A buffer that holds `value` and that `user` may overwrite."""
        if value.users == [user] and self.is_spare(value, user, order):
            return self.exprs[value]
        tile = self.tile(value)
        place = self._in_place(value, tile, order, user) if order and value.users == [user] else None
        return place or self.buffers.copy(tile, order)

    def _in_place(self, value: Value, tile: Tile, order: Sequence[int], now: Operation) -> Expr | None:
        if len(order) < 2 or tile.shape[order[-1]] < self.writer.lanes or tile.expr.type[0] != "f":
            return None
        if place := dying_buffer(self.exprs, value, tile.expr, flat_offset(tile.shape, order), now):
            self.buffers.fill(place, tile)
        return place

    def is_spare(self, value: Value, user: Operation, order: Sequence[int] | None = None) -> bool:
        """Whether the value has a buffer of its own, in that order, which nothing outside `user` reads."""
        tile, inside = self.tile(value), set(user.walk())
        return (
            owns_its_buffer(value)
            and inside.issuperset(value.users)
            and value.block is user.block
            and tile.expr.op == "read"
            and tile.expr.args[0]
            is flat_offset(tile.shape, self.buffers.layout(tile.shape) if order is None else order)
        )

    def failure(self, op: Operation, kind: str, message: str) -> str:
        """The C statement that ends the launch with this error."""
        self.checks.append(Check(kind, message, op.location))
        return f"return {len(self.checks)};"

    def lower(self, operations: Sequence[Operation]) -> None:
        for op in operations:
            for result in op.results:
                if not elements.is_supported(result.type.element):
                    raise unsupported(op, f"the type {result.type.element} in {op.name}")
            if op.name in HANDLERS:
                HANDLERS[op.name](self, op)
            elif op.name in RULES:
                self.define(op.result, RULES[op.name](op, *(self.exprs[operand] for operand in op.operands)))
            else:
                raise unsupported(op, f"the operation {op.name}")
            for watch in self.watchers:
                watch(op)
