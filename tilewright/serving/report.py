"""Which calls were served, and which were handed back."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from tilewright.common.text import format_table

# Calls by operator and reason. A served call has no reason.
Calls = Counter[tuple[str, str | None]]


@dataclass(frozen=True, repr=False)
class Report:
    """`served` counts calls by ATen's name for the operator, and `handed_back` by that name and the reason."""

    served: dict[str, int]
    handed_back: dict[tuple[str, str], int]

    @classmethod
    def of(cls, calls: Calls) -> Report:
        in_order = calls.most_common()
        return cls(
            {name: count for (name, reason), count in in_order if reason is None},
            {(name, reason): count for (name, reason), count in in_order if reason is not None},
        )

    def __repr__(self) -> str:
        rows = [("served", name, f"{count:,}", "") for name, count in self.served.items()]
        rows += [("handed back", name, f"{count:,}", reason) for (name, reason), count in self.handed_back.items()]
        served, handed_back = sum(self.served.values()), sum(self.handed_back.values())
        table = format_table(("status", "operator", "calls", "reason"), rows)
        return f"{table}\nServed: {served:,} of {served + handed_back:,} calls"
