"""One specialisation of a kernel, compiled for the CPU and ready to run."""

from __future__ import annotations

import ctypes
import dataclasses
import os
import struct
from collections.abc import Sequence
from typing import Any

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
from tilewright.runtime.cpu.build import generated, load_library

OUT_OF_MEMORY = -1
# The fields of `launch` in support.h, which the slots follow.
HEADER_WORDS = 7
_is_forked = False


def _note_fork() -> None:
    """OpenMP would wait for ever on the parent's threads, which a fork leaves behind. So a child uses one thread."""
    global _is_forked
    _is_forked = True


os.register_at_fork(after_in_child=_note_fork)


def thread_count() -> int:
    return 1 if _is_forked else torch.get_num_threads()


def _are_disjoint(tensors: Sequence[torch.Tensor], exclusive: Sequence[int]) -> bool:
    """By address, since two storages may share memory, as those made from NumPy or DLPack do."""
    spans = [(start := (storage := x.untyped_storage()).data_ptr(), start + storage.nbytes()) for x in tensors]
    return not any(
        start < spans[one][1] and spans[one][0] < stop and one != other
        for one in exclusive
        for other, (start, stop) in enumerate(spans)
    )


class CompiledKernel:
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
        # A library points to the helpers of one instruction set, so two sets of one width must not share it.
        flags = [f"-DLANES={instruction_set.lanes}", f"-DREGISTERS={instruction_set.registers}", *self._FLAGS]
        library = load_library(self.name, source, flags)
        self.arena_bytes, self.exclusive, helpers, checks, prepared = notes
        self._checks = [Check(*check) for check in checks]
        for pointer in helpers:
            support.set_pointer(library, pointer, support.helper_address(pointer, instruction_set))
        self.program = support.address_of(library, "program")
        self.slots = specialization.slots
        self.pointer_slots = [number for number, slot in enumerate(self.slots) if slot.type.startswith("*")]
        self.pack = struct.Struct(f"<{HEADER_WORDS}q" + "".join(slot.code for slot in self.slots)).pack
        self._link(library, prepared)

    def _prepare(self, module: Module) -> Any:
        """Change the IR before it is lowered. The result is cached as JSON, and given to `_link`."""

    def _link(self, library: ctypes.CDLL, prepared: Any) -> None:
        self.run_grid = support.grid_runner()

    def run(self, grid: Sequence[int], slots: Sequence[float], tensors: Sequence[torch.Tensor]) -> None:
        if failure := self.run_grid(self._packed(grid, slots, tensors)):
            raise self.error(failure)

    def error(self, failure: int) -> Exception:
        if failure == OUT_OF_MEMORY:
            return MemoryError(f"No memory for the {self.arena_bytes:,} bytes of tiles in the kernel {self.name}")
        check = self._checks[failure - 1]
        return KernelAssertionError(f"{check.message} (in the kernel {self.name}, at {check.location})")

    def words(self, grid: Sequence[int], slots: Sequence[float], tensors: Sequence[torch.Tensor]) -> list[Any]:
        # A pointer that is given as a number could lead anywhere.
        disjoint = bool(self.exclusive) and len(tensors) == len(self.pointer_slots)
        disjoint = disjoint and _are_disjoint(tensors, [self.pointer_slots.index(slot) for slot in self.exclusive])
        return [self.program, self.arena_bytes, thread_count(), disjoint, *grid, *slots]

    def _packed(self, grid: Sequence[int], slots: Sequence[float], tensors: Sequence[torch.Tensor]) -> bytes:
        try:
            return self.pack(*self.words(grid, slots, tensors))
        except struct.error:
            self._refuse_misfit(slots)
            raise

    def _refuse_misfit(self, values: Sequence[float]) -> None:
        for slot, value in zip(self.slots, values, strict=True):
            try:
                struct.pack("<" + slot.code, value)
            except struct.error:
                raise slot.refusal(value) from None
