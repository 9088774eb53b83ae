"""Which accesses walk through memory in order, so that what lies just past them is worth fetching early."""

from __future__ import annotations

import math

from tilewright.runtime.cpu import elements
from tilewright.runtime.cpu.ir import Operation, Value

# A smaller tile says little of what comes next, and a larger one is a block of a matrix.
_STREAMED_BYTES = range(512, 16385)


def is_stream(access: Operation) -> bool:
    tile = (access.result if access.name == "tt.load" else access.operands[1]).type
    size = math.prod(tile.shape) * elements.size(tile.element)
    is_one_row = max(tile.shape, default=1) == math.prod(tile.shape)
    fits = size >= _STREAMED_BYTES.start if is_one_row else size in _STREAMED_BYTES
    return fits and not _may_be_looked_up(access.operands[0])


def _may_be_looked_up(pointer: Value) -> bool:
    """Rows that are found through an index lie anywhere, and their neighbours would only waste bandwidth."""
    sources = [pointer]
    for value in sources:
        if (op := value.definition) is not None:
            if op.name == "tt.load" or op.regions or op.name.startswith(("tt.atomic", "tt.call")):
                return True
            sources += [operand for operand in op.operands if operand not in sources]
        elif value.block is not None and (owner := value.block.parent) is not None and owner.name != "tt.func":
            if owner.name != "scf.for" or value is not value.block.arguments[0]:
                return True
    return False
