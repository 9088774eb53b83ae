"""Where values come from, across loops, branches and calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright.compiler.ir import Block, Module, Operation, Value

# Gives the positions of the operands that an analysis follows through an operation.
Follow = Callable[[Operation], Sequence[int]]


class Sender(NamedTuple):
    """Passes its last operands, or with `later` those before the ones that go to that other block."""

    op: Operation
    later: Block | None = None

    @property
    def stop(self) -> int:
        return len(self.op.operands) - (len(self.later.arguments) if self.later else 0)


@dataclass(eq=False)
class Junction:
    """What any sender passes becomes the last arguments of each block, and the last results of each operation."""

    receivers: list[Block | Operation]
    senders: list[Sender] = field(default_factory=list)

    def widen(self, receiver: Block | Operation, value: Value, sent: Sequence[Value]) -> None:
        """Pass one more value, which `receiver` knows as `value`."""
        for sender, source in zip(self.senders, sent, strict=True):
            sender.op.operands.insert(sender.stop, source)
            source.users.append(sender.op)
        for each in self.receivers:
            received = value if each is receiver else Value(value.type)
            received.definition, received.block = (None, each) if isinstance(each, Block) else (each, each.block)
            _received_by(each).append(received)


class Merge(NamedTuple):
    """A value that is one of `sources`, as control flow decides."""

    junction: Junction
    receiver: Block | Operation
    sources: list[Value]


def _received_by(receiver: Block | Operation) -> list[Value]:
    return receiver.arguments if isinstance(receiver, Block) else receiver.results


def _junctions(operations: Sequence[Operation], module: Module) -> Iterator[Junction]:
    jumps: dict[Block, list[Sender]] = {}
    calls: dict[Operation, list[Operation]] = {}
    for op in operations:
        if op.name == "scf.for":
            body = op.regions[0][0]
            yield Junction([body, op], [Sender(body.terminator), Sender(op)])
        elif op.name == "scf.while":
            (test,), (body,) = op.regions
            yield Junction([test], [Sender(body.terminator), Sender(op)])
            yield Junction([body, op], [Sender(test.terminator)])
        elif op.name == "scf.if":
            yield Junction([op], [Sender(block.terminator) for region in op.regions for block in region])
        elif op.name == "tt.call":
            calls.setdefault(module.functions[op.symbol("callee")], []).append(op)
        for target, later in zip(op.successors, [*op.successors[1:], None], strict=False):
            jumps.setdefault(target, []).append(Sender(op, later))
    for target, senders in jumps.items():
        yield Junction([target], senders)
    for function, callers in calls.items():
        blocks = function.regions[0]
        yield Junction([blocks[0]], [Sender(call) for call in callers])
        yield Junction([*callers], [Sender(each.terminator) for each in blocks if each.terminator.name == "tt.return"])


class Flow:
    def __init__(self, module: Module) -> None:
        self.operations = [op for function in module.functions.values() for op in function.walk()]
        self.merges: dict[Value, Merge] = {}
        for junction in _junctions(self.operations, module):
            for receiver in junction.receivers:
                # A loop's counter has no operand in the yield, which is why that is the first sender.
                passed = min(len(_received_by(receiver)), junction.senders[0].stop)
                for back in range(1, passed + 1):
                    sources = [sender.op.operands[sender.stop - back] for sender in junction.senders]
                    self.merges[_received_by(receiver)[-back]] = Merge(junction, receiver, sources)

    def sources(self, value: Value, follow: Follow) -> list[Value]:
        if value in self.merges:
            return self.merges[value].sources
        op = value.definition
        return [op.operands[position] for position in follow(op)] if op else []

    def upstream(self, values: Iterable[Value], follow: Follow) -> list[Value]:
        """The values, and all that they are made from."""
        found = list(dict.fromkeys(values))
        seen = set(found)
        for value in found:
            for source in self.sources(value, follow):
                if source not in seen:
                    seen.add(source)
                    found.append(source)
        return found
