"""Put a fault that check.c recorded into words."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.compiler.checked.twins import UNKNOWN_ARGUMENT
from tilewright.compiler.lower.context import Check
from tilewright.runtime.cpu.checked.layout import Fault

_OUT_OF_BOUNDS, _OVERFLOW, _SECOND_STORE, _LOAD_AFTER_STORE, _STORE_AFTER_LOAD, _UNWRITTEN = range(1, 7)
_VERBS = {"load": "loads", "store": "stores", "atomic": "atomically updates", "exchange": "atomically replaces"}


@dataclass(frozen=True)
class Argument:
    name: str
    address: int
    storage: range


@dataclass(frozen=True)
class Report:
    fault: Fault
    checks: Sequence[Check]
    arguments: Sequence[Argument]
    grid: Sequence[int]
    order: np.ndarray

    def describe(self, check: Check) -> tuple[str, str]:
        """What happened, and the line to blame."""
        fault = self.fault
        program, element = self._program(fault.turn), self._element(fault.address)
        access = f"{program} {_VERBS[check.kind]}"
        if fault.kind == _OUT_OF_BOUNDS:
            return f"Out of bounds: {access} {element}, {self._extent()}", check.location
        if fault.kind == _OVERFLOW:
            return f"Address overflow: {access} {element} in place of {self._element(fault.intended)}", check.location
        if fault.kind == _UNWRITTEN:
            return f"Unwritten read: {access} {element}, which nothing has written", check.location
        other, other_line = self._program(fault.other_turn), self.checks[fault.other_site - 1].location
        if fault.kind == _SECOND_STORE:
            return f"Racing stores: {access} {element}, which {other} stores at {other_line}", check.location
        # The load is to blame, whichever happened to run first.
        sides = [(program, check.location), (other, other_line)]
        (loader, load_line), (storer, store_line) = sides if fault.kind == _LOAD_AFTER_STORE else sides[::-1]
        return f"Racing load: {loader} loads {element}, which {storer} stores at {store_line}", load_line

    def _program(self, turn: int) -> str:
        rest, x = divmod(int(self.order[turn - 1]), self.grid[0])
        z, y = divmod(rest, self.grid[1])
        return f"program ({x}, {y}, {z})"

    def _offset(self, address: int) -> int:
        return (address - self.arguments[self.fault.argument].address) // self.fault.size

    def _element(self, address: int) -> str:
        if self.fault.argument == UNKNOWN_ARGUMENT:
            return f"the address {address % 2**64:#x}"
        return f"offset {self._offset(address)} of {self.arguments[self.fault.argument].name}"

    def _extent(self) -> str:
        if self.fault.argument == UNKNOWN_ARGUMENT:
            return "which is in no argument's storage"
        storage = self.arguments[self.fault.argument].storage
        first, last = self._offset(storage.start + self.fault.size - 1), self._offset(storage.stop) - 1
        return f"whose storage holds offsets {first} to {last}" if first <= last else "whose storage holds no element"
