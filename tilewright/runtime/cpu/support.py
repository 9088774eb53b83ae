"""The C libraries that all kernels share. Each is built when a kernel first needs it."""

from __future__ import annotations

import ctypes
import functools
import subprocess
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tilewright.common.errors import CompileError
from tilewright.compiler.host import INSTRUCTION_SETS, InstructionSet, own_cache_bytes
from tilewright.compiler.lower.dot import LARGEST_SHELF
from tilewright.runtime import cache
from tilewright.runtime.cpu.build import INCLUDE, Library, load_library


class Helper(NamedTuple):
    library: str
    element: str
    widens: bool = False
    is_paired: bool = False


# By the pointer that a kernel calls it through.
HELPERS = {
    "dot_f32": Helper("dot", "f32"),
    "dot_widening": Helper("dot", "f32", widens=True),
    "dot_bf16": Helper("dot", "f32", is_paired=True),
    "dot_f64": Helper("dot", "f64"),
    "dot_i32": Helper("dot", "i32"),
    "transpose32": Helper("transpose", "f32"),
    "transpose64": Helper("transpose", "f64"),
}
_in_use: set[tuple[str, InstructionSet]] = set()
_TRIAL = "import ctypes, sys; sys.exit(bool(ctypes.CDLL(sys.argv[1]).trial()))"


def address_of(library: ctypes.CDLL, function: str) -> int:
    return ctypes.cast(library[function], ctypes.c_void_p).value or 0


def set_pointer(library: ctypes.CDLL, name: str, address: int) -> None:
    ctypes.c_void_p.in_dll(library, name).value = address


def _from_file(name: str, flags: Sequence[str], folder: Path = Path(__file__).parent) -> Library:
    return Library(name, (folder / f"{name}.c").read_text(), flags)


def load(name: str, *flags: str) -> ctypes.CDLL:
    return load_library(_from_file(name, flags))


def helper_flags(helper: Helper, instruction_set: InstructionSet) -> list[str]:
    macros = {
        "ELEMENT": helper.element,
        "IS_FLOAT32": int(helper.element == "f32"),
        "LANES": instruction_set.lanes // (2 if helper.element == "f64" else 1),
        "REGISTERS": instruction_set.registers,
        "SHELF_BYTES": min(LARGEST_SHELF, own_cache_bytes() // 2),
        "WIDENS": int(helper.widens),
        "IS_PAIRED": int(helper.is_paired),
        "HAS_AMX": int(helper.is_paired and instruction_set.bfloat16 == "tdpbf16ps"),
        "EMULATED": int(helper.is_paired and not instruction_set.is_native),
    }
    return [f"-D{name}={value}" for name, value in macros.items()]


def helper_source(pointer: str, instruction_set: InstructionSet) -> Library:
    return _from_file(HELPERS[pointer].library, helper_flags(HELPERS[pointer], instruction_set), INCLUDE)


@functools.cache
def helper_library(pointer: str, instruction_set: InstructionSet) -> ctypes.CDLL:
    helper = HELPERS[pointer]
    build = functools.partial(load_library, helper_source(pointer, instruction_set))
    if not helper.is_paired or not instruction_set.is_native:
        return build()
    try:
        library = build()
        if instruction_set.is_proven or _passes_trial(library._name):
            return library
        fault = "gave wrong results in a trial"
    except CompileError:
        fault = "is unknown to the C compiler"
    # Either of the others takes the same arguments.
    others = (each for each in INSTRUCTION_SETS.values() if each.is_native and each.is_proven)
    substitute = next(each for each in others if each.bfloat16 != instruction_set.bfloat16)
    library = helper_library(pointer if substitute.bfloat16 else "dot_widening", substitute)
    warnings.warn(f"{instruction_set.bfloat16} {fault}, so bfloat16 products use {substitute.name}", stacklevel=2)
    return library


def _passes_trial(path: str) -> bool:
    """In another process, which a refused instruction would kill. The file's name covers the processor and the code."""
    passed = f"trials/{Path(path).stem}"
    if cache.find(passed):
        return True
    if subprocess.run([sys.executable, "-I", "-S", "-c", _TRIAL, path], capture_output=True).returncode:
        return False
    cache.store(passed, b"")
    return True


def helpers_to_build(pointers: Sequence[str], instruction_set: InstructionSet) -> list[Library]:
    return [
        helper_source(pointer, instruction_set) for pointer in pointers if (pointer, instruction_set) not in _in_use
    ]


def helper_address(pointer: str, instruction_set: InstructionSet) -> int:
    _in_use.add((pointer, instruction_set))
    return address_of(helper_library(pointer, instruction_set), HELPERS[pointer].library)


@functools.cache
def grid_library() -> ctypes.CDLL:
    library = load("grid", "-DLANES=4", "-pthread")
    # Looking in torch's library also searches the OpenMP runtime that it was linked with.
    bundled = Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"
    threads = ctypes.CDLL(str(bundled) if bundled.exists() else bundled.name)
    if hasattr(threads, "GOMP_parallel"):
        for function in ("GOMP_parallel", "omp_get_thread_num"):
            set_pointer(library, f"{function}_pointer", address_of(threads, function))
    library.run_grid.argtypes = [ctypes.c_char_p]
    return library


def grid_runner() -> Any:
    return grid_library().run_grid
