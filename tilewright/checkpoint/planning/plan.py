"""What a load would do, and what it did."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tilewright.common.text import format_table


class Row(NamedTuple):
    """One key. `lines` are those of rules.

    `action` is load, tied, keep, skip, missing, unexpected, drop, refused, or hook: a module's code deals with it.
    """

    key: str
    action: str
    layout: str = ""
    sources: tuple[str, ...] = ()
    lines: tuple[int, ...] = ()


@dataclass
class Plan:
    """A load is refused if there are `problems`. Printing a plan gives a table of its `rows`, then the problems.

    `fresh` are the parameters whose optimizer state starts anew. `on_meta` are the tensors that get no memory.
    """

    rows: list[Row] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    fresh: list[str] = field(default_factory=list)
    on_meta: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    # The optimizer state that each key gets.
    state: dict[str, list[str]] = field(default_factory=dict)

    def __str__(self) -> str:
        states = dict.fromkeys(self.fresh, "fresh") | {key: ", ".join(names) for key, names in self.state.items()}
        headings = ["key", "action", "tensor", "from", "rule lines", "optimizer state"]
        rows = [
            (row.key, row.action, row.layout, _listed(row.sources), _listed(row.lines), states.get(row.key, ""))
            for row in self.rows
        ]
        columns = len(headings) if states else len(headings) - 1
        table = format_table(headings[:columns], [row[:columns] for row in rows])
        return "\n".join([table, *(f"problem: {problem}" for problem in self.problems)])

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True)
class Report:
    """`extra` is what was saved as such, or an empty dict. The lists are as in `Plan`."""

    extra: Any
    missing: list[str]
    unexpected: list[str]
    fresh: list[str]
    on_meta: list[str]


# A test that needs stored values, and so waits until a load. It returns the problem, if there is one.
Deferred = Callable[[], str | None]


def _listed(items: tuple[object, ...]) -> str:
    return ", ".join(map(str, items if len(items) <= 4 else (items[0], "...", items[-1])))
