"""Compile kernels for a GPU that is not there, and read what they would need of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilewright.common.text import format_table
from tilewright.runtime.audit import rules
from tilewright.runtime.audit.disassembly import architecture_of, code_of, mnemonics_of
from tilewright.runtime.audit.machine_code import MachineCode, read_machine_code, with_instructions
from tilewright.runtime.audit.stand_in import StandInDriver
from tilewright.runtime.targets import GPU_TARGETS, Target
from tilewright.triton.routing import inspector, setting
from tilewright.triton.switch import enable

CARDS = {"A100": "sm_80", "RTX4090": "sm_89", "H100": "sm_90", "H200": "sm_90", "B200": "sm_100", "MI300X": "gfx942"}


@dataclass(frozen=True)
class AuditedKernel:
    """`registers` and `spilled_bytes` are a thread's. With a fault, it would not launch on the card."""

    name: str
    constants: dict[str, Any]
    num_warps: int
    num_stages: int
    registers: int
    spilled_bytes: int
    shared_bytes: int
    occupancy: float
    uses_tensor_cores: bool
    faults: list[str]
    warnings: list[str]


@dataclass(frozen=True)
class Audit:
    target: str
    kernels: list[AuditedKernel]

    @property
    def faults(self) -> list[str]:
        return [f"{kernel.name}: {fault}" for kernel in self.kernels for fault in kernel.faults]

    def __str__(self) -> str:
        header = "kernel, constants, warps, stages, registers, spilled, shared, occupancy, tensor cores, remarks"
        rows = [
            [
                each.name, " ".join(f"{name}={value}" for name, value in each.constants.items()), each.num_warps,
                each.num_stages, each.registers, each.spilled_bytes, each.shared_bytes, f"{each.occupancy:.0%}",
                "yes" if each.uses_tensor_cores else "no", "; ".join(each.faults + each.warnings),
            ]
            for each in self.kernels
        ]  # fmt: skip
        return f"Compiled for {self.target}, and not run.\n{format_table(header.split(', '), rows)}"


def audit(launches: Callable[[], object], gpu: str = "H100") -> Audit:
    """Call the function, and compile for that GPU each kernel that it launches. None of them is run."""
    name = CARDS.get(gpu.upper().replace(" ", ""), gpu.lower())
    if name not in GPU_TARGETS:
        raise ValueError(f"There is no GPU {gpu!r} to audit for. Use one of: {', '.join([*CARDS, *GPU_TARGETS])}")
    target, found = GPU_TARGETS[name], {}

    def inspect(kernel: Any, arguments: dict[str, Any], compile_only: Callable[[object], Any]) -> Any:
        compiled = compile_only(StandInDriver(target))
        if compiled.hash not in found:
            constants = {
                each.name: arguments.get(each.name, each.default) for each in kernel.params if each.is_constexpr
            }
            found[compiled.hash] = _audited(kernel.__name__, constants, compiled, target)
        return compiled

    with enable(), setting(inspector, inspect):
        launches()
    return Audit(name, list(found.values()))


def _audited(name: str, constants: dict[str, Any], compiled: Any, target: Target) -> AuditedKernel:
    code, metadata = read_machine_code(compiled), compiled.metadata
    if "cubin" in compiled.asm:
        (mnemonics,) = mnemonics_of([code_of(compiled.asm["cubin"])], architecture_of(compiled.asm["ptx"]))
        code = with_instructions(code, mnemonics)
    return AuditedKernel(
        name, constants, metadata.num_warps, metadata.num_stages, code.registers, code.spilled_bytes, code.shared_bytes,
        rules.occupancy(code, target), bool(code.count("tensor_core")), list(rules.exceeded_limits(code, target)),
        _warnings(code, has_dot="tt.dot" in compiled.asm["ttir"]),
    )  # fmt: skip


def _warnings(code: MachineCode, has_dot: bool) -> list[str]:
    spills = [f"spills {code.spilled_bytes} bytes a thread"] if code.spilled_bytes else []
    return spills + (["a dot without tensor cores"] if has_dot and not code.count("tensor_core") else [])
