"""Every case and every peer, and how a user chooses among them."""

from __future__ import annotations

import difflib
import fnmatch
import importlib.util
from collections.abc import Sequence

from tilewright.bench.case import COMPILE, EAGER, BenchError, Case
from tilewright.bench.cases import conv, elementwise, gemm, linear, loss, optim, pool, softmax, train

CASES: list[Case] = [
    case for family in (train, gemm, linear, conv, elementwise, softmax, loss, pool, optim) for case in family.CASES
]
# Each peer, and the module that must be installed for it to run.
PEERS = {EAGER: "torch", COMPILE: "torch"}


def select_cases(patterns: Sequence[str]) -> list[Case]:
    """The cases that any pattern matches, in the registry's order. No pattern means all."""
    for pattern in patterns:
        if not any(_matches(case, pattern) for case in CASES):
            known = dict.fromkeys(name for case in CASES for name in (case.family, case.name))
            similar = difflib.get_close_matches(pattern.lower(), known, n=1)
            hint = f"did you mean {similar[0]}?" if similar else "--list shows them all"
            raise BenchError(f"no case matches {pattern!r}; {hint}")
    return [case for case in CASES if not patterns or any(_matches(case, pattern) for pattern in patterns)]


def _matches(case: Case, pattern: str) -> bool:
    """A pattern is a glob for a whole name or for its first words, the family being the first of all."""
    return any(fnmatch.fnmatchcase(case.name, pattern.lower() + rest) for rest in ("", "-*"))


def select_peers(choice: str) -> list[str]:
    """`choice` is names between commas, `none`, or `all` for every peer that is installed."""
    names = [name.strip().lower() for name in choice.split(",")]
    installed = [name for name, module in PEERS.items() if importlib.util.find_spec(module)]
    if names == ["all"]:
        return installed
    if names == ["none"]:
        return []
    for name in names:
        if name not in PEERS:
            raise BenchError(f"unknown peer {name!r}; use all, none, or some of {', '.join(PEERS)}")
        if name not in installed:
            raise BenchError(f"the peer {name} needs the module {PEERS[name]}, which is not installed")
    return names
