"""One specialisation of a kernel, compiled for the CPU and ready to run."""

from __future__ import annotations

import dataclasses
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
from tilewright.runtime.cpu.lower import lower_module
from tilewright.runtime.cpu.lower.context import Check
from tilewright.runtime.cpu.parse import parse_module
from tilewright.runtime.errors import KernelAssertionError

_OUT_OF_MEMORY = -1


class CompiledKernel:
    def __init__(
        self, kernel: frontend.Kernel, specialization: Specialization, instruction_set: InstructionSet
    ) -> None:
        def generate() -> tuple[str, Any]:
            text = frontend.typed_ir(kernel, specialization.signature, specialization.constants)
            program = lower_module(parse_module(text), specialization.used_slots, instruction_set)
            helpers = [pointer for pointer in support.HELPERS if pointer + "(" in program.source]
            return program.source, [program.arena_bytes, helpers, [dataclasses.astuple(c) for c in program.checks]]

        self.name = kernel.__name__
        identity = (triton.__version__, frontend.source_hash(kernel), specialization.identity())
        library, notes = load_library(self.name, identity, [f"-DLANES={instruction_set.lanes}"], generate)
        self._arena_bytes, helpers, checks = notes
        self._checks = [Check(*check) for check in checks]
        for pointer in helpers:
            support.set_pointer(library, pointer, support.helper_address(pointer, instruction_set))
        self._program = support.address_of(library, "program")
        self._pack = struct.Struct("<6q" + specialization.slot_codes).pack
        self._run_grid = support.grid_runner()

    def run(self, grid: Sequence[int], slots: Sequence[float]) -> None:
        failure = self._run_grid(self._pack(self._program, self._arena_bytes, torch.get_num_threads(), *grid, *slots))
        if failure == _OUT_OF_MEMORY:
            raise MemoryError(f"No memory for the {self._arena_bytes:,} bytes of tiles in the kernel {self.name}")
        if failure:
            check = self._checks[failure - 1]
            raise KernelAssertionError(f"{check.message} (in the kernel {self.name}, at {check.location})")
