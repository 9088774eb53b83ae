"""Takes the cases' plans for sm_90 through Triton's CUDA launcher onto libcuda.c, and prints what it found as JSON.

It replaces Triton's driver, so it needs a process of its own. Its tensors are on the CPU.
"""

import ctypes
import functools
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import NamedTuple

import torch
from triton import knobs
from triton.backends.amd.compiler import HIPBackend
from triton.backends.nvidia.driver import CudaDriver
from triton.runtime import driver
from triton.runtime.jit import create_function_from_signature

from tilewright import kernels
from tilewright.cases.case import Size
from tilewright.cases.catalog import checked_cases
from tilewright.runtime import binding, gpu, settings
from tilewright.runtime.audit.coverage import modules_in, unreached
from tilewright.runtime.launch import checked_grid
from tilewright.runtime.targets import GPU_TARGETS
from tilewright.verify.audit import record_case

DEVICE = torch.device("cuda", 0)
# A kernel's parameter in PTX, such as `.param .u32 name` or `.param .align 64 .b8 name[128]`.
PARAMETER = re.compile(r"^\s*\.param .*?\.[busf](\d+) .*_param_\d+(?:\[(\d+)\])?", re.MULTILINE)
Pointer = ctypes.c_void_p
OnLaunch = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint), Pointer, Pointer, ctypes.POINTER(Pointer))


class Arrival(NamedTuple):
    grid: list
    block: list
    shared_memory: int
    stream: int
    function: int
    parameters: list


class Card:
    """Stands in for what torch knows of a card. Triton's launcher and its calls to the driver are the real ones."""

    def __init__(self):
        self.stream, self._arrivals, self._sizes = 1, [], []
        libcuda = ctypes.CDLL("libcuda.so.1")
        self._callback = OnLaunch(self._arrive)
        Pointer.in_dll(libcuda, "on_launch").value = ctypes.cast(self._callback, Pointer).value
        torch.cuda.current_device = lambda: DEVICE.index
        torch.cuda.get_device_capability = lambda device: (9, 0)
        torch.cuda.device = nullcontext
        torch.cuda.set_device = lambda device: libcuda.cuCtxSetCurrent(Pointer(1))
        driver.set_active(CudaDriver())
        driver.active.get_current_stream = lambda device: self.stream

    def _arrive(self, geometry, stream, function, parameters):
        read = [ctypes.string_at(parameters[i], size).hex() for i, size in enumerate(self._sizes)]
        self._arrivals.append(Arrival(geometry[:3], geometry[3:6], geometry[6], stream, function, read))

    def arrival(self, compiled, launch):
        """What the driver is given by `launch()`, which runs in a new thread, one without a context."""
        declared = PARAMETER.findall(compiled.asm["ptx"].partition(".entry")[2].partition(")")[0])
        self._arrivals, self._sizes = [], [int(bits) // 8 * int(count or 1) for bits, count in declared]
        with ThreadPoolExecutor(1) as thread:
            thread.submit(launch).result()
        (arrival,) = self._arrivals
        return arrival


def compare_launches(card, step, values, keywords):
    """`keywords` are the step's arguments, with tensors."""
    grid = checked_grid(step.grid)
    compiled = step.kernel.warmup(grid=grid, **keywords)
    bound = binding._bind_step(step, [], DEVICE, settings.Settings(checked=True))
    assert isinstance(bound, gpu.BoundLaunch)

    def plain():
        with gpu.current_device(DEVICE):
            step.kernel[grid](**keywords)

    # Whichever stream was current when the launch was bound, it is no longer.
    card.stream += 1
    hooks = []
    knobs.runtime.launch_enter_hook = lambda metadata: hooks.append(("enter", metadata.get()["name"]))
    knobs.runtime.launch_exit_hook = lambda metadata: hooks.append(("exit", metadata.get()["name"]))
    found = card.arrival(compiled, lambda: bound(values))
    assert hooks == [("enter", compiled.name), ("exit", compiled.name)], hooks
    block, shared_memory = [32 * keywords.get("num_warps", 4), 1, 1], compiled.metadata.shared
    expected = card.arrival(compiled, plain)
    assert expected[:-1] == (list(grid), block, shared_memory, card.stream, compiled.function), expected
    assert expected.parameters and found == expected, f"{found} is not {expected}"


@functools.cache
def specializer(kernel):
    """Triton's own, by the rules for AMD, which are those for NVIDIA and one more."""
    return create_function_from_signature(kernel.signature, kernel.params, HIPBackend)


def main():
    card, compared, faults = Card(), set(), {}
    launch_with_tensors = binding._launch_with_tensors

    def compare_and_launch(step, values):
        keywords = {name: binding.with_values(each, values) for name, each in step.arguments.items()}
        described = gpu.stand_ins(step.kernel, step.arguments)
        try:
            ours, plain = (specializer(step.kernel)(**each)[1:] for each in (described, keywords))
            assert ours == plain, f"a plan compiles {ours}, and a plain launch {plain}"
            if all(step.grid) and name_of(step.kernel) not in compared:
                compared.add(name_of(step.kernel))
                compare_launches(card, step, values, keywords)
        except Exception as error:
            faults.setdefault(name_of(step.kernel), f"{type(error).__name__}: {error}")
        launch_with_tensors(step, values)

    binding._launch_with_tensors = compare_and_launch
    # The audit compiles the same launches, so the two share Triton's cache. Small tiles compile soonest.
    cases = sorted(checked_cases(sys.argv[1:]), key=lambda case: case.size != Size.SMALL)
    records = [record for case in cases for record in record_case(case, case.dtypes[0], GPU_TARGETS["sm_90"])]
    missed = {name_of(record.kernel) for record in records} - compared | {*unreached(modules_in(kernels), records)}
    print(json.dumps({"compared": sorted(compared), "faults": faults, "missed": sorted(missed)}))


def name_of(kernel):
    return f"{kernel.fn.__module__}.{kernel.__name__}"


if __name__ == "__main__":
    main()
