"""Loops, branches, calls and early returns."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.compiler import elements
from tilewright.compiler.buffers import long_axes
from tilewright.compiler.elementwise import RULES
from tilewright.compiler.expr import Expr, Tile, binary, reads
from tilewright.compiler.ir import Block, Operation, Value, unsupported
from tilewright.compiler.lower import dot
from tilewright.compiler.lower.context import Context, handles
from tilewright.compiler.lower.waiting import Wait


def _new_places(context: Context, values: Sequence[Value]) -> list[Expr]:
    """A C variable for each scalar, and a buffer for each tile."""
    places = []
    for value in values:
        register, shape = elements.register(value.type.element), value.type.shape
        places.append(context.buffers.allocate(register, shape) if long_axes(shape) else context.declare(register))
    return places


def _initial_place(context: Context, value: Value, user: Operation) -> Expr:
    if long_axes(value.type.shape):
        return context.take(value, user)
    return context.declare(context.exprs[value].type, context.writer.scalar(context.exprs[value]))


def _bind(context: Context, values: Sequence[Value], exprs: Sequence[Expr]) -> None:
    context.exprs.update(zip(values, exprs, strict=True))


def _assign(context: Context, places: Sequence[Expr], tiles: Sequence[Tile]) -> None:
    """Set all places at once: each new value is computed from the old contents of every place."""
    writer, buffers = context.writer, context.buffers
    changed = {place: tile for place, tile in zip(places, tiles, strict=True) if tile.expr is not place}
    scalars = {
        place: context.declare(place.type, writer.scalar(changed.pop(place).expr))
        for place in list(changed)
        if place.op == "variable"
    }
    with buffers.temporary():
        in_turn = []
        while changed:
            if (ready := next((place for place in changed if _may_overwrite(place, changed)), None)) is not None:
                in_turn.append((ready, changed.pop(ready)))
                continue
            targets = {place.data for place in changed}
            blocked = next(p for p, tile in changed.items() if any(r.data in targets for r in reads(tile.expr)))
            changed[blocked] = Tile(buffers.copy(changed[blocked]), changed[blocked].shape)
        buffers.fill_in_turn(in_turn)
    for place, value in scalars.items():
        writer.line(f"{place.data} = {value.data};")


def _may_overwrite(place: Expr, pending: dict[Expr, Tile]) -> bool:
    return all(
        source.data != place.data or (target is place and source is place)
        for target, tile in pending.items()
        for source in reads(tile.expr)
    )


def _is_uniform(value: Value) -> bool:
    sources = [value]
    for source in sources:
        op = source.definition
        if op is None or not (op.name == "tt.splat" or op.name in RULES):
            return False
        if op.name != "tt.splat":
            sources += [operand for operand in op.operands if operand not in sources]
    return True


def _uniform_steps(carried: Value, yielded: Value) -> list[Operation] | None:
    """The additions that lead from a loop's tile to its next value, if each moves all elements alike."""
    if not long_axes(carried.type.shape) or elements.bits(carried.type.element) < 32:
        return None
    steps = []
    while yielded is not carried:
        op = yielded.definition
        if op is None or op.name not in ("tt.addptr", "arith.addi", "arith.subi") or not _is_uniform(op.operands[1]):
            return None
        steps.append(op)
        yielded = op.operands[0]
    return steps


@handles("scf.for")
def _for(context: Context, op: Operation) -> None:
    """A tile that only moves is carried as its first value plus a scalar, which keeps its addresses affine."""
    writer, body = context.writer, op.regions[0][0]
    (induction, *carried), yielded = body.arguments, body.terminator.operands
    moves = [_uniform_steps(argument, value) for argument, value in zip(carried, yielded, strict=True)]
    places, current = [], []
    for initial, steps in zip(op.operands[3:], moves, strict=True):
        place = _initial_place(context, initial, op) if steps is None else context.declare(context.exprs[initial].type)
        places.append(place)
        current.append(place if steps is None else binary("add", context.exprs[initial], place))
    start, stop, stride = (writer.scalar(context.exprs[bound]) for bound in op.operands[:3])
    counter = writer.fresh("n")
    dot.start_loop(context, op, f"{counter} + {stride} >= {stop}")
    with (
        context.buffers.temporary(),
        writer.block(f"for (i64 {counter} = {start}; {counter} < {stop}; {counter} += {stride})"),
    ):
        _bind(context, body.arguments, [context.declare(elements.register(induction.type.element), counter), *current])
        context.lower(body.operations[:-1])
        following = context.tiles(yielded)
        for slot, steps in enumerate(moves):
            if steps is not None:
                offset = places[slot]
                for move in steps:
                    offset = RULES[move.name](move, offset, context.exprs[move.operands[1]])
                following[slot] = Tile(offset)
        _assign(context, places, following)
    _bind(context, op.results, current)


