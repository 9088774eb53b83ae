"""Read a compiled GPU kernel: what it needs of the card, and which instructions it uses."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import triton

from tilewright.runtime.audit.disassembly import output_for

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
    """For an NVIDIA kernel it is complete only after `with_instructions`."""
    metadata, is_amd = compiled.metadata, "amdgcn" in compiled.asm
    if is_amd:
        text, labels = compiled.asm["amdgcn"], (".vgpr_count:", ".private_segment_fixed_size:")
    else:
        command = triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage"
        text, labels = output_for(compiled.asm["cubin"], *command), ("REG:", "STACK:")
    code = MachineCode(
        threads=metadata.num_warps * metadata.target.warp_size,
        registers=_number(labels[0], text),
        spilled_bytes=_number(labels[1], text),
        shared_bytes=metadata.shared,
        tensor_memory_columns=getattr(metadata, "tmem_size", 0) or 0,
        instructions={},
        waiting_operands=_waiting_operands(compiled.asm["ttgir"]),
        has_asserts="tt.assert " in compiled.asm["ttgir"],
        uses_tf32="kind::tf32" in compiled.asm.get("ptx", ""),
    )
    return with_instructions(code, _AMD_INSTRUCTION.findall(text)) if is_amd else code


def with_instructions(code: MachineCode, mnemonics: list[str]) -> MachineCode:
    """A stack that no instruction spills to is no spill."""
    instructions: dict[str, dict[str, int]] = {}
    for kind, pattern in _KINDS.items():
        if found := Counter(_shortened(name) for name in mnemonics if re.match(pattern, name)):
            instructions[kind] = dict(found)
    return replace(
        code,
        instructions=instructions,
        spilled_bytes=code.spilled_bytes if "spill" in instructions else 0,
        uses_tf32=code.uses_tf32 or any("TF32" in name.upper() or "xf32" in name for name in mnemonics),
    )


def _shortened(mnemonic: str) -> str:
    return mnemonic.split(".")[0] + (".128" if ".128" in mnemonic else "")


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
