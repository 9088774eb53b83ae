"""Which accesses of a kernel the CPU makes as whole rows of vectors, and what keeps the others from it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilewright.common.text import format_table
from tilewright.compiler.lower.obstacles import ROWS
from tilewright.triton.routing import CPU, inspector, setting
from tilewright.triton.switch import enable


@dataclass(frozen=True)
class Access:
    """`location` is `file:line`, and `kind` is load, store or atomic. Only the `method` "vectors" has no `reason`."""

    kernel: str
    location: str
    kind: str
    method: str
    reason: str


@dataclass(frozen=True)
class Explanation:
    accesses: list[Access]

    @property
    def slow(self) -> list[Access]:
        return [access for access in self.accesses if access.method != ROWS]

    def __str__(self) -> str:
        rows = [[each.kernel, each.location, each.kind, each.method, each.reason] for each in self.accesses]
        return format_table(["kernel", "line", "access", "made as", "because"], rows)


def explain(launches: Callable[[], object]) -> Explanation:
    """Call the function, and compile for the CPU each kernel that it launches. None of them is run."""
    found: dict[Access, None] = {}

    def inspect(kernel: Any, arguments: dict[str, Any], compile_only: Callable[[object], Any]) -> Any:
        handle = compile_only(CPU)
        for note in handle.run.as_c().notes:
            found[Access(kernel.__name__, note.location, note.kind, note.method, note.reason)] = None
        return handle

    with enable(), setting(inspector, inspect):
        launches()
    return Explanation(list(found))
