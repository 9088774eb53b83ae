"""Launch the elementwise kernels."""

from __future__ import annotations

import torch

from tilewright.compiler.frontend import Kernel
from tilewright.kernels.dense.elementwise.activations import Activation
from tilewright.kernels.dense.elementwise.geometry import map_geometry, sum_geometry
from tilewright.kernels.dense.elementwise.kernels import map_kernel, sum_kernel
from tilewright.kernels.dense.elementwise.tiles import map_tile, sum_tile
from tilewright.kernels.shared.sizes import accumulator_dtype, cdiv, index_type
from tilewright.runtime.launch import launch
from tilewright.runtime.targets import target_of


def map_into(
    outputs: tuple[torch.Tensor, ...],
    formula: Kernel,
    inputs: tuple[torch.Tensor, ...],
    activation: Activation,
    parameter: float = 0.0,
) -> None:
    """Fill outputs of one shape with `formula` of the inputs, which broadcast to it."""
    first, tensors = outputs[0], outputs + inputs
    geometry = map_geometry(*[(tensor.shape, tensor.stride()) for tensor in tensors])
    tile = map_tile(target_of(first), geometry.columns, geometry.is_single_row, geometry.transposes, first.itemsize)
    launch(
        map_kernel,
        (cdiv(geometry.tiles(tile.rows, tile.columns), tile.steps),),
        tensors,
        geometry.columns,
        geometry.layout,
        parameter,
        formula,
        activation.value,
        activation.backward,
        activation.curvature,
        len(outputs),
        index_type(*tensors) if geometry.layout else index_type(first),
        tile.rows,
        tile.columns,
        tile.steps,
        num_warps=tile.num_warps,
    )


def sum_into(out: torch.Tensor, x: torch.Tensor) -> None:
    """Sum `x` over the dimensions along which the contiguous `out` broadcasts to it."""
    if not x.numel():
        out.zero_()
        return
    geometry = sum_geometry(x.shape, x.stride(), out.shape, out.stride())
    tile = sum_tile(target_of(x), geometry.kept, geometry.summed, *geometry[-4:-1], x.itemsize)
    steps = geometry.outer_summed * cdiv(geometry.summed, tile.summed)
    splits = cdiv(steps, tile.steps_per_split)
    partials = splits * geometry.folds
    sums = out if partials == 1 else x.new_empty((partials, *out.shape), dtype=accumulator_dtype(x.dtype))
    launch(
        sum_kernel,
        (cdiv(geometry.kept, tile.kept) * splits * geometry.outer_kept,),
        sums,
        x,
        *geometry[:-4],
        steps,
        tile.steps_per_split,
        out.numel() * geometry.folds,
        0 if geometry.sums_columns else 1,
        index_type(x, sums),
        tile.kept,
        tile.summed,
        num_warps=tile.num_warps,
    )
    if partials > 1:
        sum_into(out, sums)
