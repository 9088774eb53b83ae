"""One specialisation of a kernel, compiled for the CPU and ready to run."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
import triton

from tilewright.common.errors import DeadlockError, KernelAssertionError
from tilewright.compiler import frontend
from tilewright.compiler.host import InstructionSet
from tilewright.compiler.ir import Module
from tilewright.compiler.lower import lower_module
from tilewright.compiler.lower.context import Check, Note
from tilewright.compiler.parse import parse_module
from tilewright.compiler.rewrites.single_turns import Limit, limits_of, unwrap_single_turns
from tilewright.runtime.arguments import Slot, Specialization
from tilewright.runtime.cpu import support
from tilewright.runtime.cpu.build import Library, generated, load_library

OUT_OF_MEMORY = -1
# The fields of `launch` in support.h, which the slots follow.
HEADER_WORDS = 7
_LONGEST_STEM = 100


class Blueprint(NamedTuple):
    """What a kernel is compiled from. `make_ir` is called only if nothing is cached for the `identity`.

    The IR's arguments are the `used_slots`. A kernel that `is_foreign` came through `tw.triton`. One with
    `kept_limits` serves only the launches in which those loops turn once.
    """

    name: str
    identity: object
    make_ir: Callable[[], str]
    slots: list[Slot]
    used_slots: list[int]
    is_foreign: bool = False
    fuses_floats: bool = True
    kept_limits: tuple[Limit, ...] = ()

    @classmethod
    def of(cls, kernel: frontend.Kernel, specialization: Specialization) -> Blueprint:
        identity = triton.__version__, frontend.source_hash(kernel), specialization.identity()
        make_ir = functools.partial(frontend.typed_ir, kernel, specialization.signature, specialization.constants)
        return cls(kernel.__name__, identity, make_ir, specialization.slots, specialization.used_slots)

    @property
    def stem(self) -> str:
        """What the names of its files start with."""
        return self.name.encode()[:_LONGEST_STEM].decode(errors="ignore")

    def limits(self) -> list[Limit]:
        found = generated(self.stem, ("limits", self.identity), lambda: limits_of(parse_module(self.make_ir())))
        return [Limit(*each) for each in found]


class CompiledKernel:
    """It is made as C, and can run once it is loaded."""

    _FLAGS: tuple[str, ...] = ()

    def __init__(self, blueprint: Blueprint, instruction_set: InstructionSet) -> None:
        def generate() -> tuple[str, Any]:
            module = parse_module(blueprint.make_ir())
            unwrap_single_turns(module, blueprint.kept_limits)
            prepared = self._prepare(module)
            program = lower_module(module, blueprint.used_slots, instruction_set, blueprint.is_foreign)
            helpers = [pointer for pointer in support.HELPERS if pointer in program.source]
            checks, notes = ([dataclasses.astuple(each) for each in found] for found in (program.checks, program.notes))
            return program.source, [program.arena_bytes, program.exclusive, helpers, checks, notes, prepared]

        self.name = blueprint.name
        identity = type(self).__name__, blueprint.identity, blueprint.kept_limits, instruction_set
        source, facts = generated(blueprint.stem, identity, generate)
        self.arena_bytes, self.exclusive, self._helpers, checks, notes, self._prepared = facts
        # A library points to the helpers of one instruction set, so two sets whose helpers differ must not share it.
        flags = [f"-DLANES={instruction_set.lanes}", f"-DREGISTERS={instruction_set.registers}", *self._FLAGS]
        if "dot_bf16" in self._helpers:
            flags.append(f"-DBFLOAT16={instruction_set.bfloat16}")
        if not blueprint.fuses_floats:
            flags.append("-ffp-contract=off")
        self._library, self._instruction_set = Library(blueprint.stem, source, flags), instruction_set
        self._checks, self.notes = [Check(*check) for check in checks], [Note(*note) for note in notes]
        self.slots = blueprint.slots
        self.pointer_slots = [number for number, slot in enumerate(self.slots) if slot.type.startswith("*")]
        self._pack = struct.Struct(f"<{HEADER_WORDS}q" + "".join(slot.code for slot in self.slots)).pack

    def libraries(self) -> list[Library]:
        return [*support.helpers_to_build(self._helpers, self._instruction_set), self._library]

    def load(self) -> None:
        library = load_library(self._library)
        for pointer in self._helpers:
            support.set_pointer(library, pointer, support.helper_address(pointer, self._instruction_set))
        self.program = support.address_of(library, "program")
        self._link(library, self._prepared)

    def _prepare(self, module: Module) -> Any:
        """Change the IR before it is lowered. The result is cached as JSON, and given to `_link`."""

    def _link(self, library: ctypes.CDLL, prepared: Any) -> None:
        self.run_grid = support.grid_runner()
        support.set_pointer(library, "is_deadlocked", support.address_of(support.grid_library(), "is_deadlocked"))

    def run(self, grid: Sequence[int], slots: Sequence[float], tensors: Sequence[torch.Tensor], threads: int) -> None:
        if failure := self.run_grid(self.packed(grid, slots, threads, self._are_disjoint(tensors))):
            self.fail(failure)

    def fail(self, failure: int) -> NoReturn:
        if failure == OUT_OF_MEMORY:
            raise MemoryError(f"No memory for the {self.arena_bytes:,} bytes of tiles in the kernel {self.name}")
        check = self._checks[failure - 1]
        error = DeadlockError if check.kind == "deadlock" else KernelAssertionError
        raise error(f"{check.message} (in the kernel {self.name}, at {check.location})")

    def packed(self, grid: Sequence[int], slots: Sequence[float], threads: int, disjoint: bool) -> bytes:
        """A `launch` of support.h, and the slots after it."""
        try:
            return self._pack(self.program, self.arena_bytes, threads, disjoint, *grid, *slots)
        except struct.error:
            self._refuse_misfit(slots)
            raise

    def _are_disjoint(self, tensors: Sequence[torch.Tensor]) -> bool:
        """By address, since two storages may share memory, as those made from NumPy or DLPack do."""
        # A pointer that is given as a number could lead anywhere.
        if not self.exclusive or len(tensors) != len(self.pointer_slots):
            return False
        spans = [(start := (storage := x.untyped_storage()).data_ptr(), start + storage.nbytes()) for x in tensors]
        return not any(
            start < spans[one][1] and spans[one][0] < stop and one != other
            for one in map(self.pointer_slots.index, self.exclusive)
            for other, (start, stop) in enumerate(spans)
        )

    def _refuse_misfit(self, values: Sequence[float]) -> None:
        for slot, value in zip(self.slots, values, strict=True):
            try:
                struct.pack("<" + slot.code, value)
            except struct.error:
                raise slot.refusal(value) from None
