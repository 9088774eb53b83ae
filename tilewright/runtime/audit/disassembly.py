"""List the instructions of NVIDIA kernels, many at once: the disassembler takes longer to start than to read one."""

from __future__ import annotations

import bisect
import itertools
import re
import struct
import subprocess
import tempfile
from collections.abc import Sequence

import triton

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)")
_INSTRUCTION_BYTES = 16
_IS_EXECUTABLE = 0x4


def code_of(cubin: bytes) -> bytes:
    """The executable sections of a 64-bit ELF file."""
    table, entry_bytes, entries = struct.unpack_from("<Q10xHH", cubin, 0x28)
    sections = [struct.unpack_from("<8xQ8xQQ", cubin, table + number * entry_bytes) for number in range(entries)]
    return b"".join(cubin[start : start + size] for flags, start, size in sections if flags & _IS_EXECUTABLE)


def architecture_of(ptx: str) -> str:
    """The disassembler's name for it, such as SM90a."""
    return "SM" + ptx.partition("\n.target sm_")[2].split(maxsplit=1)[0].rstrip(",")


def output_for(content: bytes, *command: str) -> str:
    with tempfile.NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        return subprocess.run([*command, file.name], capture_output=True, text=True, check=True).stdout


def mnemonics_of(codes: Sequence[bytes], architecture: str) -> list[list[str]]:
    listing = output_for(b"".join(codes), triton.knobs.nvidia.nvdisasm.path, "--no-dataflow", "--binary", architecture)
    ends = list(itertools.accumulate(map(len, codes)))
    found: list[list[str]] = [[] for _ in codes]
    for address, mnemonic in _INSTRUCTION.findall(listing):
        found[bisect.bisect_right(ends, int(address, 16))].append(mnemonic)
    if [len(each) * _INSTRUCTION_BYTES for each in found] != list(map(len, codes)):
        raise ValueError("the disassembler did not list every instruction")
    return found
