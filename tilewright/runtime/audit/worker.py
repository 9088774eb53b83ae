"""The process that compiles for one target. It replaces Triton's driver, so nothing else may run in it."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import pickle
import sys
from typing import Any

from triton.runtime import driver

from tilewright.compiler import elements, frontend
from tilewright.compiler.parse import parse_module
from tilewright.runtime.audit.disassembly import architecture_of, code_of
from tilewright.runtime.audit.machine_code import read_machine_code
from tilewright.runtime.audit.records import Record
from tilewright.runtime.audit.rules import Source
from tilewright.runtime.audit.stand_in import StandInDriver


def _read_source(record: Record, compiled: Any) -> Source:
    module = parse_module(frontend.typed_ir(record.kernel, compiled.src.signature, compiled.src.constants))
    operations = [op for function in module.functions.values() for op in function.walk()]
    loads = [op.result.type for op in operations if op.name == "tt.load"]
    return Source(
        max((elements.bits(op.operands[0].type.element) for op in operations if op.name == "tt.dot"), default=0),
        [math.prod(load.shape) * elements.size(load.element) for load in loads],
        any(op.name == "tt.assert" for op in operations),
    )


def _compile(record: Record) -> dict[str, Any]:
    compiled = record.kernel.warmup(grid=record.grid, **record.arguments, **record.options)
    source, code = _read_source(record, compiled), read_machine_code(compiled)
    result: dict[str, Any] = {"source": dataclasses.asdict(source), "code": dataclasses.asdict(code)}
    if "cubin" in compiled.asm:
        result |= {"binary": code_of(compiled.asm["cubin"]).hex(), "architecture": architecture_of(compiled.asm["ptx"])}
    return result


def main() -> None:
    """Read a target and records from stdin, and write a line of JSON for each record."""
    # Triton's compilers print to stdout.
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    target, records = pickle.loads(sys.stdin.buffer.read())
    driver.set_active(StandInDriver(target))
    for record in records:
        try:
            result = _compile(record)
        except Exception as error:
            while error.__cause__ is not None and isinstance(error.__cause__, Exception):
                error = error.__cause__
            result = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(result), file=results, flush=True)


if __name__ == "__main__":
    main()
