"""The C libraries that all kernels share. Each is built when a kernel first needs it."""

from __future__ import annotations

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch

from tilewright.compiler.host import InstructionSet
from tilewright.runtime.cpu.build import INCLUDE, load_library

# The pointer that a kernel calls through: the library, and its element type.
HELPERS = {
    "dot_f32": ("dot", "f32"),
    "dot_f64": ("dot", "f64"),
    "dot_i32": ("dot", "i32"),
    "transpose32": ("transpose", "f32"),
    "transpose64": ("transpose", "f64"),
}


def address_of(library: ctypes.CDLL, function: str) -> int:
    return ctypes.cast(library[function], ctypes.c_void_p).value or 0


def set_pointer(library: ctypes.CDLL, name: str, address: int) -> None:
    ctypes.c_void_p.in_dll(library, name).value = address


def load(name: str, *flags: str, folder: Path = Path(__file__).parent) -> ctypes.CDLL:
    return load_library(name, (folder / f"{name}.c").read_text(), flags)


@functools.cache
def helper_address(pointer: str, instruction_set: InstructionSet) -> int:
    name, element = HELPERS[pointer]
    library = load(
        name,
        f"-DELEMENT={element}",
        f"-DIS_FLOAT32={int(element == 'f32')}",
        f"-DLANES={instruction_set.lanes // (2 if element == 'f64' else 1)}",
        f"-DREGISTERS={instruction_set.registers}",
        folder=INCLUDE,
    )
    return address_of(library, name)


@functools.cache
def grid_runner() -> Any:
    library = load("grid", "-DLANES=4", "-pthread")
    # Looking in torch's library also searches the OpenMP runtime that it was linked with.
    bundled = Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"
    threads = ctypes.CDLL(str(bundled) if bundled.exists() else bundled.name)
    if hasattr(threads, "GOMP_parallel"):
        for function in ("GOMP_parallel", "omp_get_thread_num"):
            set_pointer(library, f"{function}_pointer", address_of(threads, function))
    library.run_grid.argtypes = [ctypes.c_char_p]
    return library.run_grid
