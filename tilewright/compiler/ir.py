"""Triton's typed IR (TTIR) as plain Python objects."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from tilewright.common.errors import UnsupportedOperationError

# What `tl.debug_barrier` is, in one version of Triton or another.
BARRIERS = ("gpu.barrier", "ttg.barrier")


@dataclass(frozen=True)
class Type:
    """A scalar (empty shape) or a tile. `element` is an MLIR name such as "f32", or "*f32" for a pointer."""

    element: str
    shape: tuple[int, ...] = ()


# The IR is full of circles, so nothing in it prints what it refers to.
@dataclass(eq=False, repr=False)
class Value:
    type: Type
    definition: Operation | None = None
    block: Block | None = None
    users: list[Operation] = field(default_factory=list)


@dataclass(eq=False, repr=False)
class Block:
    arguments: list[Value] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    parent: Operation | None = None

    @property
    def terminator(self) -> Operation:
        return self.operations[-1]


@dataclass(eq=False, repr=False)
class Operation:
    """One operation. Attribute values are kept as MLIR printed them, and a region is its list of blocks."""

    name: str
    operands: list[Value] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    attributes: dict[str, str] = field(default_factory=dict)
    regions: list[list[Block]] = field(default_factory=list)
    successors: list[Block] = field(default_factory=list)
    block: Block | None = None
    location: str = "an unknown line"

    def __repr__(self) -> str:
        return f"<{self.name} at {self.location}>"

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def is_volatile(self) -> bool:
        return self.attributes.get("isVolatile") == "true"

    def integer(self, name: str) -> int:
        return int(self.attributes[name].split(":")[0])

    def integers(self, name: str) -> list[int]:
        """Read an attribute printed as `array<i32: 1, 0>`."""
        _, _, items = self.attributes[name].rstrip(">").partition(":")
        return [int(item) for item in items.split(",") if item.strip()]

    def text(self, name: str) -> str:
        return unescape(self.attributes[name])

    def symbol(self, name: str) -> str:
        """Read an attribute printed as `@name`, or in quotes when the name has unusual characters."""
        printed = self.attributes[name].removeprefix("@")
        return unescape(printed) if printed.startswith('"') else printed

    def walk(self) -> Iterator[Operation]:
        yield self
        for region in self.regions:
            for block in region:
                for operation in block.operations:
                    yield from operation.walk()


@dataclass
class Module:
    entry: Operation
    functions: dict[str, Operation]

    def walk(self) -> Iterator[Operation]:
        return (op for function in self.functions.values() for op in function.walk())


def unsupported(op: Operation, what: str, remedy: str = "It needs a GPU") -> UnsupportedOperationError:
    return UnsupportedOperationError(f"The CPU compiler does not support {what}, used at {op.location}. {remedy}")


def insert(op: Operation, anchor: Operation, *, after: bool = False) -> None:
    assert anchor.block is not None
    op.block, op.location = anchor.block, anchor.location
    op.block.operations.insert(op.block.operations.index(anchor) + after, op)
    for operand in op.operands:
        operand.users.append(op)
    for result in op.results:
        result.definition, result.block = op, op.block


def remove(op: Operation) -> None:
    assert op.block is not None
    op.block.operations.remove(op)
    for operand in op.operands:
        operand.users.remove(op)


def unescape(literal: str) -> str:
    """Decode an MLIR string literal, whose escapes are `\\\\` and one byte in hexadecimal."""
    raw, decoded, position = literal[1:-1].encode(), bytearray(), 0
    while position < len(raw):
        if raw[position] != ord("\\"):
            decoded.append(raw[position])
            position += 1
        elif raw[position + 1] == ord("\\"):
            decoded.append(ord("\\"))
            position += 2
        else:
            decoded.append(int(raw[position + 1 : position + 3], 16))
            position += 3
    return decoded.decode(errors="replace")
