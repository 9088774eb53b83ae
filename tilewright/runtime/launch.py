"""Run a Triton kernel on the device that holds its tensors."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import index
from typing import Any, NamedTuple

import torch

from tilewright.common.errors import LaunchError
from tilewright.compiler import frontend, host
from tilewright.runtime import overrides
from tilewright.runtime.arguments import Binder, Specialization, flatten
from tilewright.runtime.cpu import recording
from tilewright.runtime.cpu.checked.kernel import CheckedKernel
from tilewright.runtime.cpu.compiled import CompiledKernel
from tilewright.runtime.cpu.repeats import Repeats
from tilewright.runtime.targets import is_pretending

# A GPU's limits hold on a CPU too, so that a launch that passes here passes there.
_GRID_LIMITS = (2**31 - 1, 65_535, 65_535)
_UNUSED_AXES = {1: (1, 1), 2: (1,), 3: ()}


class _Observer(NamedTuple):
    see: Callable[[frontend.Kernel, tuple[int, ...], tuple[Any, ...], dict[str, Any]], None]
    execute: bool


_observer: _Observer | None = None
_binders: dict[int, Binder] = {}
_compiled: dict[tuple[Any, ...], CompiledKernel] = {}
_repeats: dict[int, Repeats] = {}
_forced_instruction_set: str | None = None
_checked = os.environ.get("TILEWRIGHT_CHECKED", "").strip() not in ("", "0")
_compiling = threading.Lock()


def launch(kernel: frontend.Kernel, grid: Sequence[int], /, *args: Any, **keywords: Any) -> None:
    """Like `kernel[grid](*args, **keywords)`. Options that only concern a GPU, such as `num_warps`, may be given."""
    is_ordinary = _observer is None and _forced_instruction_set is None and not _checked
    if recording.in_progress and (watcher := recording.in_progress.get(threading.get_ident())):
        # A GPU's launches also depend on addresses and on torch's precision settings.
        if not is_ordinary or is_pretending():
            watcher.spoil()
        with torch._C.DisableTorchFunction():
            _launch(kernel, grid, args, keywords, is_ordinary, watcher)
    elif not (is_ordinary and (repeats := _repeats.get(id(kernel))) and repeats.run(grid, args, keywords)):
        _launch(kernel, grid, args, keywords, is_ordinary, None)


def _launch(
    kernel: frontend.Kernel,
    grid: Sequence[int],
    args: tuple[Any, ...],
    keywords: dict[str, Any],
    is_ordinary: bool,
    watcher: recording.Recording | None,
) -> None:
    x, y, z = _checked_grid(grid)
    if _observer is not None:
        _observer.see(kernel, (x, y, z), args, keywords)
        if not _observer.execute:
            return
    if not frontend.is_kernel(kernel):
        if not frontend.is_interpreted(kernel):
            raise LaunchError(f"A kernel is a function decorated with triton.jit alone, not a {type(kernel).__name__}")
        if watcher is not None:
            watcher.spoil()
        kernel[x, y, z](*args, **keywords)
        return
    # Hashing a kernel is slow. Its binder keeps it alive, so the id is never reused.
    if (binder := _binders.get(id(kernel))) is None:
        binder = _binders.setdefault(id(kernel), Binder(kernel))
    values = binder.bind(args, keywords)
    kinds = [binder, _forced_instruction_set, _checked, len(args), *keywords, *binder.constants(values)]
    slots: list[Any] = []
    tensors: list[torch.Tensor] = []
    flatten(binder.passed(values), kinds, slots, tensors)
    for tensor in tensors:
        if not tensor.is_cpu:
            _launch_on_gpu(kernel, (x, y, z), tensors, args, keywords)
            return
    if x and y and z:
        if (compiled := _compiled.get(key := tuple(kinds))) is None:
            binder.check(args, keywords)
            compiled = _compile(key, kernel, Specialization.of(binder, values))
        compiled.run((x, y, z), slots, tensors)
        if watcher is not None:
            watcher.note_launch(compiled, compiled.words((x, y, z), slots, tensors), tensors)
        elif is_ordinary and key[1:3] == (None, False):
            if id(kernel) not in _repeats:
                _repeats[id(kernel)] = Repeats(binder.parameters)
            _repeats[id(kernel)].learn(compiled, args, keywords, slots)
    else:
        binder.check(args, keywords)


def _checked_grid(grid: Sequence[int]) -> tuple[int, int, int]:
    try:
        x, y, z = map(index, (*grid, *_UNUSED_AXES[len(grid)]))
    except (TypeError, KeyError):
        raise LaunchError(f"A grid is a sequence of one to three integers, but got {grid!r}") from None
    if not (0 <= x <= _GRID_LIMITS[0] and 0 <= y <= _GRID_LIMITS[1] and 0 <= z <= _GRID_LIMITS[2]):
        raise LaunchError(f"The grid {tuple(grid)} is outside the limits {_GRID_LIMITS}")
    return x, y, z


def _compile(key: tuple[Any, ...], kernel: frontend.Kernel, specialization: Specialization) -> CompiledKernel:
    with _compiling:
        if key not in _compiled:
            # From the key, since another thread may have changed the settings by now.
            _, vectors, checked, *_ = key
            build = CheckedKernel if checked else CompiledKernel
            _compiled[key] = build(kernel, specialization, host.instruction_set(vectors))
        return _compiled[key]


def _launch_on_gpu(
    kernel: frontend.Kernel, grid: tuple[int, ...], tensors: list[torch.Tensor], args: Any, keywords: Any
) -> None:
    device = tensors[0].device
    for tensor in tensors:
        if tensor.device != device:
            raise LaunchError(f"Expected all tensors to be on the same device, but found {device} and {tensor.device}")
    if device.type != "cuda":
        raise LaunchError(f"Tilewright runs on CPUs and on CUDA and ROCm GPUs, but the tensors are on {device}")
    if all(grid):
        # Triton launches on the current device, in that device's current stream.
        with torch.cuda.device(device):
            # The guard does nothing if the device is current, and a new thread then has no CUDA context. Triton
            # binds one only after it has encoded the TMA descriptors, which needs it.
            torch.cuda.set_device(device)
            kernel[grid](*args, **keywords)


@contextmanager
def cpu_vectors(name: str) -> Iterator[None]:
    """Build CPU kernels with the vector width and register count of this instruction set."""
    global _forced_instruction_set
    previous, _forced_instruction_set = _forced_instruction_set, name
    overrides.note_change()
    try:
        yield
    finally:
        _forced_instruction_set = previous
        overrides.note_change()


@contextmanager
def checked_mode(enabled: bool = True) -> Iterator[None]:
    """Check the memory accesses of CPU kernels, in all threads, or do not, whatever TILEWRIGHT_CHECKED says."""
    global _checked
    previous, _checked = _checked, enabled
    overrides.note_change()
    try:
        yield
    finally:
        _checked = previous
        overrides.note_change()


@contextmanager
def observing(see: Callable[..., None], *, execute: bool = True) -> Iterator[None]:
    """Call `see(kernel, grid, args, keywords)` before each launch, in all threads, or instead of it."""
    global _observer
    previous, _observer = _observer, _Observer(see, execute)
    overrides.note_change()
    try:
        yield
    finally:
        _observer = previous
        overrides.note_change()


def _unlock_in_child() -> None:
    """The thread that held the lock does not exist after a fork."""
    global _compiling
    _compiling = threading.Lock()


os.register_at_fork(after_in_child=_unlock_in_child)
