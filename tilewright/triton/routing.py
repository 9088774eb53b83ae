"""Which driver serves a launch: the CPU's for tensors on the CPU, and for any others the one that did before."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from triton.runtime import driver
from triton.runtime.jit import JITFunction, TensorWrapper
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewright.common.errors import UnsupportedOperationError
from tilewright.compiler import frontend
from tilewright.triton.backend import NAME
from tilewright.triton.driver import CpuDriver, has_gpu
from tilewright.triton.launcher import Handle

CPU = CpuDriver()
# Takes a thread's launches: each is a kernel, its arguments by name, and a function that compiles it for a driver.
Inspector = Callable[[JITFunction, dict[str, Any], Callable[[object], Any]], Any]

_chosen: ContextVar[Any] = ContextVar("driver", default=None)
inspector: ContextVar[Inspector | None] = ContextVar("inspector", default=None)


@contextmanager
def setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def served_by(chosen: object) -> Any:
    """A context in which this thread sees that driver as the active one."""
    return setting(_chosen, chosen)


def active_driver(original: property) -> property:
    return property(lambda config: _chosen.get() or original.__get__(config))


is_beside_gpu = functools.cache(has_gpu)


def _leaves(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, tuple):
            yield from _leaves(value)
        elif isinstance(value, TensorWrapper | TensorDescriptor):
            yield from _leaves([value.base])
        else:
            yield value


def driver_for(args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if not is_beside_gpu():
        return CPU
    places = {each.is_cpu for each in _leaves((*args, *keywords.values())) if isinstance(each, torch.Tensor)}
    if places == {True}:
        return CPU
    # Inductor leaves the CPU's driver active once it has compiled for the CPU.
    return driver.default if isinstance(driver.active, CpuDriver) else driver.active


def _current_hash(function: Any) -> str:
    """Triton notices a changed global only if the kernel names it bare, and only in functions that it calls by name."""
    readings, known = function.__dict__.get("tilewright_hash", (None, ""))
    if readings is None or function.hash is None or not all(map(frontend.Reading.holds, readings)):
        readings = list({(id(each.scope), each.name): each for each in frontend.readings_of(function)}.values())
        function.tilewright_hash = readings, (known := frontend.source_hash(function))
    return known


def run_kernel(original: Callable[..., Any]) -> Callable[..., Any]:
    def on_cpu(self: JITFunction, args: tuple[Any, ...], grid: Any, warmup: bool, keywords: dict[str, Any]) -> Any:
        if self.is_gluon():
            raise UnsupportedOperationError(f"The kernel {self.__name__} is written in Gluon, which needs a GPU")
        functions = [self, *filter(frontend.is_kernel, _leaves((*args, *keywords.values())))]
        source_hash = " ".join(map(_current_hash, functions))
        with served_by(CPU):
            return original(self, *args, grid=grid, warmup=warmup, hash_with_globals=source_hash, **keywords)

    @functools.wraps(original)
    def run(self: JITFunction, *args: Any, grid: Any, warmup: bool, **keywords: Any) -> Any:
        if inspect := inspector.get():

            def compile_only(chosen: object) -> Any:
                if chosen is CPU:
                    return on_cpu(self, args, grid, True, keywords)
                with served_by(chosen):
                    return original(self, *args, grid=grid, warmup=True, **keywords)

            return inspect(self, dict(zip(self.arg_names, args, strict=False)) | keywords, compile_only)
        if (chosen := driver_for(args, keywords)) is not CPU:
            with served_by(chosen):
                return original(self, *args, grid=grid, warmup=warmup, **keywords)
        handle = on_cpu(self, args, grid, warmup, keywords)
        if warmup and isinstance(handle, Handle):
            # So that it raises for what cannot run.
            handle.run.as_c()
        return handle

    return run


def make_handle(original: Callable[..., None]) -> Callable[..., None]:
    """For the constructor of Triton's compiled kernel, which Inductor also reaches without any launch."""

    @functools.wraps(original)
    def construct(self: Any, *args: Any, **keywords: Any) -> None:
        original(self, *args, **keywords)
        if self.metadata.target.backend == NAME:
            self.__class__ = Handle

    return construct
