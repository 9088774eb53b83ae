"""Turns `tw.triton` on and off. While it is off, nothing of Triton or torch is changed."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from triton.backends import Backend, backends
from triton.compiler import CompiledKernel
from triton.runtime import driver
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from tilewright.runtime import torch_private
from tilewright.runtime.cpu.checked.blanks import MarkingBlanks
from tilewright.runtime.launch import checked_mode
from tilewright.triton import routing, tuning
from tilewright.triton.backend import NAME, CpuBackend
from tilewright.triton.driver import CpuDriver

_lock = threading.RLock()
_holders: list[Enabled] = []
_undo = ExitStack()


class Enabled:
    """Leaving it as a context undoes this one call of `enable`."""

    def __enter__(self) -> Enabled:
        return self

    def __exit__(self, *_: object) -> None:
        with _lock:
            if self in _holders:
                _holders.remove(self)
                if not _holders:
                    _undo.close()


def enable() -> Enabled:
    """Run `kernel[grid](...)` natively when its tensors are on the CPU, in all threads. It nests."""
    with _lock:
        if not _holders:
            _install()
        _holders.append(holder := Enabled())
    return holder


def disable() -> None:
    """Undo every call of `enable`."""
    with _lock:
        _holders.clear()
        _undo.close()


@contextmanager
def checked() -> Iterator[None]:
    """As `enable`, and raise `MemoryFaultError` at an access that would be wrong or unordered on a GPU."""
    with enable(), checked_mode(), MarkingBlanks():
        yield


def _wrap(owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
    original = vars(owner)[name]
    _undo.callback(setattr, owner, name, original)
    setattr(owner, name, wrapper(original))


def _forget_cpu_driver() -> None:
    for name in ("_default", "_active"):
        if isinstance(getattr(driver, name), CpuDriver):
            setattr(driver, name, None)


def _in_this_process(original: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor's worker processes know no backend for the CPU."""

    @functools.wraps(original)
    def compile_triton(self: Any, kernel_name: str, source_code: str, *args: Any, **keywords: Any) -> Any:
        # Not every caller names the device.
        is_for_cpu = f"DeviceProperties(type={NAME!r}" in source_code
        with torch_private.compiling_in_this_process() if is_for_cpu else nullcontext():
            return original(self, kernel_name, source_code, *args, **keywords)

    return compile_triton


def _install() -> None:
    # Before the backend appears, as importing it asks what Triton can do.
    inductor = torch_private.inductor_compiler()
    _undo.callback(torch_private.forget_what_triton_can_do)
    _undo.callback(_forget_cpu_driver)
    if NAME in backends:
        _undo.callback(backends.__setitem__, NAME, backends[NAME])
    else:
        _undo.callback(backends.pop, NAME)
    backends[NAME] = Backend(CpuBackend, CpuDriver)
    _wrap(type(driver), "active", routing.active_driver)
    _wrap(JITFunction, "run", routing.run_kernel)
    _wrap(CompiledKernel, "__init__", routing.make_handle)
    _wrap(Autotuner, "run", tuning.run_tuner)
    _wrap(Autotuner, "prune_configs", tuning.prune_configs)
    _wrap(inductor, "triton", _in_this_process)
    torch_private.forget_what_triton_can_do()
