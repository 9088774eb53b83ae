"""Changes to a kernel's IR that keep its results and suit a CPU. They run before it is lowered."""

from __future__ import annotations

from tilewright.compiler.ir import Module
from tilewright.compiler.rewrites.lookahead import prefetch_looked_up_rows
from tilewright.compiler.rewrites.reductions import fuse_reductions


def rewrite_module(module: Module) -> None:
    for function in dict.fromkeys([module.entry, *module.functions.values()]):
        for op in list(function.walk()):
            for block in (block for region in op.regions for block in region):
                fuse_reductions(block)
            if op.name == "scf.for":
                prefetch_looked_up_rows(op)
