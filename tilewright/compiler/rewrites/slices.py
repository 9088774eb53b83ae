"""The operations that a value comes from."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from tilewright.compiler.elementwise import RULES
from tilewright.compiler.ir import Operation, Value

_RESHAPING = {f"tt.{name}" for name in "splat unsplat broadcast expand_dims trans reshape make_range".split()}


def is_arithmetic(op: Operation) -> bool:
    """Whether it has no effect and reads no memory, so that it may move and be copied."""
    return op.name in RULES or op.name in _RESHAPING


def sources(values: Iterable[Value], among: Collection[Operation]) -> list[Operation]:
    """Those of the operations that the values depend on, in their order."""
    candidates, found, pending = set(among), set(), list(values)
    while pending:
        if (op := pending.pop().definition) is not None and op in candidates and op not in found:
            found.add(op)
            pending += op.operands
    return [op for op in among if op in found]
