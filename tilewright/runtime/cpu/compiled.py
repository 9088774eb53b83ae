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

from tilewright.runtime import frontend
from tilewright.runtime.arguments import Specialization
from tilewright.runtime.cpu import support
from tilewright.runtime.cpu.build import load_library
from tilewright.runtime.cpu.host import InstructionSet
from tilewright.runtime.cpu.ir import Module
from tilewright.runtime.cpu.lower import lower_module
from tilewright.runtime.cpu.lower.context import Check
from tilewright.runtime.cpu.parse import parse_module
from tilewright.runtime.errors import KernelAssertionError

OUT_OF_MEMORY = -1
_is_forked = False


def _note_fork() -> None:
    """OpenMP would wait for ever on the parent's threads, which a fork leaves behind. So a child uses one thread."""
    global _is_forked
    _is_forked = True


os.register_at_fork(after_in_child=_note_fork)


def _are_disjoint(tensors: Sequence[torch.Tensor]) -> bool:
    """By address, since two storages may share memory, as those made from NumPy or DLPack do."""
    end = 0
    for start, size in sorted([((storage := x.untyped_storage()).data_ptr(), storage.nbytes()) for x in tensors]):
        if start < end:
            return False
        end = start + size
    return True


class CompiledKernel:
    def __init__(
        self, kernel: frontend.Kernel, specialization: Specialization, instruction_set: InstructionSet
    ) -> None:
        def generate() -> tuple[str, Any]:
            module = parse_module(frontend.typed_ir(kernel, specialization.signature, specialization.constants))
            prepared = self._prepare(module)
            program = lower_module(module, specialization.used_slots, instruction_set)
            helpers = [pointer for pointer in support.HELPERS if pointer + "(" in program.source]
            checks = [dataclasses.astuple(check) for check in program.checks]
            return program.source, [program.arena_bytes, helpers, checks, prepared]

        self.name = kernel.__name__
        identity = (type(self).__name__, triton.__version__, frontend.source_hash(kernel), specialization.identity())
        library, notes = load_library(self.name, identity, [f"-DLANES={instruction_set.lanes}"], generate)
        self._arena_bytes, helpers, checks, prepared = notes
        self._checks = [Check(*check) for check in checks]
        for pointer in helpers:
            support.set_pointer(library, pointer, support.helper_address(pointer, instruction_set))
        self._program = support.address_of(library, "program")
        self._slots = specialization.slots
        self._pack = struct.Struct("<7q" + "".join(slot.code for slot in self._slots)).pack
        self._link(library, prepared)

    def _prepare(self, module: Module) -> Any:
        """Change the IR before it is lowered. The result is cached as JSON, and given to `_link`."""

    def _link(self, library: ctypes.CDLL, prepared: Any) -> None:
        self._run_grid = support.grid_runner()

    def run(self, grid: Sequence[int], slots: Sequence[float], tensors: Sequence[torch.Tensor]) -> None:
        failure = self._run_grid(self._packed(grid, slots, tensors))
        if failure == OUT_OF_MEMORY:
            raise MemoryError(f"No memory for the {self._arena_bytes:,} bytes of tiles in the kernel {self.name}")
        if failure:
            raise self._assertion_error(failure)

    def _packed(self, grid: Sequence[int], slots: Sequence[float], tensors: Sequence[torch.Tensor]) -> bytes:
        disjoint = _are_disjoint(tensors)
        threads = 1 if _is_forked else torch.get_num_threads()
        try:
            return self._pack(self._program, self._arena_bytes, threads, disjoint, *grid, *slots)
        except struct.error:
            self._refuse_misfit(slots)
            raise

    def _assertion_error(self, failure: int) -> KernelAssertionError:
        check = self._checks[failure - 1]
        return KernelAssertionError(f"{check.message} (in the kernel {self.name}, at {check.location})")

    def _refuse_misfit(self, values: Sequence[float]) -> None:
        for slot, value in zip(self._slots, values, strict=True):
            try:
                struct.pack("<" + slot.code, value)
            except struct.error:
                raise slot.refusal(value) from None
