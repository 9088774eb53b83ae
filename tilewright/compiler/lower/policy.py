"""Which tiles get a buffer. The others stay expressions, and are computed again by each loop that reads them."""

from __future__ import annotations

from tilewright.compiler.elementwise import RULES
from tilewright.compiler.expr import Expr, subexpressions
from tilewright.compiler.ir import Operation, Value

_VIEWS = ("tt.expand_dims", "tt.broadcast", "tt.trans", "tt.split", "tt.join")
_READS = ("read", "borrowed", "global")
_DIVISIONS = ("div", "rem", "udiv", "urem")
_SLOW = {"div", "rem", "sqrt", "exp", "exp2", "log", "log2", "erf", "sin", "cos"}
_SLOW |= {"tanh", "pow", "log1p", "expm1", "by_lane"}
# In additions: about what a trip through a buffer costs.
_BUFFER_COST = 4
# Expressions are walked by recursion.
_DEEPEST = 100


def is_costly(expr: Expr) -> bool:
    """Only floats count. An address or a mask in a buffer would hide that an access is contiguous."""
    parts = (part for part in subexpressions(expr) if part.axes and part.type[0] == "f" and part.op not in _READS)
    return sum(_BUFFER_COST if part.op in _SLOW else 1 for part in parts) >= _BUFFER_COST


def _is_long_lookup(expr: Expr) -> bool:
    """Integers along one axis that come from a buffer anyway, so that buffering them hides no contiguity."""
    parts = [part for part in subexpressions(expr) if part.axes]
    return len(expr.axes) == 1 and len(parts) > _BUFFER_COST and any(part.op in _READS for part in parts)


def is_lazy(op: Operation) -> bool:
    return (
        op.name in RULES
        or op.name in _VIEWS
        or (op.name == "tt.reduce" and op.operands[0].type.shape[op.integer("axis")] == 1)
    )


def _repeats(user: Operation, value: Value) -> bool:
    """Whether `user` reads each element more than once."""
    if user.name == "tt.broadcast":
        return True
    block = user.block
    while block is not None and block is not value.block and block.parent is not None:
        if block.parent.name in ("scf.for", "scf.while"):
            return True
        block = block.parent.block
    return False


def _count_dots(value: Value) -> int:
    """That multiply this tile or its transpose."""
    return sum(
        _count_dots(user.result) if user.name == "tt.trans" else user.name == "tt.dot" and value in user.operands[:2]
        for user in value.users
    )


class Policy:
    def __init__(self) -> None:
        self._sinks: dict[Operation, frozenset[Operation]] = {}

    def deserves_buffer(self, value: Value, expr: Expr) -> bool:
        if not expr.axes or expr.op == "global":
            return False
        if expr.depth > _DEEPEST or (expr.type[0] == "i" and expr.op in _DIVISIONS):
            return True
        if value.type.element in ("i32", "i64") and _is_long_lookup(expr):
            return any(_repeats(user, value) for user in value.users)
        if expr.op in _READS:
            return False
        if value.type.element in ("f32", "f64") and _count_dots(value) > 1:
            # Each would store its operand anyway.
            return True
        if not is_costly(expr):
            return False
        if any(_repeats(user, value) for user in value.users):
            return True
        sinks = {self._sinks_of(user) for user in value.users}
        # Where all users lead to the same loops, a later value serves those loops better.
        return len(sinks) > 1

    def is_read_once(self, value: Value) -> bool:
        return len(frozenset().union(*map(self._sinks_of, value.users))) == 1

    def _sinks_of(self, start: Operation) -> frozenset[Operation]:
        """The operations whose loops would evaluate this one."""
        pending = [start]
        while pending:
            op = pending[-1]
            users = [user for result in op.results for user in result.users] if is_lazy(op) else []
            if unknown := [user for user in users if user not in self._sinks]:
                pending += unknown
                continue
            self._sinks[op] = frozenset().union(*map(self._sinks.__getitem__, users)) if users else frozenset({op})
            pending.pop()
        return self._sinks[start]
