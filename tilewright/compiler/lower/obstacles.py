"""Say how an access was lowered, and what kept it from being whole rows of vectors."""

from __future__ import annotations

from tilewright.compiler import elements
from tilewright.compiler.affine import interval, step
from tilewright.compiler.buffers import long_axes
from tilewright.compiler.ir import Operation, Value
from tilewright.compiler.lower.context import Context, Note
from tilewright.compiler.lower.irregular import Access, Guess, likeliest_axis

ROWS, TESTED, GATHERED, SCALAR = "vectors", "tested rows", "tested vectors", "scalar"
_DIVISIONS = ("arith.divsi", "arith.divui", "arith.remsi", "arith.remui")


def note_access(context: Context, op: Operation, access: Access, guess: Guess | None) -> None:
    if access.pointer.axes:
        context.notes.append(Note(op.location, op.name.removeprefix("tt."), *_verdict(context, op, access, guess)))


def note_atomic(context: Context, op: Operation) -> None:
    if long_axes(op.result.type.shape):
        context.notes.append(Note(op.location, "atomic", SCALAR, "a CPU has no atomic operation on a vector"))


def _verdict(context: Context, op: Operation, access: Access, guess: Guess | None) -> tuple[str, str]:
    pointer, mask, shape, element = access
    lanes, size = context.writer.lanes, elements.size(element)
    if guess and shape[guess.rows.axis] >= lanes:
        return (TESTED, _why_unknown(op.operands[0])) if guess.is_bold else (ROWS, "")
    if guess:
        return SCALAR, f"its rows of {shape[guess.rows.axis]} elements are shorter than a vector of {lanes}"
    if (axis := likeliest_axis(context, access)) is None:
        return SCALAR, f"no side of its tile is as long as a vector of {lanes}"
    if (stride := step(pointer, axis)) is None:
        return GATHERED, _why_unknown(op.operands[0])
    if stride != size:
        return GATHERED, f"its elements are {stride // size} apart"
    assert interval(mask, axis, shape[axis]).rest.axes
    return GATHERED, "its mask is more than comparisons such as `offs < n`, joined by `&`"


def _why_unknown(pointer: Value) -> str:
    tiles = [pointer]
    for tile in tiles:
        op = tile.definition
        if op is None:
            loop = tile.block.parent if tile.block else None
            if loop is not None and loop.name == "scf.for" and tile.block is not None:
                tiles += [
                    each for each in loop.operands[2 + tile.block.arguments.index(tile) :][:1] if each not in tiles
                ]
        elif op.name == "tt.load":
            return f"its addresses depend on what is loaded at {op.location}"
        elif op.name in _DIVISIONS:
            return f"its addresses come from `{'//' if 'div' in op.name else '%'}` at {op.location}"
        else:
            tiles += [each for each in op.operands if each.type.shape and each not in tiles]
    return "its stride is not known to be 1"
