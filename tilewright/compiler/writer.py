"""Write C: nested scopes and loops, with each expression computed once, in the outermost loop that can hold it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from tilewright.compiler.affine import step
from tilewright.compiler.expr import Expr, at_start, const, streamed, substitute

# In lines of C. Counting would be much of such a loop's work.
_SHORT_LOOP = 8
# In a tile that is kept in registers.
MOST_VECTORS = 4
_INFIX = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}


@dataclass
class _Scope:
    axis: int | None = None
    counter: str = ""
    vector: bool = False
    # Expressions are not lifted out of a scope with control flow or statements that the kernel itself asked for.
    barrier: bool = False
    is_unrolled: bool = False
    is_independent: bool = False
    lines: list[str] = field(default_factory=list)
    names: dict[tuple[Expr, bool], str] = field(default_factory=dict)


class Writer:
    """A scope's lines join its parent's when it closes, so a line added to an open parent lands before the child."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self._scopes = [_Scope(barrier=True)]
        self._numbers = itertools.count()
        self._local_counts: dict[str, int] = {}

    def text(self) -> str:
        return "\n".join(self._scopes[0].lines)

    def fresh(self, prefix: str) -> str:
        # Without the underscore, the counter i32 would hide the type.
        return f"{prefix}_{next(self._numbers)}"

    def declare_vectors(self, register: str, count: int) -> str:
        """A buffer that is a local array."""
        name = self.fresh("b")
        self._local_counts[name] = count
        # A vector that starts inside it may reach past its end, as in the arena.
        self.line(f"v{register} {name}_vectors[{count // self.lanes + 1}];")
        self.line(f"{register} *const {name} = ({register} *){name}_vectors;")
        return name

    def declare_for_program(self, register: str) -> str:
        """A variable that starts at zero, and keeps its value across all the loops that are open."""
        self._scopes[0].lines.insert(0, f"{register} {(name := self.fresh('v'))} = 0;")
        return name

    def line(self, text: str) -> None:
        self._scopes[-1].lines.append(text)

    @contextmanager
    def _open(self, header: str, scope: _Scope) -> Iterator[None]:
        self._scopes.append(scope)
        yield
        self._scopes.pop()
        if scope.is_unrolled:
            self.line("UNROLLED")
        elif scope.vector and header.startswith("for") and len(scope.lines) <= _SHORT_LOOP:
            self.line("SHORT_LOOP")
        elif scope.is_independent and not scope.vector:
            self.line("INDEPENDENT")
        self._scopes[-1].lines += [f"{header} {{".lstrip(), *("  " + line for line in scope.lines), "}"]

    @contextmanager
    def block(self, header: str = "") -> Iterator[None]:
        with self._open(header, _Scope(barrier=True)):
            yield

    @contextmanager
    def loop(
        self,
        axis: int,
        stop: int | str,
        *,
        start: int | str = 0,
        stride: int = 1,
        vector: bool = False,
        is_independent: bool = False,
    ) -> Iterator[str]:
        """Run over an axis. In a vector loop each value that depends on the axis holds `lanes` elements."""
        counter = self.fresh("i")
        header = (
            f"for (i64 {counter} = {start}; {counter} < {stop}; {counter} += {stride * (self.lanes if vector else 1)})"
        )
        # A tile stays in registers only if every index into it is a constant.
        most = 2 if any(scope.axis is not None for scope in self._scopes) else MOST_VECTORS
        is_unrolled = vector and start == 0 and isinstance(stop, int) and stop <= most * self.lanes
        with self._open(header, _Scope(axis, counter, vector, is_unrolled=is_unrolled, is_independent=is_independent)):
            yield counter

    @contextmanager
    def position(self, axis: int, at: int | str, *, vector: bool = False) -> Iterator[None]:
        """Stand at one index of an axis, as one turn of `loop` would."""
        with self._open("", _Scope(axis, f"(i64)({at})", vector, barrier=True)):
            yield

    @contextmanager
    def nest(
        self, shape: Sequence[int], order: Sequence[int], *, vector: bool = False, is_independent: bool = False
    ) -> Iterator[None]:
        """Run over `order`, outermost first. With `vector`, the last loop is a vector loop if it is long enough."""
        with ExitStack() as loops:
            loops.enter_context(self.block())
            for axis in order:
                wide = vector and axis == order[-1] and shape[axis] >= self.lanes
                loops.enter_context(
                    self.loop(axis, shape[axis], vector=wide, is_independent=is_independent and axis == order[-1])
                )
            yield

    def vector_axis(self) -> int | None:
        return next((scope.axis for scope in self._scopes if scope.vector), None)

    def forget(self) -> None:
        """Compute everything anew from here on: a jump may skip the lines above, or their variables may change."""
        self._scopes[-1].names.clear()

    def scalar(self, expr: Expr) -> str:
        """C for the value, or for that of its first lane inside a vector loop."""
        return self._evaluate(expr, vector=False)

    def value(self, expr: Expr) -> str:
        """C for the value: a vector inside a vector loop, else a scalar."""
        return self._evaluate(expr, vector=self.vector_axis() is not None)

    def c_type(self, register: str) -> str:
        return register if self.vector_axis() is None else "v" + register

    def write(self, place: Expr, expr: Expr) -> None:
        """Store to the buffer element, or the run of them, that the expression `place` reads."""
        target, value = f"{place.data}[{self._offset(place.args[0])}]", self.value(expr)
        self.line(f"{target} = {value};" if self.vector_axis() is None else f"vput_{place.type}(&{target}, {value});")

    def _evaluate(self, expr: Expr, vector: bool) -> str:
        if not vector and expr.op == "const":
            return _literal(expr)
        varies = vector and self.vector_axis() in expr.axes
        if expr.op == "variable" and varies == vector:
            return str(expr.data)
        home = next(scope for scope in reversed(self._scopes) if scope.barrier or scope.axis in expr.axes)
        if (expr, vector) not in home.names:
            if vector and not varies:
                code = f"splat_{expr.type}({self.scalar(expr)})"
            else:
                code = self._code(expr, vector)
            home.names[expr, vector] = name = self.fresh("t")
            home.lines.append(f"{'v' * vector}{expr.type} {name} = {code};")
        return home.names[expr, vector]

    def _code(self, expr: Expr, vector: bool) -> str:
        if expr.op == "index":
            counter = self._counter(expr.data)
            return f"LANE_INDICES + (i32){counter}" if vector else counter
        if expr.op == "read":
            return self._read(expr, vector)
        if expr.op == "borrowed":
            return self._read_borrowed(expr, vector)
        args = [self._evaluate(arg, vector) for arg in expr.args]
        prefix = "v" * vector
        if expr.op in _INFIX:
            return f" {_INFIX[expr.op]} ".join(args)
        if expr.op == "by_lane":
            one = f"({expr.type})({expr.data.format(*(f'({arg})' + '[l]' * vector for arg in args))})"
            return f"({{ v{expr.type} each; FOR_LANES each[l] = {one}; each; }})" if vector else one
        if expr.op == "neg":
            return f"-{args[0]}"
        if expr.op == "swap_lanes":
            return f"SHUFFLE({args[0]}, {args[0]}, {', '.join(str(lane ^ expr.data) for lane in range(self.lanes))})"
        if expr.op in ("convert", "from_unsigned", "to_unsigned"):
            source = f"({prefix}u{expr.args[0].type[1:]})" * (expr.op == "from_unsigned") + args[0]
            target = "u" + expr.type[1:] if expr.op == "to_unsigned" else expr.type
            return f"(v{expr.type})CONVERT({source}, v{target})" if vector else f"({target}){source}"
        return f"{prefix}{expr.op}_{expr.args[-1].type}({', '.join(args)})"

    def _read(self, expr: Expr, vector: bool) -> str:
        offset, axis = expr.args[0], self.vector_axis()
        if not vector or axis is None:
            return f"{expr.data}[{self._offset(offset)}]"
        if step(offset, axis) == 1:
            return f"vget_{expr.type}(&{expr.data}[{self._offset(offset)}])"
        if self._local_counts.get(expr.data) == self.lanes and expr.type == "f32":
            return f"vpermute_f32(vget_f32({expr.data}), {self.value(offset)})"
        return f"vgather_{expr.type}({expr.data}, {self.value(offset)})"

    def _read_borrowed(self, expr: Expr, vector: bool) -> str:
        (storage, size, ahead), (address, *bound), axis = expr.data, expr.args, self.vector_axis()
        if not vector or axis is None:
            guard = "{} >= {} ? 0 : ".format(*map(self.scalar, bound)) if bound else ""
            return f"{guard}load_{storage}({self.scalar(address)})"
        if step(address, axis) == size:
            place = streamed(f"{self.scalar(at_start(address, axis))} + {self._counter(axis)} * {size}", ahead)
            return f"vload_{'below_' if bound else ''}{storage}({', '.join([place, *map(self.value, bound)])})"
        guard = "{}[l] >= {}[l] ? 0 : ".format(*map(self.value, bound)) if bound else ""
        return f"({{ v{expr.type} each; FOR_LANES each[l] = {guard}load_{storage}({self.value(address)}[l]); each; }})"

    def _counter(self, axis: int) -> str:
        return next(scope.counter for scope in reversed(self._scopes) if scope.axis == axis)

    def _offset(self, offset: Expr) -> str:
        """In the 64-bit loop counters where possible. A 32-bit sum might wrap, and would be widened at each use."""
        steps = {axis: step(offset, axis) for axis in sorted(offset.axes)}
        origin = substitute(offset, dict.fromkeys(steps, const(0)))
        if None in steps.values() or origin.op != "const":
            return self.scalar(offset)
        return " + ".join([*(f"{self._counter(axis)} * {each}" for axis, each in steps.items()), str(origin.data)])


def _literal(expr: Expr) -> str:
    if expr.type[0] == "i":
        return f"({expr.type}){expr.data % 2**64}u" if abs(expr.data) >= 2**31 else f"({expr.type}){expr.data}"
    if math.isfinite(expr.data):
        return f"({expr.type}){expr.data.hex()}"
    return f"({expr.type})" + (
        '__builtin_nan("")' if math.isnan(expr.data) else "-" * (expr.data < 0) + "__builtin_inf()"
    )
