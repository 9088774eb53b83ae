"""Conversions to and from floats. Each rounds once, as on a GPU, though narrow floats are reached through float32."""

from __future__ import annotations

from tilewright.compiler import elements
from tilewright.compiler.expr import Expr, binary, bitcast, const, convert, node, select, unary

_LARGEST_E5M2 = 57344.0
# The bits of a 64-bit integer that float64 may have no room for.
_LOW_BITS = 0x7FF


def to_nearest(value: Expr, target: str) -> Expr:
    if value.type == "f64" and target in elements.NARROW_FLOATS:
        value = _to_odd_float32(value)
    if target == "f8E5M2":
        # The format has an infinity, but a conversion saturates.
        value = binary("min_nan", binary("max_nan", value, -_LARGEST_E5M2), _LARGEST_E5M2)
    return elements.narrowed(convert(value, elements.register(target)), target)


def toward_zero(value: Expr, target: str) -> Expr:
    nearest = to_nearest(value, target)
    smaller = elements.from_bits(binary("sub", elements.to_bits(nearest, target), 1), target)
    return select(_grew(value, nearest), smaller, nearest)


def integer_to_float(value: Expr, source: str, target: str, *, signed: bool) -> Expr:
    def as_float(integer: Expr, register: str) -> Expr:
        if signed:
            return convert(integer, register)
        if elements.bits(source) < 32:
            return convert(elements.zero_extended(integer, source), register)
        return node("from_unsigned", register, integer)

    # No other narrow float reaches the integers that float32 must round.
    if target != "bf16" or elements.bits(source) < 32:
        return to_nearest(as_float(value, elements.register(target)), target)
    wide = as_float(value, "f64")
    if source == "i64":
        any_low_bit = binary("add", binary("and", value, _LOW_BITS), _LOW_BITS)
        odd = binary("and", binary("or", value, any_low_bit), ~_LOW_BITS)
        wide = select(binary("lt", unary("abs", wide), 2.0**53), wide, as_float(odd, "f64"))
    return to_nearest(wide, target)


def saturated(value: Expr, register: str, *, signed: bool) -> Expr:
    """A float as an integer. As on a GPU, one that is out of range becomes the nearest, and NaN zero."""
    bits = elements.bits(register)
    low, stop = (-(2 ** (bits - 1)), 2 ** (bits - 1)) if signed else (0, 2**bits)
    raised = select(binary("eq", value, value), binary("max", value, low), const(0, value.type))
    inside = convert(raised, register) if signed else node("to_unsigned", register, raised)
    return select(binary("lt", raised, stop), inside, const(stop - 1, register))


def _grew(value: Expr, rounded: Expr) -> Expr:
    return binary("lt", unary("abs", value), unary("abs", convert(rounded, value.type)))


def _to_odd_float32(value: Expr) -> Expr:
    """Truncate, and set the last bit if anything was lost. A second rounding then sees no false tie."""
    nearest = convert(value, "f32")
    truncated = binary("add", bitcast(nearest, "i32"), _grew(value, nearest))
    inexact = binary("ne", convert(nearest, "f64"), value)
    return bitcast(binary("or", truncated, binary("and", inexact, 1)), "f32")
