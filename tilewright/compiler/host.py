"""The processor that kernels are built for."""

from __future__ import annotations

import functools
import os
import platform
from dataclasses import dataclass
from pathlib import Path

from tilewright.common.errors import CompileError


@dataclass(frozen=True)
class InstructionSet:
    """`lanes` float32 values fill one of its `registers` vector registers."""

    name: str
    lanes: int
    registers: int


AVX512 = InstructionSet("avx512", 16, 32)
AVX2 = InstructionSet("avx2", 8, 16)
NEON = InstructionSet("neon", 4, 32)
SSE = InstructionSet("sse", 4, 16)
INSTRUCTION_SETS = {each.name: each for each in (AVX512, AVX2, NEON, SSE)}


@functools.cache
def processor() -> dict[str, str]:
    """What /proc/cpuinfo says of the first core."""
    try:
        first_core = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    except OSError:
        return {}
    return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in first_core.splitlines())}


def identity() -> str:
    """Everything that `-march=native` depends on."""
    fields = ("vendor_id", "cpu family", "model", "flags", "CPU implementer", "CPU part", "Features")
    return " ".join([platform.machine(), *(processor().get(field, "") for field in fields)])


def native_flag() -> str:
    return "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"


def native_instruction_set() -> InstructionSet:
    if platform.machine() != "x86_64":
        return NEON
    flags = set(processor().get("flags", "").split())
    return AVX512 if {"avx512bw", "avx512vl"} <= flags else AVX2 if "avx2" in flags else SSE


def instruction_set(name: str | None = None) -> InstructionSet:
    """The one named here or in TILEWRIGHT_CPU_VECTORS, else the host's. A width that the host lacks is emulated."""
    name = name or os.environ.get("TILEWRIGHT_CPU_VECTORS", "").strip().lower()
    if not name:
        return native_instruction_set()
    if name not in INSTRUCTION_SETS:
        raise CompileError(f"TILEWRIGHT_CPU_VECTORS is {name!r}. Use one of: {', '.join(INSTRUCTION_SETS)}")
    return INSTRUCTION_SETS[name]