@handles("scf.while")
def _while(context: Context, op: Operation) -> None:
    writer, (test,), (body,) = context.writer, *op.regions
    entering = [_initial_place(context, initial, op) for initial in op.operands]
    leaving = _new_places(context, op.results)
    wait = Wait(context, op) if context.is_foreign else None
    watchers = context.watchers
    context.watchers = [*watchers, wait.see] if wait else watchers
    with context.buffers.temporary(), writer.block("for (;;)"):
        with writer.block():
            _bind(context, test.arguments, entering)
            if wait:
                wait.start_turn(test.arguments)
            context.lower(test.operations[:-1])
            condition, *passed = context.tiles(test.terminator.operands)
            _assign(context, leaving, passed)
            writer.line(f"if (!{writer.scalar(condition.expr)}) break;")
        _bind(context, body.arguments, leaving)
        context.lower(body.operations[:-1])
        _assign(context, entering, context.tiles(body.terminator.operands))
    context.watchers = watchers
    _bind(context, op.results, leaving)


@handles("scf.if")
def _if(context: Context, op: Operation) -> None:
    """A tile that one branch passes on as it is keeps its buffer, so that this branch copies nothing."""
    places: list[Expr] = []
    for slot, result in enumerate(op.results):
        passed = (region[0].terminator.operands[slot] for region in op.regions)
        spare = (context.exprs[each] for each in passed if each.block is op.block and context.is_spare(each, op))
        places.append(
            next((place for place in spare if place not in places), None) or _new_places(context, [result])[0]
        )
    headers = f"if ({context.writer.scalar(context.exprs[op.operands[0]])})", "else"
    for header, region in zip(headers, op.regions, strict=True):
        for block in region:
            with context.buffers.temporary(), context.writer.block(header):
                context.lower(block.operations[:-1])
                _assign(context, places, context.tiles(block.terminator.operands))
    _bind(context, op.results, places)


@handles("tt.call")
def _call(context: Context, op: Operation) -> None:
    body = context.module.functions[op.symbol("callee")].regions[0]
    places = _new_places(context, op.results)
    _bind(context, body[0].arguments, [context.exprs[operand] for operand in op.operands])
    with context.buffers.temporary(), context.writer.block():
        lower_function(context, body, places)
    _bind(context, op.results, places)


def lower_function(context: Context, blocks: list[Block], results: Sequence[Expr]) -> None:
    """Write a function's body in line. Its arguments are already bound."""
    writer = context.writer
    end, labels = writer.fresh("end"), {block: writer.fresh("block") for block in blocks}
    places = {block: _new_places(context, block.arguments) for block in blocks[1:]}

    def jump(header: str, target: Block, values: Sequence[Value]) -> None:
        with writer.block(header):
            _assign(context, places[target], context.tiles(values))
            writer.line(f"goto {labels[target]};")

    for block in blocks:
        if block in places:
            writer.line(f"{labels[block]}:;")
            writer.forget()
            _bind(context, block.arguments, places[block])
        context.lower(block.operations[:-1])
        last = block.terminator
        if last.name in ("tt.return", "tt.map_elementwise.return"):
            _assign(context, results, context.tiles(last.operands))
            writer.line(f"goto {end};")
        elif last.name == "cf.br":
            jump("", last.successors[0], last.operands)
        elif last.name == "cf.cond_br":
            split = 1 + len(last.successors[0].arguments)
            jump(f"if ({writer.scalar(context.exprs[last.operands[0]])})", last.successors[0], last.operands[1:split])
            jump("else", last.successors[1], last.operands[split:])
        else:
            raise unsupported(last, f"the operation {last.name}")
    writer.line(f"{end}:;")
