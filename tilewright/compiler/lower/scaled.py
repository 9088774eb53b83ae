"""tt.dot_scaled: the operands are unpacked and scaled in float32, and then multiplied as any others."""

from __future__ import annotations

import math

from tilewright.compiler.expr import Expr, Tile, binary, bitcast, const, convert, index, select, substitute
from tilewright.compiler.ir import Operation, Value
from tilewright.compiler.lower.context import Context, handles
from tilewright.compiler.lower.dot import multiply

_E2M1 = 4


@handles("tt.dot_scaled")
def _dot_scaled(context: Context, op: Operation) -> None:
    given = iter(op.operands[3:])
    scales = [next(given) if count else None for count in op.integers("operandSegmentSizes")[3:]]
    rank, operands = len(op.result.type.shape), []
    sides = zip(op.operands, scales, ("a", "b"), ("lhs", "rhs"), (rank - 1, rank - 2), strict=False)
    for value, scale, letter, side, k_axis in sides:
        tile = context.tile(value)
        if op.integer(f"{letter}_elem_type") == _E2M1:
            is_along_k = op.attributes.get(f"{side}_k_pack", "true") == "true"
            tile = _unpacked(context, tile, k_axis if is_along_k else 2 * rank - 3 - k_axis)
        if scale is not None:
            tile = Tile(binary("mul", tile.expr, _factors(context, scale, tile.shape, k_axis)), tile.shape)
        operands.append(Tile(context.buffers.materialize(tile), tile.shape))
    multiply(context, op, *operands)


def _unpacked(context: Context, pairs: Tile, axis: int) -> Tile:
    """Each byte holds two floats of four bits, the first in its low half."""
    byte = substitute(context.buffers.materialize(pairs), {axis: binary("shr", index(axis), 1)})
    code = binary("shr", byte, binary("mul", binary("and", index(axis), 1), 4))
    magnitude = binary("and", code, 7)
    normal = bitcast(binary("shl", binary("add", magnitude, 2 * 126), 22), "f32")
    size = select(binary("lt", magnitude, 2), binary("mul", convert(magnitude, "f32"), 0.5), normal)
    signed = binary("or", bitcast(size, "i32"), binary("shl", binary("and", code, 8), 28))
    return Tile(bitcast(signed, "f32"), tuple(extent * (1 + (each == axis)) for each, extent in enumerate(pairs.shape)))


def _factors(context: Context, scale: Value, shape: tuple[int, ...], k_axis: int) -> Expr:
    """Scales are (rows or columns, groups along K). An integer one is a float32's exponent field."""
    tile, last = context.tile(scale), len(shape) - 1
    if tile.expr.type == "i32":
        field = binary("and", tile.expr, 255)
        power = select(binary("eq", field, 0), const(2.0**-127, "f32"), bitcast(binary("shl", field, 23), "f32"))
        tile = Tile(select(binary("eq", field, 255), const(math.nan, "f32"), power), tile.shape)
    group = binary("shr", index(k_axis), (shape[k_axis] // tile.shape[last]).bit_length() - 1)
    return substitute(context.buffers.materialize(tile), {last - 1: index(2 * last - 1 - k_axis), last: group})
