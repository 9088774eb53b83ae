"""The processor that kernels are built for."""

from __future__ import annotations

import functools
import os
import platform
from dataclasses import dataclass
from pathlib import Path

from tilewright.common.errors import CompileError

USUAL_CACHE_BYTES = 2**20


@dataclass(frozen=True)
class InstructionSet:
    """`lanes` float32 values fill one of its `registers` vector registers. A host has it if it has all `features`.

    `bfloat16` is the instruction that multiplies that type, if one does. A set that `is_proven` has run on real
    hardware. Any other is tried once on each machine before it is used.
    """

    name: str
    lanes: int
    registers: int
    features: str
    bfloat16: str | None = None
    is_proven: bool = True

    @property
    def masked_sizes(self) -> tuple[int, ...]:
        """The sizes of elements, in bytes, whose loads take a mask at no cost."""
        return {16: (1, 2, 4), 8: (4,)}.get(self.lanes, ())

    @property
    def is_native(self) -> bool:
        return set(self.features.split()) <= _features()


# The best first.
INSTRUCTION_SETS = {
    each.name: each
    for each in (
        InstructionSet("amx", 16, 32, "avx512bw avx512vl avx512_bf16 amx_tile amx_bf16", "tdpbf16ps", is_proven=False),
        InstructionSet("avx512_bf16", 16, 32, "avx512bw avx512vl avx512_bf16", "vdpbf16ps"),
        InstructionSet("avx512", 16, 32, "avx512bw avx512vl"),
        InstructionSet("avx2", 8, 16, "avx2"),
        InstructionSet("sse", 4, 16, "sse2"),
        InstructionSet("neon_bf16", 4, 32, "asimd bf16", "bfdot", is_proven=False),
        InstructionSet("neon", 4, 32, "asimd"),
    )
}


@functools.cache
def processor() -> dict[str, str]:
    """What /proc/cpuinfo says of the first core."""
    try:
        first_core = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    except OSError:
        return {}
    return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in first_core.splitlines())}


@functools.cache
def own_cache_bytes() -> int:
    """The size of a core's second-level cache, or a usual one if the system does not tell."""
    try:
        return 1024 * int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip().removesuffix("K"))
    except (OSError, ValueError):
        return USUAL_CACHE_BYTES


def identity() -> str:
    """Everything that `-march=native` depends on."""
    fields = ("vendor_id", "cpu family", "model", "flags", "CPU implementer", "CPU part", "Features")
    return " ".join([platform.machine(), *(processor().get(field, "") for field in fields)])


def native_flag() -> str:
    return "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"


@functools.cache
def _features() -> set[str]:
    listed = processor().get("flags") or processor().get("Features", "")
    return {"sse2" if platform.machine() == "x86_64" else "asimd", *listed.split()}


def native_instruction_set() -> InstructionSet:
    return next(each for each in INSTRUCTION_SETS.values() if each.is_native)


def native_vectors() -> InstructionSet:
    """The host's set, without its instructions for bfloat16."""
    return next(each for each in INSTRUCTION_SETS.values() if each.is_native and not each.bfloat16)


def instruction_set(name: str | None = None) -> InstructionSet:
    """The one named here or in TILEWRIGHT_CPU_VECTORS, else the host's. One that the host lacks is emulated."""
    name = name or os.environ.get("TILEWRIGHT_CPU_VECTORS", "").strip().lower()
    if not name:
        return native_instruction_set()
    if name not in INSTRUCTION_SETS:
        raise CompileError(f"TILEWRIGHT_CPU_VECTORS is {name!r}. Use one of: {', '.join(INSTRUCTION_SETS)}")
    return INSTRUCTION_SETS[name]
