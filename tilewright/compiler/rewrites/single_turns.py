"""A loop such as `for start in range(0, n, BLOCK)` often turns once. Without it, its sums need no buffers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.compiler.ir import Module, Operation, Value, insert, remove


class Limit(NamedTuple):
    """A loop turns once if the kernel's argument of this `position` is from 1 to `most`."""

    position: int
    most: int


def _constant(value: Value) -> int | None:
    op = value.definition
    return op.integer("value") if op is not None and op.name == "arith.constant" else None


def _limit_of(op: Operation, module: Module) -> Limit | None:
    if op.name != "scf.for" or not any(result.type.shape for result in op.results):
        return None
    (start, stop, step, *_), arguments = op.operands, module.entry.regions[0][0].arguments
    if _constant(start) == 0 and stop in arguments and (most := _constant(step) or 0) > 1:
        return Limit(arguments.index(stop), most)
    return None


def limits_of(module: Module) -> list[Limit]:
    return list(dict.fromkeys(limit for op in module.entry.walk() if (limit := _limit_of(op, module))))


def _replace(old: Sequence[Value], new: Sequence[Value]) -> None:
    for before, after in zip(old, new, strict=True):
        for user in before.users:
            user.operands = [after if each is before else each for each in user.operands]
        after.users += before.users


def unwrap_single_turns(module: Module, kept: Sequence[Limit]) -> None:
    """For launches whose arguments keep these limits."""
    for loop in [op for op in module.entry.walk() if _limit_of(op, module) in kept]:
        body = loop.regions[0][0]
        _replace(body.arguments, [loop.operands[0], *loop.operands[3:]])
        _replace(loop.results, body.terminator.operands)
        remove(body.terminator)
        for op in list(body.operations):
            remove(op)
            location = op.location
            insert(op, loop)
            op.location = location
        remove(loop)
