"""Reductions and scans, with any combiner. As on a GPU, a reduction may combine its elements in any order."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.compiler.buffers import ending_with
from tilewright.compiler.elementwise import RULES
from tilewright.compiler.expr import Expr, Tile, binary, const, index, node, select, substitute, variable
from tilewright.compiler.ir import Block, Operation, Value
from tilewright.compiler.lower.context import Context, handles
from tilewright.compiler.lower.policy import is_costly

# Independent running totals hide the latency of the combiner, and round less than one would.
_CHAINS = 4
_TERMINATORS = ("tt.reduce.return", "tt.scan.return", "scf.yield")


class _Fold:
    """The loops that a reduction and a scan share. The state is a list of C variables, one for each operand."""

    def __init__(self, context: Context, op: Operation) -> None:
        self.context, self.writer = context, context.writer
        self.combiner = op.regions[0][0]
        self.axis, self.shape = op.integer("axis"), op.operands[0].type.shape
        self.exprs = [context.exprs[operand] for operand in op.operands]
        self.axes = frozenset({self.axis}).union(*(expr.axes for expr in self.exprs))
        self.is_pure = all(
            inner.name in RULES or inner.name in ("scf.if", *_TERMINATORS)
            for outer in self.combiner.operations
            for inner in outer.walk()
        )
        self.inner = context.buffers.loop_order(self.shape, self.axes, *self.exprs)[-1]
        self.others = ending_with(sorted(self.axes - {self.axis}), self.inner)
        self.is_wide = self.is_pure and self.shape[self.inner] >= self.writer.lanes

    def hold(self, exprs: Sequence[Expr]) -> list[Expr]:
        """Copy values into new variables."""
        names = [self.writer.fresh("r") for _ in exprs]
        for name, expr in zip(names, exprs, strict=True):
            self.writer.line(f"{self.writer.c_type(expr.type)} {name} = {self.writer.value(expr)};")
        return [variable(name, expr.type, self.axes) for name, expr in zip(names, exprs, strict=True)]

    def new_state(self, vector: bool) -> list[Expr]:
        state = [variable(self.writer.fresh("r"), expr.type, self.axes) for expr in self.exprs]
        for part in state:
            self.writer.line(f"{'v' * vector}{part.type} {part.data} = {{0}};")
        return state

    def assign(self, state: Sequence[Expr], exprs: Sequence[Expr]) -> None:
        for part, value in zip(state, self.hold(exprs), strict=True):
            self.writer.line(f"{part.data} = {value.data};")

    def combine(self, left: Sequence[Expr], right: Sequence[Expr]) -> list[Expr]:
        arguments = dict(zip(self.combiner.arguments, [*left, *right], strict=True))
        if self.is_pure:
            return self._as_expressions(self.combiner, arguments)
        for argument, expr in arguments.items():
            self.context.exprs[argument] = self.context.declare(expr.type, self.writer.scalar(expr))
        with self.context.buffers.temporary():
            self.context.lower(self.combiner.operations[:-1])
        return [self.context.exprs[value] for value in self.combiner.terminator.operands]

    def _as_expressions(self, block: Block, known: dict[Value, Expr]) -> list[Expr]:
        def operands(op: Operation) -> list[Expr]:
            return [known.get(value) or self.context.exprs[value] for value in op.operands]

        for op in block.operations[:-1]:
            if op.name != "scf.if":
                known[op.result] = RULES[op.name](op, *operands(op))
            elif op.results:
                branches = (self._as_expressions(region[0], known) for region in op.regions)
                for result, chosen, otherwise in zip(op.results, *branches, strict=True):
                    known[result] = select(operands(op)[0], chosen, otherwise)
        return operands(block.terminator)


def _fill_in_turn(fold: _Fold, chains: list[list[Expr]], exprs: list[Expr], stride: int, vector: bool) -> None:
    """The operands' code stands once, and the chains take turns by changing places."""
    with fold.writer.loop(fold.axis, fold.shape[fold.axis], vector=vector) as i:
        items = fold.hold(exprs)
        with fold.writer.block(f"if ({i} >= {len(chains) * stride})"):
            fold.assign(items, fold.combine(chains[0], items))
        for chain, following in zip(chains, [*chains[1:], items], strict=True):
            fold.assign(chain, following)


