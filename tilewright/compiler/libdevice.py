"""The meaning of each function of NVIDIA's libdevice, by its symbol. include/libdevice.h holds the C that they call."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from functools import partial

from tilewright.compiler import rounding
from tilewright.compiler.expr import Expr, binary, bitcast, by_lane, const, convert, node, select, unary

# Takes the result's register type, and the operands.
Meaning = Callable[..., Expr]

_MODES = {"rn": "FE_TONEAREST", "rz": "FE_TOWARDZERO", "rd": "FE_DOWNWARD", "ru": "FE_UPWARD"}
_VECTOR = "exp exp2 log log2 erf sin cos sqrt floor ceil fma abs".split()
_VECTOR_IN_FLOAT32 = "tanh pow log1p expm1".split()
_ALIASES = {"fabs": "abs", "llabs": "abs", "nearbyint": "rint", "scalbn": "ldexp", "frsqrt_rn": "rsqrt"}
_ALIASES |= {"isinfd": "isinf", "isnand": "isnan", "isfinited": "finite", "signbitd": "signbit"}
_ALIASES |= {"fast_fdividef": "divide", "fast_tanhf": "tanh", "fmin": "min", "fmax": "max"}

# C for one lane. Functions of floats work in float64, whose result rounds well to float32.
_IN_C = {
    name: f"{name}({{0}})"
    for name in "acos acosh asin asinh atan atanh cbrt cosh erfc exp10 expm1 ilogb j0 j1 lgamma log10 log1p logb sinh "
    "tan tanh tgamma y0 y1".split()
}
_IN_C |= {name: f"{name}({{0}}, {{1}})" for name in "atan2 fdim hypot jn ldexp pow remainder yn".split()}
_IN_C |= {
    "nextafterf": "nextafterf({0}, {1})",
    "nextafter": "nextafter({0}, {1})",
    "rcbrt": "1 / cbrt({0})",
    "rhypot": "1 / hypot({0}, {1})",
    "norm3d": "hypot(hypot({0}, {1}), {2})",
    "norm4d": "hypot(hypot({0}, {1}), hypot({2}, {3}))",
    "rnorm3d": "1 / hypot(hypot({0}, {1}), {2})",
    "rnorm4d": "1 / hypot(hypot({0}, {1}), hypot({2}, {3}))",
    "rcp64h": "1 / {0}",
    "sinpi": "sin_of_half_turns({0})",
    "cospi": "cos_of_half_turns({0})",
    "erfcx": "scaled_erfc({0})",
    "erfinv": "inverse_erf({0})",
    "erfcinv": "inverse_erfc({0})",
    "normcdf": "erfc(-M_SQRT1_2 * {0}) / 2",
    "normcdfinv": "0 - M_SQRT2 * inverse_erfc(2. * {0})",
    "cyl_bessel_i0": "bessel_i(0, {0})",
    "cyl_bessel_i1": "bessel_i(1, {0})",
    "clz": "{0} ? __builtin_clz({0}) : 32",
    "clzll": "{0} ? __builtin_clzll({0}) : 64",
    "popc": "__builtin_popcount({0})",
    "popcll": "__builtin_popcountll({0})",
    "ffs": "__builtin_ffs({0})",
    "ffsll": "__builtin_ffsll({0})",
    "brev": "reversed_bits({0}, 32)",
    "brevll": "reversed_bits({0}, 64)",
    "byte_perm": "chosen_bytes({0}, {1}, {2})",
    "mulhi": "(i64){0} * {1} >> 32",
    "umulhi": "umulhi_i32({0}, {1})",
    "mul64hi": "(__int128){0} * {1} >> 64",
    "umul64hi": "umulhi_i64({0}, {1})",
    "mul24": "({0} << 8 >> 8) * ({1} << 8 >> 8)",
    "umul24": "({0} & 0xffffff) * ({1} & 0xffffff)",
    "hadd": "((i64){0} + {1}) >> 1",
    "rhadd": "((i64){0} + {1} + 1) >> 1",
    "uhadd": "((u64)(u32){0} + (u32){1}) >> 1",
    "urhadd": "((u64)(u32){0} + (u32){1} + 1) >> 1",
    "sad": "max_i32({0}, {1}) - min_i32({0}, {1}) + {2}",
    "usad": "umax_i32({0}, {1}) - umin_i32({0}, {1}) + {2}",
    "double2hiint": "bitcast_f64({0}) >> 32",
    "double2loint": "bitcast_f64({0})",
    "hiloint2double": "bitcast_i64((i64){0} << 32 | (u32){1})",
}
_ROUNDED = {
    "add": "KEPT({0}) + {1}",
    "sub": "KEPT({0}) - {1}",
    "mul": "KEPT({0}) * {1}",
    "div": "KEPT({0}) / {1}",
    "rcp": "1 / KEPT({0})",
    "sqrt": "sqrt(KEPT({0}))",
}
_C_TYPES = {"int": "i32", "uint": "u32", "ll": "i64", "ull": "u64", "float": "f32", "double": "f64"}


def _bits(x: Expr) -> Expr:
    return bitcast(x, "i" + x.type[1:])


def _with_sign_of(size: Expr, x: Expr) -> Expr:
    sign = binary("and", _bits(x), -(2 ** (int(x.type[1:]) - 1)))
    return bitcast(binary("or", _bits(unary("abs", size)), sign), x.type)


def _truncated(x: Expr) -> Expr:
    return _with_sign_of(unary("floor", unary("abs", x)), x)


def _half_away_from_zero(x: Expr) -> Expr:
    whole = unary("floor", size := unary("abs", x))
    return _with_sign_of(select(binary("lt", binary("sub", size, whole), 0.5), whole, binary("add", whole, 1)), x)


def _half_to_even(x: Expr) -> Expr:
    """From this size on, every float is whole."""
    size, large = unary("abs", x), 2.0 ** (23 if x.type == "f32" else 52)
    return select(binary("lt", size, large), _with_sign_of(binary("sub", binary("add", size, large), large), x), x)


def _flag(mask: Expr) -> Expr:
    return binary("and", mask, 1)


def _pow(x: Expr, y: Expr) -> Expr:
    if y.op == "const" and y.data == 2:
        return binary("mul", x, x)
    return node("pow", x.type, x, y) if x.type == y.type == "f32" else by_lane(_IN_C["pow"], x.type, x, y)


_TO_WHOLE: dict[str, Callable[[Expr], Expr]] = {
    "rn": _half_to_even,
    "rz": _truncated,
    "rd": partial(unary, "floor"),
    "ru": partial(unary, "ceil"),
}
_EXPRESSIONS: dict[str, Callable[..., Expr]] = {
    "rsqrt": lambda x: binary("div", const(1, x.type), unary("sqrt", x)),
    "divide": partial(binary, "div"),
    "fmod": partial(binary, "rem"),
    "min": partial(binary, "min"),
    "max": partial(binary, "max"),
    "pow": _pow,
    "powi": _pow,
    "trunc": _truncated,
    "round": _half_away_from_zero,
    "rint": _half_to_even,
    "llround": lambda x: rounding.saturated(_half_away_from_zero(x), "i64", signed=True),
    "llrint": lambda x: rounding.saturated(_half_to_even(x), "i64", signed=True),
    "copysign": _with_sign_of,
    "saturate": lambda x: binary("min", binary("max", x, 0), 1),
    "isnan": lambda x: _flag(binary("ne", x, x)),
    "isinf": lambda x: _flag(binary("eq", unary("abs", x), math.inf)),
    "finite": lambda x: _flag(binary("lt", unary("abs", x), math.inf)),
    "signbit": lambda x: _flag(binary("lt", _bits(x), 0)),
}


def meaning_of(symbol: str) -> Meaning | None:
    if not symbol.startswith("__nv_"):
        return None
    name = symbol.removeprefix("__nv_")
    if "_as_" in name:
        return lambda register, x: bitcast(x, register)
    if name not in _ALIASES and (rounded := re.fullmatch(r"(\w+)_(r[nzdu])", name)):
        return _with_rounding(*rounded.groups())
    # The float32 form of a function ends in f, as erf does in any form.
    for each in (name, name.removeprefix("fast_").removesuffix("f")):
        if found := _by_name(_ALIASES.get(each, each)):
            return found
    return None


def _by_name(name: str) -> Meaning | None:
    def meaning(register: str, *operands: Expr) -> Expr:
        if name in _EXPRESSIONS:
            return _EXPRESSIONS[name](*operands)
        if name in _VECTOR or (name in _VECTOR_IN_FLOAT32 and register == "f32"):
            return node(name, register, *operands)
        return by_lane(_IN_C[name], register, *operands)

    return meaning if name in _EXPRESSIONS or name in _VECTOR or name in _IN_C else None


def _with_rounding(name: str, mode: str) -> Meaning | None:
    source, _, target = name.partition("2")
    if target and _C_TYPES[target][0] != "f":
        return lambda register, x: rounding.saturated(_TO_WHOLE[mode](x), register, signed=target[0] != "u")
    if target:
        code = f"KEPT(({_C_TYPES[source]}){{0}})"
    elif name in ("fma", "fmaf"):
        code = name + "(KEPT({0}), {1}, {2})"
    elif (code := _ROUNDED.get(name[1:], "")) == "":
        return None

    def meaning(register: str, *operands: Expr) -> Expr:
        if mode == "rn" and name[1:] in ("div", "sqrt"):
            return node(name[1:], register, *operands)
        if mode == "rn" and source in ("int", "ll", "double") and target:
            return convert(operands[0], register)
        return by_lane(f"ROUNDING({_MODES[mode]}, {register}, {code})", register, *operands)

    return meaning
