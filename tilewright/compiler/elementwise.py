"""The meaning of each IR operation that works on one element at a time, as an expression."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable

from tilewright.compiler import elements, libdevice, rounding
from tilewright.compiler.expr import Expr, binary, bitcast, const, convert, invert, node, select, unary
from tilewright.compiler.ir import Operation, unsupported

Rule = Callable[..., Expr]
RULES: dict[str, Rule] = {}
_TOWARD_ZERO = 0
_PROPAGATE_NAN = 0xFFFF


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _source(op: Operation) -> str:
    return op.operands[0].type.element


def _target(op: Operation) -> str:
    return op.result.type.element


# Results of these always fit their operands' type.
_EXACT = {
    "arith.andi": "and",
    "arith.ori": "or",
    "arith.xori": "xor",
    "arith.minsi": "min",
    "arith.maxsi": "max",
    "arith.shrsi": "shr",
    "arith.remsi": "rem",
    "arith.remf": "rem",
    "arith.minnumf": "min",
    "arith.maxnumf": "max",
    "arith.minimumf": "min_nan",
    "arith.maximumf": "max_nan",
}
_NARROWING = {
    "arith.addi": "add",
    "arith.subi": "sub",
    "arith.muli": "mul",
    "arith.divsi": "div",
    "arith.shli": "shl",
    "arith.addf": "add",
    "arith.subf": "sub",
    "arith.mulf": "mul",
    "arith.divf": "div",
    "tt.precise_divf": "div",
}
_UNSIGNED = {
    "arith.divui": "udiv",
    "arith.remui": "urem",
    "arith.shrui": "ushr",
    "arith.minui": "umin",
    "arith.maxui": "umax",
    "tt.mulhiui": "umulhi",
}
_FUNCTIONS = {f"math.{name}": name for name in "exp exp2 log log2 erf sin cos sqrt floor ceil fma".split()}
_FUNCTIONS |= {"tt.precise_sqrt": "sqrt", "math.absf": "abs", "math.absi": "abs", "arith.negf": "neg"}


@_rule(*_EXACT)
def _exact(op: Operation, left: Expr, right: Expr) -> Expr:
    return binary(_EXACT[op.name], left, right)


@_rule(*_NARROWING)
def _narrowing(op: Operation, left: Expr, right: Expr) -> Expr:
    return elements.narrowed(binary(_NARROWING[op.name], left, right), _target(op))


@_rule(*_UNSIGNED)
def _unsigned(op: Operation, *operands: Expr) -> Expr:
    left, right = (elements.zero_extended(operand, _source(op)) for operand in operands)
    return elements.narrowed(binary(_UNSIGNED[op.name], left, right), _target(op))


@_rule(*_FUNCTIONS)
def _function(op: Operation, *operands: Expr) -> Expr:
    return elements.narrowed(node(_FUNCTIONS[op.name], operands[0].type, *operands), _target(op))


@_rule("math.rsqrt")
def _reciprocal_root(op: Operation, operand: Expr) -> Expr:
    return elements.narrowed(binary("div", const(1, operand.type), unary("sqrt", operand)), _target(op))


@_rule("tt.extern_elementwise")
def _external(op: Operation, *operands: Expr) -> Expr:
    if (meaning := libdevice.meaning_of(op.text("symbol"))) is None:
        raise unsupported(op, f"the external function {op.text('symbol')}", "Use libdevice's, or write it in Triton")
    return elements.narrowed(meaning(elements.register(_target(op)), *operands), _target(op))


@_rule("cpu.saturate")
def _saturate(op: Operation, operand: Expr) -> Expr:
    return rounding.saturated(operand, _target(op), signed=op.attributes["signed"] == "true")


@_rule("tt.clampf")
def _clamp(op: Operation, value: Expr, low: Expr, high: Expr) -> Expr:
    suffix = "_nan" if op.integer("propagateNan") == _PROPAGATE_NAN else ""
    return binary("min" + suffix, binary("max" + suffix, value, low), high)


@_rule("arith.select")
def _select(op: Operation, mask: Expr, chosen: Expr, otherwise: Expr) -> Expr:
    return select(mask, chosen, otherwise)


def _compare(relation: str, left: Expr, right: Expr) -> Expr:
    if relation[-2] == "g":
        return binary(relation.replace("g", "l"), right, left)
    return binary(relation, left, right)


@_rule("arith.cmpi")
def _compare_integers(op: Operation, left: Expr, right: Expr) -> Expr:
    # Sign extension keeps the unsigned order of narrow integers too.
    return _compare("eq ne lt le gt ge ult ule ugt uge".split()[op.integer("predicate")], left, right)


@_rule("arith.cmpf")
def _compare_floats(op: Operation, left: Expr, right: Expr) -> Expr:
    # Predicates 8 to 15 are true on NaN. Each negates one of the first eight, which are false on it.
    predicate = op.integer("predicate")
    negated = predicate >= 8
    if negated:
        predicate = {8: 6, 9: 5, 10: 4, 11: 3, 12: 2, 13: 1, 14: 7, 15: 0}[predicate]
    if predicate == 0:
        result = const(0)
    elif predicate == 6:
        result = binary("or", binary("lt", left, right), binary("lt", right, left))
    elif predicate == 7:
        result = binary("and", binary("eq", left, left), binary("eq", right, right))
    else:
        result = _compare("eq gt ge lt le".split()[predicate - 1], left, right)
    return invert(result) if negated else result


@_rule("arith.extsi", "arith.extf", "tt.int_to_ptr", "tt.ptr_to_int")
def _widen(op: Operation, operand: Expr) -> Expr:
    return convert(operand, elements.register(_target(op)))


@_rule("arith.trunci", "arith.fptosi")
def _to_integer(op: Operation, operand: Expr) -> Expr:
    return elements.narrowed(convert(operand, elements.register(_target(op))), _target(op))


@_rule("arith.extui")
def _widen_unsigned(op: Operation, operand: Expr) -> Expr:
    extend = elements.unsigned_to_i64 if _target(op) == "i64" else elements.zero_extended
    return extend(operand, _source(op))


@_rule("arith.sitofp", "arith.uitofp")
def _from_integer(op: Operation, operand: Expr) -> Expr:
    return rounding.integer_to_float(operand, _source(op), _target(op), signed=op.name == "arith.sitofp")


@_rule("arith.fptoui")
def _to_unsigned(op: Operation, operand: Expr) -> Expr:
    return elements.narrowed(node("to_unsigned", elements.register(_target(op)), operand), _target(op))


@_rule("arith.truncf", "tt.fp_to_fp")
def _convert_float(op: Operation, operand: Expr) -> Expr:
    if "rounding" in op.attributes and op.integer("rounding") == _TOWARD_ZERO:
        return rounding.toward_zero(operand, _target(op))
    return rounding.to_nearest(operand, _target(op))


@_rule("tt.bitcast", "arith.bitcast")
def _bitcast(op: Operation, operand: Expr) -> Expr:
    return elements.from_bits(elements.to_bits(operand, _source(op)), _target(op))


@_rule("tt.addptr")
def _offset_pointer(op: Operation, pointer: Expr, offset: Expr) -> Expr:
    return binary("add", pointer, binary("mul", convert(offset, "i64"), elements.size(_source(op)[1:])))


@_rule("ub.poison")
def _undefined(op: Operation) -> Expr:
    return const(0, elements.register(_target(op)))


@_rule("arith.constant")
def _constant(op: Operation) -> Expr:
    literal = re.sub(r"^dense<(.*)>$", r"\1", op.attributes["value"].split(" : ")[0])
    element = _target(op)
    register = elements.register(element)
    if element == "i1":
        return const(-int(literal not in ("false", "0")))
    if register[0] == "i":
        return const(int(literal), register)
    if element in elements.NARROW_FLOATS:
        if literal.startswith("0x"):
            return elements.from_bits(const(int(literal, 16)), element)
        # The printed digits only identify the value; they are not equal to it.
        value = const(float(literal), register)
        return value if value.data == 0 or math.isinf(value.data) else elements.narrowed(value, element)
    if literal.startswith("0x"):
        width = elements.size(element)
        (number,) = struct.unpack("<f" if width == 4 else "<d", int(literal, 16).to_bytes(width, "little"))
        # A NaN keeps its bits, which may be a mask.
        return (
            bitcast(const(int(literal, 16), f"i{8 * width}"), element) if math.isnan(number) else const(number, element)
        )
    return const(float(literal), register)