def _fill_side_by_side(fold: _Fold, chains: list[list[Expr]], exprs: list[Expr], stride: int, vector: bool) -> None:
    """Each chain has its own copy of the code. Taking turns would cost more than such short work."""
    writer, i, width = fold.writer, fold.writer.fresh("i"), len(chains) * stride
    for number, chain in enumerate(chains):
        with writer.position(fold.axis, number * stride, vector=vector):
            fold.assign(chain, exprs)
    if width < fold.shape[fold.axis]:
        with writer.block(f"for (i64 {i} = {width}; {i} < {fold.shape[fold.axis]}; {i} += {width})"):
            for number, chain in enumerate(chains):
                with writer.position(fold.axis, f"{i} + {number * stride}", vector=vector):
                    fold.assign(chain, fold.combine(chain, fold.hold(exprs)))


@handles("tt.reduce")
def _reduce(context: Context, op: Operation) -> None:
    fold, writer, buffers = _Fold(context, op), context.writer, context.buffers
    axis, shape = fold.axis, fold.shape
    if shape[axis] == 1:
        _define_without_axis(context, op, fold.exprs)
        return
    across_lanes = fold.is_wide and fold.inner == axis
    stride = writer.lanes if across_lanes else 1
    places = [buffers.allocate(expr.type, shape, fold.others) for expr in fold.exprs]
    with buffers.temporary():
        exprs = [buffers.contiguous_along(Tile(expr, shape), fold.inner) for expr in fold.exprs]
        with writer.nest(shape, fold.others, vector=fold.is_wide and not across_lanes):
            chains = [fold.new_state(fold.is_wide) for _ in range(min(_CHAINS, shape[axis] // stride))]
            is_light = (
                fold.is_wide and len(fold.combiner.operations) <= len(exprs) + 1 and not any(map(is_costly, exprs))
            )
            (_fill_side_by_side if is_light else _fill_in_turn)(fold, chains, exprs, stride, across_lanes)
            with writer.position(axis, 0, vector=across_lanes):
                while len(chains) > 1:
                    chains = [fold.hold(fold.combine(*pair)) for pair in zip(chains[::2], chains[1::2], strict=True)]
                total = chains[0]
                while stride := stride // 2:
                    swapped = [node("swap_lanes", part.type, part, data=stride) for part in total]
                    total = fold.hold(fold.combine(total, swapped))
                for place, part in zip(places, total, strict=True):
                    if across_lanes:
                        writer.line(f"{place.data}[{writer.scalar(place.args[0])}] = {part.data}[0];")
                    else:
                        writer.write(place, part)
    _define_without_axis(context, op, places)


def _define_without_axis(context: Context, op: Operation, totals: list[Expr]) -> None:
    moved = {later: index(later - 1) for later in range(op.integer("axis") + 1, len(op.operands[0].type.shape))}
    for result, total in zip(op.results, totals, strict=True):
        context.define(result, substitute(total, moved))


@handles("tt.scan")
def _scan(context: Context, op: Operation) -> None:
    fold, writer, buffers = _Fold(context, op), context.writer, context.buffers
    axis, shape = fold.axis, fold.shape
    if shape[axis] == 1:
        context.exprs.update(zip(op.results, fold.exprs, strict=True))
        return
    wide = fold.is_wide and fold.inner != axis
    places = [buffers.allocate(expr.type, shape, ending_with(sorted(fold.axes), fold.inner)) for expr in fold.exprs]
    visited = {axis: binary("sub", const(shape[axis] - 1), index(axis))} if op.attributes["reverse"] == "true" else {}
    with buffers.temporary():
        exprs = [buffers.materialize(Tile(expr, shape)) if is_costly(expr) else expr for expr in fold.exprs]
        with writer.nest(shape, fold.others, vector=wide):
            running = fold.new_state(wide)
            with writer.loop(axis, shape[axis]) as i:
                items = fold.hold([substitute(expr, visited) for expr in exprs])
                with writer.block(f"if ({i})"):
                    fold.assign(items, fold.combine(running, items))
                fold.assign(running, items)
                for place, item in zip(places, items, strict=True):
                    writer.write(substitute(place, visited), item)
    for result, place in zip(op.results, places, strict=True):
        context.define(result, place)
