"""One specialisation of a kernel, compiled for the CPU and ready to run."""

from __future__ import annotations

import ctypes
import dataclasses
import struct
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import triton

from tilewright.common.errors import KernelAssertionError
from tilewright.compiler import frontend
from tilewright.compiler.host import InstructionSet
from tilewright.compiler.ir import Module
from tilewright.compiler.lower import lower_module
from tilewright.compiler.lower.context import Check
from tilewright.compiler.parse import parse_module
from tilewright.runtime.arguments import Specialization
from tilewright.runtime.cpu import support
from tilewright.runtime.cpu.build import Library, generated, load_library

OUT_OF_MEMORY = -1
# The fields of `launch` in support.h, which the slots follow.
HEADER_WORDS = 7


class CompiledKernel:
    """It is made as C, and can run once it is loaded."""

    _FLAGS: tuple[str, ...] = ()

    def __init__(
        self, kernel: frontend.Kernel, specialization: Specialization, instruction_set: InstructionSet
    ) -> None:
        def generate() -> tuple[str, Any]:
            module = parse_module(frontend.typed_ir(kernel, specialization.signature, specialization.constants))
            prepared = self._prepare(module)
            program = lower_module(module, specialization.used_slots, instruction_set)
            helpers = [pointer for pointer in support.HELPERS if pointer + "(" in program.source]
            checks = [dataclasses.astuple(check) for check in program.checks]
            return program.source, [program.arena_bytes, program.exclusive, helpers, checks, prepared]

        self.name = kernel.__name__
        identity = (type(self).__name__, triton.__version__, frontend.source_hash(kernel), specialization.identity())
        source, notes = generated(self.name, (identity, instruction_set), generate)
        self.arena_bytes, self.exclusive, self._helpers, checks, self._prepared = notes
        # A library points to the helpers of one instruction set, so two sets whose helpers differ must not share it.
        flags = [f"-DLANES={instruction_set.lanes}", f"-DREGISTERS={instruction_set.registers}", *self._FLAGS]
        if "dot_bf16" in self._helpers:
            flags.append(f"-DBFLOAT16={instruction_set.bfloat16}")
        self._library, self._instruction_set = Library(self.name, source, flags), instruction_set
        self._checks = [Check(*check) for check in checks]
        self.slots = specialization.slots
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

    def run(self, grid: Sequence[int], slots: Sequence[float], tensors: Sequence[torch.Tensor], threads: int) -> None:
        if failure := self.run_grid(self.packed(grid, slots, threads, self._are_disjoint(tensors))):
            self.fail(failure)

    def fail(self, failure: int) -> NoReturn:
        if failure == OUT_OF_MEMORY:
            raise MemoryError(f"No memory for the {self.arena_bytes:,} bytes of tiles in the kernel {self.name}")
        check = self._checks[failure - 1]
        raise KernelAssertionError(f"{check.message} (in the kernel {self.name}, at {check.location})")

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
