"""Launch cross entropy. Logits are (batch, classes, ...), and a float target holds probabilities."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tilewright.kernels.dense.cross_entropy import kernels
from tilewright.kernels.dense.cross_entropy.tiles import cross_entropy_tile
from tilewright.kernels.shared.rows import packed_row_strides, rows_of
from tilewright.kernels.shared.sizes import accumulator_dtype, index_type
from tilewright.kernels.unplanned import target_of
from tilewright.runtime.launch import launch
from tilewright.runtime.pages import in_huge_pages

_STATS_PER_ROW = 3
_PARTIALS_BLOCK = 1024


def empty_outputs(x: torch.Tensor, reduction: str, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The loss, and the statistics that the backward pass needs."""
    row_count, _, *extra = x.shape
    loss = x.new_empty((row_count, *extra) if reduction == "none" else (), dtype=dtype)
    for size in extra:
        row_count = row_count * size
    return loss, x.new_empty(_STATS_PER_ROW * row_count + int(reduction != "none"), dtype=accumulator_dtype(dtype))


def cross_entropy(
    x: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: str,
    ignore_index: int,
    smoothing: float,
    dtype: torch.dtype,
) -> tuple[torch.Tensor, torch.Tensor]:
    loss, stats = empty_outputs(x, reduction, dtype)
    shape, row_count = x.shape, stats.numel() // _STATS_PER_ROW
    rows = rows_of(shape, 1, x.stride(), _broadcast_strides(target, shape), packed_row_strides(shape, 1))
    tile = cross_entropy_tile(target_of(x), *rows.sizes[:2], rows.interleaved, dtype == torch.float64)
    programs = rows.programs(tile.rows)
    # A lone program writes the total itself.
    partials = None if reduction == "none" or programs == 1 else stats.new_empty(2 * programs)
    launch(
        kernels.cross_entropy_forward,
        (programs,),
        x,
        target,
        weight,
        loss,
        stats,
        partials,
        rows.sizes,
        *rows.strides,
        None if weight is None else weight.stride(0),
        row_count,
        ignore_index,
        1.0 - smoothing,
        smoothing / max(shape[1], 1),
        SMOOTHED=smoothing > 0,
        REDUCTION=reduction,
        BLOCK_ROWS=tile.rows,
        BLOCK_COLUMNS=tile.columns,
        INDEX=index_type(x, target, weight, stats),
        num_warps=tile.warps,
        debug=True,
        sanitize_overflow=False,
    )
    if partials is not None:
        total_into(loss, stats, partials, reduction)
    return loss, stats


def total_into(loss: torch.Tensor, stats: torch.Tensor, partials: torch.Tensor, reduction: str) -> None:
    """`partials` is some losses and then as many denominators. The total of those becomes the last of `stats`."""
    count, row_count, mean = partials.numel() // 2, stats.numel() // _STATS_PER_ROW, reduction == "mean"
    launch(kernels.cross_entropy_total, (1,), partials, loss, stats, count, row_count, mean, _PARTIALS_BLOCK)


def empty_gradients(
    x: torch.Tensor, target: torch.Tensor, stats: torch.Tensor, wanted: Sequence[bool]
) -> tuple[torch.Tensor | None, ...]:
    """For the logits, the probabilities and each row's share of the weights. All follow the logits' layout."""
    dtypes = x.dtype, target.dtype, stats.dtype
    return tuple(
        in_huge_pages(torch.empty_like(x, dtype=dtype)) if want else None
        for want, dtype in zip(wanted, dtypes, strict=True)
    )


def cross_entropy_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    stats: torch.Tensor,
    reduction: str,
    ignore_index: int,
    smoothing: float,
    wanted: Sequence[bool],
) -> tuple[torch.Tensor | None, ...]:
    outputs = empty_gradients(x, target, stats, wanted)
    gradients_into(outputs, grad, x, target, weight, stats, reduction, ignore_index, smoothing)
    return outputs


def gradients_into(
    outputs: Sequence[torch.Tensor | None],
    grad: torch.Tensor,
    x: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    stats: torch.Tensor,
    reduction: str,
    ignore_index: int,
    smoothing: float,
) -> None:
    """The outputs are those of `empty_gradients`, in any dtype and one layout. The first may be `x` itself."""
    shape = x.shape
    rows = rows_of(
        shape,
        1,
        x.stride(),
        _broadcast_strides(target, shape),
        _broadcast_strides(grad, shape) if reduction == "none" else None,
        packed_row_strides(shape, 1),
        next(output for output in outputs if output is not None).stride(),
    )
    tile = cross_entropy_tile(target_of(x), *rows.sizes[:2], rows.interleaved, stats.dtype == torch.float64)
    launch(
        kernels.cross_entropy_backward,
        (rows.programs(tile.rows),),
        x,
        target,
        weight,
        grad,
        stats,
        *outputs,
        rows.sizes,
        *rows.strides,
        None if weight is None else weight.stride(0),
        stats.numel() // _STATS_PER_ROW,
        ignore_index,
        1.0 - smoothing,
        smoothing / max(shape[1], 1),
        MEAN=reduction == "mean",
        BLOCK_ROWS=tile.rows,
        BLOCK_COLUMNS=tile.columns,
        INDEX=index_type(x, target, weight, grad, stats),
        num_warps=tile.warps,
    )


def _broadcast_strides(tensor: torch.Tensor, shape: torch.Size) -> tuple[int, ...]:
    """Its strides against the logits. A tensor without the class dimension repeats along it."""
    strides = tensor.stride()
    return strides if len(strides) == len(shape) else (strides[0], 0, *strides[1:])
