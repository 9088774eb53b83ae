"""Put checks before each memory access in a kernel's IR. The accesses stay, and are lowered as they always are."""

from __future__ import annotations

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

# Each access's kind, and the position of its mask if it has one.
_ACCESSES = {
    "tt.load": ("load", 1),
    "tt.store": ("store", 2),
    "tt.atomic_rmw": ("atomic", 2),
    "tt.atomic_cas": ("atomic", 3),
}
_WIDEST_ELEMENT = 8


class Usage(NamedTuple):
    """What plain loads and stores may do through one pointer argument."""

    smallest_bytes: int = _WIDEST_ELEMENT
    is_stored: bool = False


def instrument(module: Module) -> list[Usage]:
    """Change the module in place, and describe each pointer argument."""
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
    usages = [Usage()] * len(arguments)
    for op in accesses:
        pointer, (kind, mask_position) = op.operands[0], _ACCESSES[op.name]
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
        if kind != "atomic":
            for number in range(len(arguments)) if UNKNOWN_ARGUMENT in numbers else numbers:
                smallest, is_stored = usages[number]
                usages[number] = Usage(min(smallest, elements.size(_element(op))), is_stored or kind == "store")
    return usages


def _element(access: Operation) -> str:
    return access.operands[0].type.element[1:]


def _fill_with_poison(load: Operation) -> None:
    poison = Value(load.result.type, users=[load])
    insert(Operation("check.poison", [], [poison]), load)
    load.operands.append(poison)
