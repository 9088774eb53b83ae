"""Changes to a kernel's IR that keep its results and suit a CPU. They run before it is lowered."""

from __future__ import annotations

from tilewright.compiler.ir import Module
from tilewright.compiler.rewrites.lookahead import prefetch_looked_up_rows
from tilewright.compiler.rewrites.reductions import fuse_reductions

_TO_INTEGER = {"arith.fptosi": "true", "arith.fptoui": "false"}


def rewrite_module(module: Module, is_foreign: bool) -> None:
    for function in dict.fromkeys([module.entry, *module.functions.values()]):
        for op in list(function.walk()):
            for block in (block for region in op.regions for block in region):
                fuse_reductions(block)
            if op.name == "scf.for":
                prefetch_looked_up_rows(op)
            # Triton leaves open what a float out of range becomes, but kernels rely on what a GPU gives.
            if is_foreign and op.name in _TO_INTEGER and op.result.type.element in ("i32", "i64"):
                op.attributes["signed"], op.name = _TO_INTEGER[op.name], "cpu.saturate"
