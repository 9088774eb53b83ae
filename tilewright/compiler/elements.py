"""How each of Triton's element types is held in a register and laid out in memory."""

from __future__ import annotations

from tilewright.compiler.expr import Expr, binary, bitcast, convert, node

NARROW_FLOATS = {"f16": "f16", "bf16": "bf16", "f8E4M3FN": "e4m3", "f8E5M2": "e5m2"}
_BITS = {"f16": 16, "bf16": 16, "f8E4M3FN": 8, "f8E5M2": 8, "f32": 32, "f64": 64}
_BITS |= {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64}


def is_supported(element: str) -> bool:
    return element.lstrip("*") in _BITS


def bits(element: str) -> int:
    return 64 if element[0] == "*" else _BITS[element]


def size(element: str) -> int:
    """Bytes in memory."""
    return max(1, bits(element) // 8)


def register(element: str) -> str:
    return ("i" if element[0] in "i*" else "f") + ("64" if bits(element) == 64 else "32")


def storage(element: str) -> str:
    """The suffix of the C functions that load and store it."""
    if element[0] == "*":
        return "i64"
    return NARROW_FLOATS.get(element, element)


def narrowed(value: Expr, element: str) -> Expr:
    """Round or wrap a register to what `element` can hold."""
    if element in NARROW_FLOATS:
        return node("round_" + NARROW_FLOATS[element], "f32", value)
    if bits(element) < 32:
        unused = 32 - bits(element)
        return binary("shr", binary("shl", value, unused), unused)
    return value


def before_rounding(value: Expr, element: str) -> Expr:
    """Drop a last rounding to `element`, for a consumer that rounds to it anyway."""
    return value.args[0] if value.op == f"round_{NARROW_FLOATS.get(element)}" else value


def zero_extended(value: Expr, element: str) -> Expr:
    return binary("and", value, (1 << bits(element)) - 1) if bits(element) < 32 else value


def unsigned_to_i64(value: Expr, element: str) -> Expr:
    return binary("and", convert(value, "i64"), (1 << bits(element)) - 1)


def to_bits(value: Expr, element: str) -> Expr:
    """The bit pattern, as the integer type of the same width."""
    if element in NARROW_FLOATS:
        return narrowed(node("encode_" + NARROW_FLOATS[element], "i32", value), f"i{bits(element)}")
    return bitcast(value, "i" + value.type[1:])


def from_bits(pattern: Expr, element: str) -> Expr:
    if element in NARROW_FLOATS:
        return node("decode_" + NARROW_FLOATS[element], "f32", zero_extended(pattern, f"i{bits(element)}"))
    return bitcast(pattern, register(element))
