"""Run one Triton kernel on the device that holds its tensors, outside any plan."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from operator import index
from typing import Any

import torch

from tilewright.common.errors import LaunchError
from tilewright.compiler import frontend, host
from tilewright.runtime import gpu, settings
from tilewright.runtime.arguments import Binder, Specialization, address_of, flatten
from tilewright.runtime.cpu.build import Library, build_side_by_side
from tilewright.runtime.cpu.checked.kernel import CheckedKernel
from tilewright.runtime.cpu.compiled import Blueprint, CompiledKernel

# A GPU's limits hold on a CPU too, so that a launch that passes here passes there.
_GRID_LIMITS = (2**31 - 1, 65_535, 65_535)
_UNUSED_AXES = {1: (1, 1), 2: (1,), 3: ()}

_binders: dict[int, Binder] = {}
_compiled: dict[tuple[Any, ...], CompiledKernel] = {}
_compiling = threading.Lock()


def launch(kernel: frontend.Kernel, grid: Sequence[int], /, *args: Any, **keywords: Any) -> None:
    """Like `kernel[grid](*args, **keywords)`. Options that only concern a GPU, such as `num_warps`, may be given."""
    grid, used = checked_grid(grid), settings.current
    if used.observer is not None:
        used.observer.see(kernel, grid, args, keywords)
        if not used.observer.execute:
            return
    if frontend.is_interpreted(kernel):
        kernel[grid](*args, **keywords)
        return
    binder = binder_of(kernel)
    binder.check(args, keywords)
    slots: list[Any] = []
    flatten(binder.passed(binder.bind(args, keywords)), [], slots)
    tensors = [slot for slot in slots if isinstance(slot, torch.Tensor)]
    words = [address_of(slot) if isinstance(slot, torch.Tensor) else slot for slot in slots]
    device = one_device([tensor.device for tensor in tensors] or [torch.device("cpu")])
    if not all(grid):
        return
    if device.type == "cpu":
        ((compiled, _),) = compiled_for([(kernel, args, keywords)], used)
        compiled.run(grid, words, tensors, used.threads())
        return
    with gpu.current_device(device):
        kernel[grid](*args, **keywords)


def binder_of(kernel: frontend.Kernel) -> Binder:
    # Hashing a kernel is slow. Its binder keeps it alive, so the id is never reused.
    if (binder := _binders.get(id(kernel))) is None:
        if not frontend.is_kernel(kernel):
            raise LaunchError(f"A kernel is a function decorated with triton.jit alone, not a {type(kernel).__name__}")
        binder = _binders.setdefault(id(kernel), Binder(kernel))
    return binder


Call = tuple[frontend.Kernel, tuple[Any, ...], dict[str, Any]]


def compiled_for(calls: Sequence[Call], used: settings.Settings) -> list[tuple[CompiledKernel, list[Any]]]:
    """Each kernel as built for the CPU and for arguments of these kinds, and the arguments that fill its slots."""
    found, missing = [], {}
    for kernel, args, keywords in calls:
        binder = binder_of(kernel)
        values = binder.bind(args, keywords)
        kinds = [binder, used.vectors, used.checked, len(args), *keywords, *binder.constants(values)]
        slots: list[Any] = []
        flatten(binder.passed(values), kinds, slots)
        found.append((key := tuple(kinds), slots))
        if key not in _compiled:
            binder.check(args, keywords)
            missing[key] = kernel, Specialization.of(binder, values)
    if missing:
        with _compiling:
            _compile({key: wanted for key, wanted in missing.items() if key not in _compiled}, used)
    return [(_compiled[key], slots) for key, slots in found]


def _compile(wanted: dict[tuple[Any, ...], tuple[frontend.Kernel, Specialization]], used: settings.Settings) -> None:
    make, made = CheckedKernel if used.checked else CompiledKernel, {}

    def libraries() -> Iterator[Library]:
        for key, (kernel, specialization) in wanted.items():
            made[key] = make(Blueprint.of(kernel, specialization), host.instruction_set(used.vectors))
            yield from made[key].libraries()

    build_side_by_side(libraries())
    for key, each in made.items():
        each.load()
        _compiled[key] = each


def checked_grid(grid: Sequence[int]) -> tuple[int, int, int]:
    try:
        x, y, z = map(index, (*grid, *_UNUSED_AXES[len(grid)]))
    except (TypeError, KeyError):
        raise LaunchError(f"A grid is a sequence of one to three integers, but got {grid!r}") from None
    if not (0 <= x <= _GRID_LIMITS[0] and 0 <= y <= _GRID_LIMITS[1] and 0 <= z <= _GRID_LIMITS[2]):
        raise LaunchError(f"The grid {tuple(grid)} is outside the limits {_GRID_LIMITS}")
    return x, y, z


def one_device(devices: Sequence[torch.device]) -> torch.device:
    device = devices[0]
    for other in devices:
        if other != device:
            raise LaunchError(f"Expected all tensors to be on the same device, but found {device} and {other}")
    if device.type not in ("cpu", "cuda"):
        raise LaunchError(f"Tilewright runs on CPUs and on CUDA and ROCm GPUs, but the tensors are on {device}")
    return device


def cpu_vectors(name: str) -> AbstractContextManager[None]:
    """Build CPU kernels with the vector width and register count of this instruction set."""
    return settings.changed(vectors=name)


def checked_mode(enabled: bool = True) -> AbstractContextManager[None]:
    """Check the memory accesses of CPU kernels, in all threads, or do not, whatever TILEWRIGHT_CHECKED says."""
    return settings.changed(checked=enabled)


def observing(see: Callable[..., None], *, execute: bool = True) -> AbstractContextManager[None]:
    """Call `see(kernel, grid, args, keywords)` before each launch, in all threads, or instead of it."""
    return settings.changed(observer=settings.Observer(see, execute))


def _unlock_in_child() -> None:
    """The thread that held the lock does not exist after a fork."""
    global _compiling
    _compiling = threading.Lock()


os.register_at_fork(after_in_child=_unlock_in_child)
