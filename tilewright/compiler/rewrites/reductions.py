"""Reductions of like tiles become one, so that a single loop reads and computes what their terms share."""

from __future__ import annotations

from tilewright.compiler.ir import Block, Operation, insert, remove
from tilewright.compiler.rewrites.slices import is_arithmetic, sources

# Each operand takes several registers for its running totals.
_MOST_OPERANDS = 3


def fuse_reductions(block: Block) -> None:
    kept: list[Operation] = []
    for op in [op for op in block.operations if _is_plain_reduction(op)]:
        if not any(_fuse(earlier, op) for earlier in reversed(kept)):
            kept.append(op)


def _is_plain_reduction(op: Operation) -> bool:
    is_long = op.name == "tt.reduce" and op.operands[0].type.shape[op.integer("axis")] > 1
    return is_long and all(map(is_arithmetic, op.regions[0][0].operations[:-1]))


def _domain(op: Operation) -> tuple[object, ...]:
    return op.operands[0].type.shape, op.integer("axis")


def _fuse(first: Operation, second: Operation) -> bool:
    """Move the second into the first, with the arithmetic between them that it needs."""
    assert first.block is not None
    if _domain(first) != _domain(second) or len(first.operands) + len(second.operands) > _MOST_OPERANDS:
        return False
    operations = first.block.operations
    needed = sources(second.operands, operations[operations.index(first) : operations.index(second)])
    combiner, other = first.regions[0][0], second.regions[0][0]
    # A combiner may read values from outside.
    outside = {value.definition for op in other.operations for value in op.operands if value.block is not other}
    if not all(map(is_arithmetic, needed)) or outside & set(operations[operations.index(first) :]):
        return False
    for op in needed:
        remove(op)
        insert(op, first)
    ours, theirs = len(first.operands), len(second.operands)
    combiner.arguments[ours:ours] = other.arguments[:theirs]
    combiner.arguments += other.arguments[theirs:]
    for argument in other.arguments:
        argument.block = combiner
    for op in other.operations[:-1]:
        remove(op)
        insert(op, combiner.terminator)
    for into, taken in ((combiner.terminator, other.terminator), (first, second)):
        remove(taken)
        into.operands += taken.operands
        for operand in taken.operands:
            operand.users.append(into)
    first.results += second.results
    for result in second.results:
        result.definition = first
    return True
