"""Launch sparse convolutions. A weight is (output channels, taps, input channels)."""

from __future__ import annotations

from torch import Tensor

from tilewright.kernels.shared.dot import dot_precision
from tilewright.kernels.shared.epilogue import Epilogue
from tilewright.kernels.shared.sizes import (
    accumulator_dtype,
    cdiv,
    has_costly_loads,
    index_type,
    multiples_of_8,
    power_of_two,
)
from tilewright.kernels.sparse.conv import kernels, tiles
from tilewright.kernels.sparse.neighbours.launcher import Pairs, Table
from tilewright.kernels.unplanned import activation_constants, sum_splits, target_of
from tilewright.runtime.launch import launch


def convolve(x: Tensor, weight: Tensor, table: Table, epilogue: Epilogue) -> None:
    """The input gradient is this too, with the reverse table and the weight's first and last axes swapped."""
    (width, taps, depth), (count, _, height), target = weight.shape, table.sources.shape, target_of(x)
    if weight.stride(0) != 1 and weight.stride(2) != 1:
        weight = weight.contiguous()
    x, bias = x.contiguous(), None if epilogue.bias is None else epilogue.bias.contiguous()
    index = index_type(x, weight, epilogue.out, table.sources)
    tile = tiles.sparse_conv(target, height, width, depth, x.dtype, has_costly_loads(index, depth, width))
    launch(
        kernels.sparse_conv_kernel,
        (count * cdiv(width, tile.n),),
        *(x, weight, bias, epilogue.out, epilogue.pre, *table, weight.stride(), len(table.order), taps, depth, width),
        *activation_constants(epilogue.activation),
        MULTIPLES_OF_8=multiples_of_8(target, depth, width, *weight.stride()),
        PRECISION=dot_precision(target, x.dtype, "conv"),
        INDEX=index,
        **tile.options(target, x.dtype),
    )


def weight_grad(grad: Tensor, x: Tensor, pairs: Pairs, out: Tensor) -> None:
    """Write a contiguous `out`."""
    if not out.numel():
        return
    x, grad, target, (width, taps, depth) = x.contiguous(), grad.contiguous(), target_of(x), out.shape
    costly_loads = has_costly_loads(index_type(x, grad), depth, width)
    tile = tiles.sparse_weight_grad(target, power_of_two(len(pairs.readers)), taps, width, depth, x.dtype, costly_loads)
    partials = out
    if tile.splits > 1:
        partials = x.new_empty((1, tile.splits, width, taps * depth), dtype=accumulator_dtype(x.dtype))
    launch(
        kernels.sparse_weight_grad_kernel,
        (tile.splits * taps * tile.tiles_in(width, depth),),
        *(x, grad, partials, *pairs, taps, depth, width, tile.splits),
        MULTIPLES_OF_8=multiples_of_8(target, depth, width),
        PRECISION=dot_precision(target, x.dtype, "conv"),
        INDEX=index_type(x, grad, partials),
        **tile.options(target, x.dtype),
    )
    if partials is not out:
        sum_splits(partials, Epilogue(out))
