"""A kernel that is compiled with checks, and whose programs run one at a time in a shuffled order."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tilewright.common.errors import LaunchError, MemoryFaultError
from tilewright.compiler.checked.instrument import Findings, Usage, instrument
from tilewright.compiler.ir import Module
from tilewright.runtime.cpu import support
from tilewright.runtime.cpu.checked.layout import Fault, lay_out
from tilewright.runtime.cpu.checked.report import Argument, Report
from tilewright.runtime.cpu.compiled import OUT_OF_MEMORY, CompiledKernel
from tilewright.runtime.reach import reach_of


@functools.cache
def _checker() -> ctypes.CDLL:
    library = support.load("check", "-DLANES=4")
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    library.run_checked.argtypes = [ctypes.c_char_p, pointer, pointer, count, pointer, count, count, pointer]
    return library


@functools.lru_cache(maxsize=64)
def _shuffled(programs: int) -> np.ndarray:
    order = np.random.default_rng(programs).permutation(np.arange(programs, dtype=np.int64))
    # A small grid could otherwise come out in its usual order.
    return order if order[0] else np.roll(order, 1)


class CheckedKernel(CompiledKernel):
    # It runs few times on small inputs, so building it is the cost. The last flag keeps multiply-adds fused.
    _FLAGS = ("-DCHECKED", "-O1", "-fexpensive-optimizations")

    def _prepare(self, module: Module) -> Findings:
        return instrument(module)

    def _link(self, library: ctypes.CDLL, prepared: Any) -> None:
        usages, self._signal, self._wait = prepared
        self._usages = [Usage(*usage) for usage in usages]
        for function in ("check_row", "note_overflow", "note_barrier", "note_signal", "is_deadlocked"):
            support.set_pointer(library, function, support.address_of(_checker(), function))

    def run(self, grid: Sequence[int], slots: Sequence[float], tensors: Sequence[torch.Tensor], threads: int) -> None:
        if len(tensors) != len(self._usages):
            raise LaunchError(f"Checked mode needs a tensor, not an address, for each pointer that {self.name} takes")
        packed = self.packed(grid, slots, threads, self._are_disjoint(tensors))
        # A program may wait for those before it, which a GPU starts first.
        order, fault = np.arange(math.prod(grid)) if self._wait else _shuffled(math.prod(grid)), Fault()
        reached = [each for tensor in tensors for each in reach_of(tensor)]
        usages = [*self._usages, *(Usage(each.itemsize, is_stored=True) for each in reached)]
        names = [*self._tensor_names(), *["a tensor that is reached by its address"] * len(reached)]
        storages, shadows = lay_out(tensors := [*tensors, *reached], usages)
        failure = _checker().run_checked(
            packed, order.ctypes.data, storages, len(storages), shadows, len(shadows), self._signal, ctypes.byref(fault)
        )
        if fault.kind:
            arguments = [
                Argument(name, tensor.data_ptr(), range(storage.first, storage.stop))
                for name, tensor, storage in zip(names, tensors, storages, strict=True)
            ]
            what, line = Report(fault, self._checks, arguments, grid, order).describe(self._checks[failure - 1])
            raise MemoryFaultError(f"{what} (in the kernel {self.name}, at {line})")
        if failure == OUT_OF_MEMORY:
            raise MemoryError(f"No memory to run the kernel {self.name} in checked mode")
        if failure:
            self.fail(failure)

    def _tensor_names(self) -> list[str]:
        names = [slot.parameter for slot in self.slots if slot.type.startswith("*")]
        return [
            name if names.count(name) == 1 else f"tensor {names[:number].count(name)} in {name}"
            for number, name in enumerate(names)
        ]
