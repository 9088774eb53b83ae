"""Compute a tile in the buffer of one that it reads for the last time, which keeps a loop's tiles in a nearer cache."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tilewright.compiler.expr import Expr, reads
from tilewright.compiler.ir import Operation, Value
from tilewright.compiler.lower.policy import is_lazy

_OWN_THEIR_RESULTS = ("tt.dot", "scf.for", "scf.while", "scf.if")


def owns_its_buffer(value: Value) -> bool:
    owner = value.definition or (value.block.parent if value.block else None)
    return owner is not None and owner.name in _OWN_THEIR_RESULTS


def dying_buffer(exprs: Mapping[Value, Expr], value: Value, expr: Expr, offset: Expr, now: Operation) -> Expr | None:
    """A buffer that `expr`, the tile of `value`, reads only at `offset`, and that nothing reads from then on.

    `now` is being lowered. It defines `value`, or is its only user.
    """
    for source in _sources(value):
        place = exprs[source]
        if (
            source.block is now.block
            and (place.op, place.type, source.type.shape) == ("read", expr.type, value.type.shape)
            and {each for each in reads(expr) if each.data == place.data} == {place}
            and place.args[0] is offset
            and not _is_read_later(exprs, source, value, now)
        ):
            return place
    return None


def _sources(value: Value) -> Iterator[Value]:
    """The values with buffers of their own from which this one is computed lazily."""
    found = [value]
    for each in found:
        if each.definition is not None and is_lazy(each.definition):
            found += [operand for operand in each.definition.operands if operand not in found]
        elif each is not value and owns_its_buffer(each):
            yield each


def _is_read_later(exprs: Mapping[Value, Expr], source: Value, value: Value, now: Operation) -> bool:
    assert now.block is not None
    earlier = now.block.operations[: now.block.operations.index(now)]
    holders = {inner: op for op in earlier for inner in op.walk()}
    readers = [source]
    for reader in readers:
        for user in reader.users:
            if user is now and (reader is value or now is value.definition):
                continue
            if user not in holders:
                return True
            for result in holders[user].results:
                if result not in readers and any(each.data == exprs[source].data for each in reads(exprs[result])):
                    readers.append(result)
    return False
