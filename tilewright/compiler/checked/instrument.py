"""Put checks before each memory access in a kernel's IR. The accesses stay, and are lowered as they always are."""

from __future__ import annotations

import math
from typing import NamedTuple

from tilewright.compiler import elements
from tilewright.compiler.checked.flow import Flow
from tilewright.compiler.checked.twins import (
    UNKNOWN_ARGUMENT,
    ExactAddresses,
    Origins,
    argument_number,
    is_pointer,
)
from tilewright.compiler.ir import BARRIERS, Module, Operation, Type, Value, insert
from tilewright.compiler.lower.waiting import is_waiting_loop

# Each access's kind, and the position of its mask if it has one.
_ACCESSES = {
    "tt.load": ("load", 1),
    "tt.store": ("store", 2),
    "tt.atomic_rmw": ("atomic", 2),
    "tt.atomic_cas": ("atomic", 3),
}
_WIDEST_ELEMENT = 8
# Triton's numbers for an update, and for the orders acquire, release and acq_rel.
_EXCHANGE, _ACQUIRING, _RELEASING = 10, (2, 4), (3, 4)


class Usage(NamedTuple):
    """What plain loads and stores may do through one pointer argument."""

    smallest_bytes: int = _WIDEST_ELEMENT
    is_stored: bool = False


class Findings(NamedTuple):
    """`usages` describe the pointer arguments. Programs `signal` through atomics of one element, and may `wait` so."""

    usages: list[Usage]
    signal: bool
    wait: bool


def instrument(module: Module) -> Findings:
    """Changes the module in place."""
    flow = Flow(module)
    accesses = [op for op in flow.operations if op.name in _ACCESSES and elements.is_supported(_element(op))]
    arguments = list(filter(is_pointer, module.entry.regions[0][0].arguments))
    origins, addresses = Origins(flow, arguments), ExactAddresses(flow)
    candidates = {op.operands[0]: origins.candidates(op.operands[0]) for op in accesses}
    wrapping = {pointer: addresses.may_wrap(pointer) for pointer in candidates}
    chosen = origins.build(pointer for pointer, numbers in candidates.items() if len(numbers) > 1)
    exact = addresses.build(pointer for pointer, may_wrap in wrapping.items() if may_wrap)

    for op in [op for op in flow.operations if op.name in BARRIERS]:
        insert(Operation("check.barrier"), op)
    usages, signal = [Usage()] * len(arguments), False
    for op in accesses:
        pointer, (kind, mask_position) = op.operands[0], _ACCESSES[op.name]
        if kind == "atomic" and math.prod(op.result.type.shape) == 1:
            signal = True
            _note_signal(op)
        if op.name == "tt.atomic_rmw" and op.integer("atomic_rmw_op") == _EXCHANGE:
            kind = "exchange"
        mask, numbers = op.operands[mask_position : mask_position + 1], candidates[pointer]
        if len(numbers) > 1:
            origin = chosen[pointer]
        else:
            insert(argument_number(min(numbers), origin := Value(Type("i32"))), op)
        if wrapping[pointer]:
            insert(Operation("check.overflow", [pointer, origin, exact[pointer], *mask], [], {"kind": kind}), op)
        insert(Operation("check.access", [pointer, origin, *mask], [], {"kind": kind}), op)
        if kind == "load" and len(op.operands) == 2:
            _fill_with_poison(op)
        if kind in ("load", "store"):
            for number in range(len(arguments)) if UNKNOWN_ARGUMENT in numbers else numbers:
                smallest, is_stored = usages[number]
                usages[number] = Usage(min(smallest, elements.size(_element(op))), is_stored or kind == "store")
    return Findings(usages, signal, any(is_waiting_loop(op, module) for op in flow.operations))


def _note_signal(atomic: Operation) -> None:
    """A program learns nothing from an atomic whose result it ignores."""
    order = atomic.integer("sem")
    flags = {"releases": order in _RELEASING, "acquires": order in _ACQUIRING and bool(atomic.result.users)}
    insert(Operation("check.signal", attributes={name: str(int(flag)) for name, flag in flags.items()}), atomic)


def _element(access: Operation) -> str:
    return access.operands[0].type.element[1:]


def _fill_with_poison(load: Operation) -> None:
    poison = Value(load.result.type, users=[load])
    insert(Operation("check.poison", [], [poison]), load)
    load.operands.append(poison)
