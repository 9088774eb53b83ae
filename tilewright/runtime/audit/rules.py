"""What makes a compiled launch a fault."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.runtime.audit.machine_code import MachineCode
from tilewright.runtime.audit.records import Record
from tilewright.runtime.targets import Target

MOST_THREADS = 1024
_REGISTERS = 65_536
_TENSOR_MEMORY_COLUMNS = 512
_WIDE_LOAD_BYTES = 16
# Outside matrix kernels, the assembler gives up a few registers on purpose when that lets more blocks run.
_HARMLESS_SPILL_BYTES = 32
# A launch with no tensor this large is bound by its latency, and not by bandwidth.
_STREAM_BYTES = 2**20
# Threads and blocks that a multiprocessor can hold, where that is not 2048 and 32.
_RESIDENT = {"sm_89": (1536, 24)}
_RESERVED_SHARED_BYTES = 1024


@dataclass(frozen=True)
class Demands:
    """`aligned` sizes and addresses are multiples of 16 bytes, with channels last, so nothing excuses slow code."""

    aligned: bool = False
    allows_tf32: bool = False


@dataclass(frozen=True)
class Source:
    """What the kernel asks for, whatever a GPU's compiler makes of it. `tile_loads` has each load's bytes."""

    dot_operand_bits: int
    tile_loads: list[int]
    has_asserts: bool


def occupancy(code: MachineCode, target: Target) -> float:
    """The share of a multiprocessor's threads that this kernel can keep resident."""
    threads, blocks = _RESIDENT.get(target.name, (2048, 32))
    reserved = 0 if target.is_amd else _RESERVED_SHARED_BYTES
    registers = _REGISTERS * (2 if target.is_amd else 1)
    limits = [
        blocks,
        threads // code.threads,
        registers // (max(8, -(-code.registers // 8) * 8) * code.threads),
        (target.shared_memory + reserved) // max(1, code.shared_bytes + reserved),
        _TENSOR_MEMORY_COLUMNS // max(1, code.tensor_memory_columns),
    ]
    return min(limits) * code.threads / threads


def launch_faults(record: Record, target: Target) -> Iterator[str]:
    """Those that show before compiling."""
    threads = record.options.get("num_warps", 4) * target.warp_size
    if threads > MOST_THREADS:
        yield f"{threads} threads in a block, beyond the card's {MOST_THREADS}"
    if target.is_amd and record.grid[0] * threads >= 2**32:
        yield f"a grid of {record.grid[0]} blocks of {threads} threads, beyond the card's 2^32 threads"


def exceeded_limits(code: MachineCode, target: Target) -> Iterator[str]:
    if code.threads > MOST_THREADS:
        yield f"{code.threads} threads in a block, beyond the card's {MOST_THREADS}"
    if code.shared_bytes > target.shared_memory:
        yield f"{code.shared_bytes} bytes of shared memory, beyond the card's {target.shared_memory}"
    if code.tensor_memory_columns > _TENSOR_MEMORY_COLUMNS:
        yield f"{code.tensor_memory_columns} columns of tensor memory, beyond the card's {_TENSOR_MEMORY_COLUMNS}"


def code_faults(record: Record, demands: Demands, source: Source, code: MachineCode, target: Target) -> Iterator[str]:
    yield from exceeded_limits(code, target)
    if code.uses_tf32 and not demands.allows_tf32:
        yield "tf32, which torch's precision setting forbids"
    if source.has_asserts and not code.has_asserts:
        yield "an index check was compiled out; launch with debug=True"
    if not demands.aligned:
        return
    if code.spilled_bytes > (0 if source.dot_operand_bits == 16 else _HARMLESS_SPILL_BYTES):
        yield f"spills {code.spilled_bytes} bytes a thread"
    if source.dot_operand_bits == 16:
        yield from _matrix_faults(code, target)
    elif not source.dot_operand_bits and any(tensor.storage_bytes >= _STREAM_BYTES for tensor in record.tensors()):
        yield from _stream_faults(source, code)


def _matrix_faults(code: MachineCode, target: Target) -> Iterator[str]:
    if not code.count("tensor_core"):
        yield "no tensor-core instruction"
    if not target.is_amd and (code.waiting_operands or not code.count("async_copy")):
        yield "an operand of the main loop is not copied asynchronously"


def _stream_faults(source: Source, code: MachineCode) -> Iterator[str]:
    """Tiles too small to give each thread 128 bits, such as one number for each row, may load narrowly."""
    needed = max(1, sum(size // (code.threads * _WIDE_LOAD_BYTES) for size in source.tile_loads))
    found = code.count("wide_load") + code.instructions.get("async_copy", {}).get("LDGSTS.128", 0)
    if found < needed:
        yield f"loads narrower than 128 bits: {found} of {needed} are wide"
