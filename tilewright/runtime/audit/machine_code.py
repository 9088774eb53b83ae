"""Read a compiled GPU kernel: what it needs of the card, and which instructions it uses."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from typing import Any

import triton

_NVIDIA_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)")
_AMD_INSTRUCTION = re.compile(r"^\s+([a-z]\w+)", re.MULTILINE)
# Each kind of instruction, by its NVIDIA and AMD names.
_KINDS = {
    "tensor_core": r"[HDIQ]MMA|[HIQ]GMMA|UTC\w*MMA|v_mfma",
    "async_copy": r"LDGSTS|UTMALDG",
    "wide_load": r"LDG\..*128|(global|buffer)_load_dwordx4",
    "narrow_load": r"LDG(?!\..*128)(\.|$)|(global|buffer)_load_(?!dwordx4)",
    "spill": r"STL|scratch_store",
}
_DOT = re.compile(r"\b(tt\.dot|ttng\.warp_group_dot|ttng\.tc_gen5_mma) ")
_WAITING_TILE_LOAD = re.compile(r"\btt\.load .*tensor<\d+x\d+x!tt\.ptr<b?f16>|\btt\.descriptor_load ")


@dataclass(frozen=True)
class MachineCode:
    """`instructions` maps each kind that occurs to its mnemonics and their counts. `spilled_bytes` are a thread's."""

    threads: int
    registers: int
    spilled_bytes: int
    shared_bytes: int
    tensor_memory_columns: int
    instructions: dict[str, dict[str, int]]
    waiting_operands: int
    has_asserts: bool
    uses_tf32: bool

    def count(self, kind: str) -> int:
        return sum(self.instructions.get(kind, {}).values())


def read_machine_code(compiled: Any) -> MachineCode:
    metadata = compiled.metadata
    read = _read_amd if metadata.target.backend == "hip" else _read_nvidia
    registers, stack_bytes, mnemonics = read(compiled)
    instructions: dict[str, dict[str, int]] = {}
    for kind, pattern in _KINDS.items():
        if found := Counter(_shortened(name) for name in mnemonics if re.match(pattern, name)):
            instructions[kind] = dict(found)
    return MachineCode(
        threads=metadata.num_warps * metadata.target.warp_size,
        registers=registers,
        spilled_bytes=stack_bytes if "spill" in instructions else 0,
        shared_bytes=metadata.shared,
        tensor_memory_columns=getattr(metadata, "tmem_size", 0) or 0,
        instructions=instructions,
        waiting_operands=_waiting_operands(compiled.asm["ttgir"]),
        has_asserts="tt.assert " in compiled.asm["ttgir"],
        uses_tf32=any("TF32" in name.upper() or "xf32" in name for name in mnemonics)
        or "kind::tf32" in compiled.asm.get("ptx", ""),
    )


def _shortened(mnemonic: str) -> str:
    return mnemonic.split(".")[0] + (".128" if ".128" in mnemonic else "")


def _read_nvidia(compiled: Any) -> tuple[int, int, list[str]]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = _output_of(triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name)
        listing = _output_of(triton.knobs.nvidia.nvdisasm.path, "--print-code", file.name)
    return _number("REG:", usage), _number("STACK:", usage), _NVIDIA_INSTRUCTION.findall(listing)


def _read_amd(compiled: Any) -> tuple[int, int, list[str]]:
    listing = compiled.asm["amdgcn"]
    return (
        _number(".vgpr_count:", listing),
        _number(".private_segment_fixed_size:", listing),
        _AMD_INSTRUCTION.findall(listing),
    )


def _output_of(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _number(label: str, text: str) -> int:
    if not (found := re.search(re.escape(label) + r"\s*(\d+)", text)):
        raise ValueError(f"the compiler's output has no {label}")
    return int(found[1])


def _waiting_operands(gpu_ir: str) -> int:
    """Tile loads that a loop with a dot waits for, because the pipeliner did not make them asynchronous copies."""
    open_loops: list[tuple[int, list[str]]] = []
    waiting = 0
    for line in gpu_ir.splitlines():
        indent = len(line) - len(line.lstrip())
        if open_loops and indent <= open_loops[-1][0]:
            body = open_loops.pop()[1]
            if any(map(_DOT.search, body)):
                waiting += sum(bool(_WAITING_TILE_LOAD.search(each)) for each in body)
        if re.search(r"\bscf\.for ", line):
            open_loops.append((indent, []))
        elif open_loops:
            open_loops[-1][1].append(line)
    return waiting
