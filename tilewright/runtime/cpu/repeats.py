"""Launches of a kind that was seen before, repeated by C. Sorting their arguments in Python is slow."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewright.compiler.frontend import Parameter
from tilewright.runtime.cpu import support
from tilewright.runtime.cpu.compiled import CompiledKernel, thread_count

# A constant that is made anew for each launch has a new key each time.
_MOST_KINDS = 1024
# In these types, any value of the kind that the key notes fits its slot as it is. Others need Python's checks.
_UNCHECKED_TYPES = ("*", "fp", "bf", "i32", "i64")


@functools.cache
def _repeat() -> Callable[..., Any]:
    address = support.address_of(support.load("repeat", "-DLANES=4"), "make_repeat")
    return ctypes.PYFUNCTYPE(*[ctypes.py_object] * 3)(address)(torch.Tensor, torch.nn.Parameter)


class Repeats:
    """The kinds of launch that one kernel has had on the CPU."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self._parameters = tuple((p.name, bool(p.is_constexpr), *[p.default] * p.has_default) for p in parameters)
        self._known: dict[bytes, tuple[Any, ...]] = {}
        self._repeat = _repeat()

    def run(self, grid: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
        """Whether the launch was of a known kind, and so has run."""
        outcome = self._repeat(self._parameters, self._known, grid, args, keywords, thread_count())
        if type(outcome) is tuple:
            raise outcome[0].error(outcome[1])
        return outcome is True

    def learn(self, compiled: CompiledKernel, args: tuple[Any, ...], keywords: dict[str, Any], slots: Any) -> None:
        lesson = self._repeat(self._parameters, {}, (1,), args, keywords, 1)
        passed = zip(compiled.slots, slots, strict=True)
        if not lesson or not all(slot.type.startswith(_UNCHECKED_TYPES) or type(x) is bool for slot, x in passed):
            return
        if len(self._known) >= _MOST_KINDS:
            self._known.clear()
        runner = ctypes.cast(support.grid_runner(), ctypes.c_void_p).value
        codes = ["x" if number in compiled.exclusive else slot.code[0] for number, slot in enumerate(compiled.slots)]
        header = struct.pack("4q", runner, compiled.program, compiled.arena_bytes, bool(compiled.exclusive))
        self._known[lesson[0]] = (header + "".join(codes).encode(), compiled, lesson)
