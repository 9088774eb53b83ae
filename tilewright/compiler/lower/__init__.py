"""Turn a kernel's typed IR into C. Each module here registers the handlers of one kind of operation."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.compiler import elements
from tilewright.compiler.expr import convert, variable
from tilewright.compiler.host import InstructionSet
from tilewright.compiler.ir import Module
from tilewright.compiler.lower import (  # noqa: F401
    access,
    atomics,
    checks,
    control,
    diagnostics,
    dot,
    lookahead,
    mapping,
    reduce,
    scaled,
    shapes,
)
from tilewright.compiler.lower.context import Check, Context, Note
from tilewright.compiler.rewrites import rewrite_module


@dataclass(frozen=True)
class Program:
    """C source of the function `program`, which returns n when `checks[n - 1]` fails.

    `launch->disjoint` must say whether the tensors in the slots `exclusive` share memory with no other.
    """

    source: str
    arena_bytes: int
    checks: list[Check]
    exclusive: list[int]
    notes: list[Note]


def lower_module(module: Module, slots: list[int], instruction_set: InstructionSet, is_foreign: bool) -> Program:
    rewrite_module(module, is_foreign)
    context = Context(module, instruction_set, is_foreign)
    body = module.entry.regions[0]
    for slot, argument in zip(slots, body[0].arguments, strict=True):
        element = argument.type.element
        register = elements.register(element)
        wide = register[0] + "64"
        passed = variable(f"ARGUMENT({wide}, {slot})", wide)
        context.define(argument, elements.narrowed(convert(passed, register), element))
    dot.start_program(context)
    control.lower_function(context, body, [])
    calls_libdevice = any(op.name == "tt.extern_elementwise" for op in module.walk())
    headers = ["libdevice"] * calls_libdevice + ["kernel"] + ["gather"] * is_foreign
    source = "".join(f'#include "{header}.h"\n' for header in headers) + (
        "i32 program(const launch *launch, char *arena, i32 x, i32 y, i32 z) {\n"
        f"{context.writer.text()}\nreturn 0;\n}}\n"
    )
    exclusive = [slot for slot, argument in zip(slots, body[0].arguments, strict=True) if argument in context.hazards]
    return Program(source, context.buffers.arena_bytes, context.checks, exclusive, context.notes)
