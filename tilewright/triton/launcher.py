"""Runs what the backend has compiled, with the arguments that Triton would give a GPU's launcher."""

from __future__ import annotations

import operator
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from triton.compiler import CompiledKernel as TritonKernel
from triton.runtime.jit import TensorWrapper
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewright.common.errors import UnsupportedOperationError
from tilewright.compiler import host
from tilewright.compiler.rewrites.single_turns import Limit
from tilewright.runtime import cache, settings
from tilewright.runtime.arguments import Slot, address_of, descriptor_parts
from tilewright.runtime.cpu.build import build_side_by_side
from tilewright.runtime.cpu.checked.kernel import CheckedKernel
from tilewright.runtime.cpu.compiled import Blueprint, CompiledKernel
from tilewright.runtime.launch import checked_grid
from tilewright.triton.backend import BINARY

_DESCRIPTOR_FLAGS = 1 + ("round_f32_to_tf32" in TensorDescriptor.__dataclass_fields__)
_loading = threading.Lock()


class _Variant(NamedTuple):
    checked: bool = False
    vectors: str | None = None
    kept: tuple[Limit, ...] = ()


_PLAIN = _Variant()


class Handle(TritonKernel):
    """What `warmup` and a launch return. It needs no driver, so it outlives `disable`."""

    # Callers divide by the first.
    n_regs, n_spills, n_max_threads = 32, 0, 1024

    def _init_handles(self) -> None:
        if self._run is None:
            self._run: Launcher | None = Launcher(self.src, self.metadata, self.asm[BINARY])

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        return lambda *args, stream=None: self.run(*checked_grid(grid), 0, None, (), None, None, None, *args)


def _leaves(kinds: Iterable[Any], path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], str]]:
    for position, kind in enumerate(kinds):
        if isinstance(kind, tuple):
            yield from _leaves(kind, (*path, position))
        else:
            yield (*path, position), kind


def _slot_types(kind: str) -> list[str]:
    if not kind.startswith("tensordesc"):
        return [kind]
    element, _, block = kind.removeprefix("tensordesc<").partition("[")
    extents = ["i64"] * 2 * (block.partition("]")[0].count(",") + 1)
    return [f"*{element}", *extents, *["u1"] * _DESCRIPTOR_FLAGS, *extents]


class Launcher:
    def __init__(self, source: Any, metadata: Any, binary: bytes) -> None:
        names = source.fn.arg_names
        kinds = [source.signature.get(name, "constexpr") for name in names]
        # Each is where an argument lies among nested tuples, and whether it is a descriptor.
        self._passed: list[tuple[tuple[int, ...], bool]] = []
        slots: list[Slot] = []
        for path, kind in _leaves(kinds):
            if kind != "constexpr" and not any(path[: end + 1] in source.constants for end in range(len(path))):
                self._passed.append((path, kind.startswith("tensordesc")))
                slots += [Slot(names[path[0]], each) for each in _slot_types(kind)]
        self._blueprint = Blueprint(
            source.name, cache.key(binary), binary.decode, slots, list(range(len(slots))),
            is_foreign=True, fuses_floats=metadata.enable_fp_fusion,
        )  # fmt: skip
        self.passed_names = {slot.parameter for slot in slots}
        self._limits = self._blueprint.limits()
        self._loaded: dict[_Variant, CompiledKernel] = {}

    def variant_for(self, args: Sequence[Any]) -> _Variant:
        return self._variant(self._values(args), settings.current)

    def _variant(self, values: Sequence[Any], used: settings.Settings) -> _Variant:
        kept = (limit for limit in self._limits if 0 < values[limit.position] <= limit.most)
        return _Variant(used.checked, used.vectors, tuple(kept))

    def _values(self, args: Sequence[Any]) -> list[Any]:
        """One for each slot."""
        values = []
        for path, is_descriptor in self._passed:
            value: Any = args
            for position in path:
                value = value[position]
            values += descriptor_parts(value) if is_descriptor else [value]
        return values

    def as_c(self, variant: _Variant = _PLAIN) -> CompiledKernel:
        make = CheckedKernel if variant.checked else CompiledKernel
        try:
            return make(self._blueprint._replace(kept_limits=variant.kept), host.instruction_set(variant.vectors))
        except UnsupportedOperationError as error:
            raise UnsupportedOperationError(f"The kernel {self._blueprint.name} cannot run. {error}") from None

    def __call__(
        self, x: int, y: int, z: int, stream: object, function: object, packed_metadata: object,
        launch_metadata: object, on_enter: Any, on_exit: Any, *args: Any,
    ) -> None:  # fmt: skip
        variant = self._variant(values := self._values(args), used := settings.current)
        if variant not in self._loaded:
            load_together({self: variant})
        kernel = self._loaded[variant]
        tensors = []
        for slot in kernel.pointer_slots:
            if isinstance(value := values[slot], TensorWrapper):
                value = value.base
            if isinstance(value, torch.Tensor):
                if not value.is_cpu:
                    raise ValueError(
                        f"Pointer argument {kernel.slots[slot].parameter} is on {value.device}, not the CPU"
                    )
                tensors.append(value)
                values[slot] = address_of(value)
            else:
                values[slot] = value.data_ptr() if hasattr(value, "data_ptr") else operator.index(value or 0)
        if on_enter:
            on_enter(launch_metadata)
        if all(grid := checked_grid((x, y, z))):
            kernel.run(grid, values, tensors, used.threads())
        if on_exit:
            on_exit(launch_metadata)


def load_together(wanted: Mapping[Launcher, _Variant]) -> None:
    """Their C is built side by side."""
    with _loading:
        made = {each: each.as_c(variant) for each, variant in wanted.items() if variant not in each._loaded}
        build_side_by_side(library for kernel in made.values() for library in kernel.libraries())
        for launcher, kernel in made.items():
            kernel.load()
            launcher._loaded[wanted[launcher]] = kernel


def _unlock_in_child() -> None:
    """The thread that held the lock does not exist after a fork."""
    global _loading
    _loading = threading.Lock()


os.register_at_fork(after_in_child=_unlock_in_child)
