"""Compile records in a subprocess. A compiler that crashes costs only the launch that it was working on."""

from __future__ import annotations

import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.runtime.audit.disassembly import mnemonics_of
from tilewright.runtime.audit.machine_code import MachineCode, with_instructions
from tilewright.runtime.audit.records import Record, dumps
from tilewright.runtime.audit.rules import Source
from tilewright.runtime.targets import Target

# These would change what is compiled.
_OVERRIDES = ("TRITON_INTERPRET", "TRITON_DEBUG", "TRITON_OVERRIDE_ARCH", "TRITON_F32_DEFAULT")
_DISASSEMBLED_TOGETHER = 32


@dataclass(frozen=True)
class Compiled:
    source: Source
    code: MachineCode


def compile_records(records: Sequence[Record], target: Target) -> Iterator[Compiled | str]:
    """For each record in turn, its code or else why there is none."""
    answers = _answers(records, target)
    while batch := list(itertools.islice(answers, _DISASSEMBLED_TOGETHER)):
        _disassemble([answer for answer in batch if "binary" in answer])
        for answer in batch:
            yield answer.get("error") or _compiled(answer)


def _disassemble(answers: list[dict[str, Any]]) -> None:
    if not answers:
        return
    try:
        listings = mnemonics_of([bytes.fromhex(each["binary"]) for each in answers], answers[0]["architecture"])
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        for answer in answers:
            answer["error"] = f"cannot disassemble: {getattr(error, 'stderr', None) or error}"
        return
    for answer, mnemonics in zip(answers, listings, strict=True):
        answer["mnemonics"] = mnemonics


def _compiled(answer: dict[str, Any]) -> Compiled:
    code = MachineCode(**answer["code"])
    if "mnemonics" in answer:
        code = with_instructions(code, answer["mnemonics"])
    return Compiled(Source(**answer["source"]), code)


def _answers(records: Sequence[Record], target: Target) -> Iterator[dict[str, Any]]:
    done = 0
    while done < len(records):
        for result in _run_worker(records[done:], target):
            done += 1
            yield result


def _run_worker(records: Sequence[Record], target: Target) -> Iterator[dict[str, Any]]:
    environment = {name: value for name, value in os.environ.items() if name not in _OVERRIDES}
    environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)
    with tempfile.TemporaryFile() as request, tempfile.TemporaryFile() as log:
        request.write(dumps((target, list(records))))
        request.seek(0)
        command = [sys.executable, "-m", "tilewright.runtime.audit.worker"]
        with subprocess.Popen(command, stdin=request, stdout=subprocess.PIPE, stderr=log, env=environment) as worker:
            answered = 0
            try:
                for line in worker.stdout or ():
                    answered += 1
                    yield json.loads(line)
            except BaseException:
                worker.kill()
                raise
        if answered < len(records):
            log.seek(0)
            ending = log.read().decode(errors="replace").strip()[-400:]
            yield {"error": f"the compiler's process ended with status {worker.returncode}: {ending}"}
