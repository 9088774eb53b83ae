"""A loop that finds a row through an index asks for the row of a later turn, which no hardware could guess.

The address is computed again for that turn, which may never come. So its indices are read by `cpu.peek`, which gives
zero unless they lie on a page that this turn has just read. A wrong address costs nothing but the prefetch.
"""

from __future__ import annotations

import math

from tilewright.compiler import elements
from tilewright.compiler.ir import Operation, Value, insert
from tilewright.compiler.rewrites.slices import is_arithmetic, sources

# In bytes: about as much as memory delivers while one miss is waited for.
_IN_FLIGHT = 4096
_NEAREST, _FARTHEST = 4, 16
_SHORTEST_ROW = 4


def prefetch_looked_up_rows(loop: Operation) -> None:
    body = loop.regions[0][0]
    counter, *carried = body.arguments
    # By pointer, so that a row that is read and then written is asked for once.
    found: dict[Value, tuple[Operation, list[Operation]]] = {}
    for access in filter(_is_one_row, body.operations):
        needed = sources(access.operands[:1], body.operations)
        indices = [op for op in needed if not is_arithmetic(op)]
        inputs = {value for op in needed for value in op.operands}
        if indices and all(map(_is_one_index, indices)) and counter in inputs and not inputs.intersection(carried):
            found.setdefault(access.operands[0], (access, needed))
    if not found:
        return
    turn_bytes = sum(math.prod(row.type.shape) * elements.size(row.type.element[1:]) for row in found)
    turns = min(max(_IN_FLIGHT // turn_bytes, _NEAREST), _FARTHEST)
    start = body.operations[0]
    count = _add(Operation("arith.constant", [], [Value(counter.type)], {"value": str(turns)}), start)
    distance = _add(Operation("arith.muli", [count, loop.operands[2]], [Value(counter.type)]), start)
    later = {counter: _add(Operation("arith.addi", [counter, distance], [Value(counter.type)]), start)}
    for access, needed in found.values():
        for op in needed:
            if op.result not in later:
                later[op.result] = _add(_for_later_turn(op, later), access)
        mask = access.operands[1:2] if access.name == "tt.load" else access.operands[2:]
        insert(Operation("cpu.prefetch", [later[access.operands[0]], *mask]), access)


def _add(op: Operation, before: Operation) -> Value:
    insert(op, before)
    return op.result


def _for_later_turn(op: Operation, later: dict[Value, Value]) -> Operation:
    operands, results = [later.get(value, value) for value in op.operands], [Value(op.result.type)]
    if op.name == "tt.load":
        return Operation("cpu.peek", [operands[0], *op.operands[:2]], results)
    return Operation(op.name, operands, results, op.attributes)


def _is_one_row(op: Operation) -> bool:
    if op.name not in ("tt.load", "tt.store") or not elements.is_supported(op.operands[0].type.element[1:]):
        return False
    shape = op.operands[0].type.shape
    return math.prod(shape) == max(shape, default=1) >= _SHORTEST_ROW


def _is_one_index(op: Operation) -> bool:
    return op.name == "tt.load" and math.prod(op.result.type.shape) == 1 and op.result.type.element in ("i32", "i64")
