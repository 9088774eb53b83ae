"""Compute a second value beside each step of an address: the exact address, or the argument that it started from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from tilewright.compiler.checked.flow import Flow
from tilewright.compiler.ir import Operation, Type, Value, insert

UNKNOWN_ARGUMENT = -1
_VIEWS = {f"tt.{name}" for name in "splat unsplat broadcast expand_dims trans reshape join split cat".split()}
_WRAPPING = {"arith.addi", "arith.subi", "arith.muli", "arith.shli"}
_PASSING = {"arith.minsi", "arith.maxsi", "tt.addptr", "tt.int_to_ptr", "tt.ptr_to_int"}
# Between equal types it changes nothing, so it also serves as a copy.
_EXTEND = "arith.extsi"


def is_pointer(value: Value) -> bool:
    return value.type.element[0] == "*"


def _insert_beside(op: Operation, value: Value) -> None:
    """Where `value` is in scope, the results of `op` are too."""
    if value.definition is not None:
        insert(op, value.definition, after=True)
    else:
        assert value.block is not None
        insert(op, value.block.operations[0])


def argument_number(number: int, result: Value) -> Operation:
    return Operation("arith.constant", [], [result], {"value": str(number)})


class _Twins(ABC):
    def __init__(self, flow: Flow) -> None:
        self.flow = flow

    @abstractmethod
    def follow(self, op: Operation) -> Sequence[int]:
        """The positions of the operands whose twins make the twin of the result."""

    @abstractmethod
    def _element(self, value: Value) -> str: ...

    @abstractmethod
    def _start(self, value: Value, twin: Value) -> Operation:
        """The operation that makes the twin of a value that is followed no further."""

    @abstractmethod
    def _is_copy(self, op: Operation) -> bool:
        """Whether the twin of its result is that of its first operand."""

    def build(self, pointers: Iterable[Value]) -> dict[Value, Value]:
        values = self.flow.upstream(pointers, self.follow)
        # A loop makes a value its own source, so all twins exist before any is defined.
        twins = {value: Value(Type(self._element(value), value.type.shape)) for value in values}
        for value, twin in twins.items():
            op = value.definition
            if merge := self.flow.merges.get(value):
                merge.junction.widen(merge.receiver, twin, [twins[source] for source in merge.sources])
            elif op is None or not (followed := self.follow(op)):
                _insert_beside(self._start(value, twin), value)
            elif self._is_copy(op):
                _insert_beside(Operation(_EXTEND, [twins[op.operands[0]]], [twin]), value)
            else:
                operands = [twins[each] if i in followed else each for i, each in enumerate(op.operands)]
                results = [twin if each is value else Value(twin.type) for each in op.results]
                _insert_beside(Operation(op.name, operands, results, op.attributes), value)
        return twins


def _chosen_or_viewed(op: Operation) -> Sequence[int]:
    if op.name == "arith.select":
        return (1, 2)
    return range(len(op.operands)) if op.name in _VIEWS or (op.name == "tt.bitcast" and is_pointer(op.result)) else ()


class ExactAddresses(_Twins):
    """The same arithmetic in 64 bits. It starts after a division, a right shift or a bitwise operation, which is how
    a hash that wraps on purpose is brought into range."""

    def may_wrap(self, pointer: Value) -> bool:
        return any(
            (op := value.definition) is not None
            and (op.name in _WRAPPING or op.name == "arith.trunci")
            and value.type.element != "i64"
            for value in self.flow.upstream([pointer], self.follow)
        )

    def follow(self, op: Operation) -> Sequence[int]:
        if op.name in _WRAPPING or op.name in _PASSING or self._is_copy(op):
            return range(len(op.operands))
        return _chosen_or_viewed(op)

    def _element(self, value: Value) -> str:
        return value.type.element if is_pointer(value) else "i64"

    def _start(self, value: Value, twin: Value) -> Operation:
        return Operation(_EXTEND, [value], [twin])

    def _is_copy(self, op: Operation) -> bool:
        return op.name == _EXTEND or (op.name == "arith.trunci" and op.result.type.element == "i32")


class Origins(_Twins):
    """Which of the kernel's pointer arguments, counted from 0, a pointer derives from."""

    def __init__(self, flow: Flow, arguments: Sequence[Value]) -> None:
        super().__init__(flow)
        self._numbers = {argument: number for number, argument in enumerate(arguments)}

    def candidates(self, pointer: Value) -> set[int]:
        return {
            self._numbers.get(value, UNKNOWN_ARGUMENT)
            for value in self.flow.upstream([pointer], self.follow)
            if not self.flow.sources(value, self.follow)
        }

    def follow(self, op: Operation) -> Sequence[int]:
        return (0,) if self._is_copy(op) else _chosen_or_viewed(op)

    def _element(self, value: Value) -> str:
        return "i32"

    def _start(self, value: Value, twin: Value) -> Operation:
        return argument_number(self._numbers.get(value, UNKNOWN_ARGUMENT), twin)

    def _is_copy(self, op: Operation) -> bool:
        return op.name in ("tt.addptr", "tt.bitcast")
