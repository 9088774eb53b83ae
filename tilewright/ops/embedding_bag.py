"""Sums, means and maxima of bags of a table's rows."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.common.errors import KernelAssertionError
from tilewright.kernels.shared.gather import gather
from tilewright.kernels.shared.segments import sum_rows_by_id
from tilewright.kernels.tables import embedding_bag as kernels
from tilewright.kernels.tables.embedding_bag import Bags
from tilewright.kernels.tiling.sizes import accumulator_dtype
from tilewright.ops.checks import autocast, autocast_dtype, check_floats
from tilewright.ops.embedding import (
    ID_DTYPES,
    check_companion,
    check_gradient_options,
    define_table_gradient,
    empty_table_gradient,
    id_error,
    padding_row,
    renormalize,
    sparse_table,
)
from tilewright.ops.library import define
from tilewright.runtime.executor import planned

MODES = ("sum", "mean", "max")
# The position of each maximum is kept in 32 bits.
MOST_IDS_FOR_MAX = 2**31
_locate, _gather = planned(kernels.locate), planned(gather)


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """Like `torch.nn.functional.embedding_bag`. A maximum can have a sparse gradient too."""
    check_companion("embedding_bag", "input", input, weight)
    check_floats("embedding_bag", weight=weight)
    if weight.dim() != 2:
        raise ValueError(f"embedding_bag: weight must be 2-D, but has shape {list(weight.shape)}")
    if mode not in MODES:
        raise ValueError(f"embedding_bag: mode must be one of {', '.join(MODES)}, not {mode!r}")
    if mode == "max" and scale_grad_by_freq:
        raise ValueError("embedding_bag: mode 'max' does not support scale_grad_by_freq")
    if per_sample_weights is not None:
        if autocast_dtype(weight) is not None:
            # Weights that a layer computed are 16-bit there, while the table stays as it is.
            per_sample_weights = autocast(per_sample_weights, weight.dtype)
        _check_sample_weights(per_sample_weights, input, weight, mode)
    if input.is_nested and input.dim() == 2:
        jagged: Any = input
        if jagged.lengths() is not None:
            raise NotImplementedError("embedding_bag: a jagged input must have no gaps. Call contiguous() on it")
        input, offsets, include_last_offset = jagged.values(), jagged.offsets(), True
        per_sample_weights = None if per_sample_weights is None else per_sample_weights.values()
    input = _checked_ids(input, offsets, weight, include_last_offset)
    padding = padding_row("embedding_bag", padding_idx, weight.shape[0], RuntimeError)
    if max_norm is not None:
        renormalize(weight, input, max_norm, norm_type)
    closed = include_last_offset and offsets is not None
    return _embedding_bag(
        weight, per_sample_weights, input, offsets, closed, mode, padding, scale_grad_by_freq, sparse
    )[0]


def _check_sample_weights(sample_weights: Tensor, input: Tensor, weight: Tensor, mode: str) -> None:
    check_companion("embedding_bag", "per_sample_weights", sample_weights, weight)
    if sample_weights.shape != input.shape:
        raise ValueError(
            f"embedding_bag: per_sample_weights must have the input's shape {list(input.shape)}, "
            f"but has {list(sample_weights.shape)}"
        )
    if mode != "sum":
        raise NotImplementedError(f"embedding_bag: per_sample_weights is only supported for mode 'sum', not {mode!r}")
    if sample_weights.dtype != weight.dtype:
        raise RuntimeError(
            "embedding_bag: weight and per_sample_weights must have the same dtype, "
            f"not {weight.dtype} and {sample_weights.dtype}"
        )


def _checked_ids(input: Tensor, offsets: Tensor | None, weight: Tensor, closed: bool) -> Tensor:
    """As in torch, one of ids and offsets may be a narrower integer if the other is int32 or int64."""
    if input.dim() not in (1, 2):
        raise ValueError(f"embedding_bag: input must be 1-D or 2-D, but has shape {list(input.shape)}")
    if input.dim() == 2 and offsets is not None:
        raise ValueError("embedding_bag: each row of a 2-D input is a bag, so offsets must be None")
    dtype = input.dtype
    if input.dim() == 1:
        if not isinstance(offsets, Tensor) or offsets.dim() != 1:
            raise ValueError("embedding_bag: a 1-D input needs offsets, as a 1-D tensor")
        check_companion("embedding_bag", "offsets", offsets, weight)
        if closed and offsets.shape[0] == 0:
            raise RuntimeError("embedding_bag: include_last_offset needs at least one offset")
        dtype = torch.promote_types(dtype, offsets.dtype)
    if dtype not in ID_DTYPES:
        raise RuntimeError(f"embedding_bag: input and offsets must be int64 or int32, not {dtype}")
    return input if input.dtype in ID_DTYPES else input.to(dtype)


def offsets_error(function: str, offsets: Tensor, count: int) -> RuntimeError | None:
    previous = 0
    for place, offset in enumerate(offsets.tolist()):
        if not previous <= offset <= (count if place else 0):
            return RuntimeError(
                f"{function}: offsets must rise from 0 to at most the input's length {count}, "
                f"but offsets[{place}] is {offset}"
            )
        previous = offset
    return None


def _run(
    weight: Tensor,
    sample_weights: Tensor | None,
    ids: Tensor,
    offsets: Tensor | None,
    closed: bool,
    mode: str,
    padding: int,
    by_frequency: bool,
    sparse: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    if mode == "max" and ids.numel() >= MOST_IDS_FOR_MAX:
        raise NotImplementedError(f"embedding_bag: mode 'max' takes fewer than 2^31 ids a call, but got {ids.numel()}")
    try:
        return kernels.embedding_bag(weight, sample_weights, Bags(ids, offsets, closed), mode, padding)
    except KernelAssertionError:
        error = None if offsets is None else offsets_error("embedding_bag", offsets, ids.numel())
        raise error or id_error("embedding_bag", ids, weight.shape[0]) from None


def _fake(weight: Tensor, _: Any, ids: Tensor, offsets: Any, closed: bool, mode: str, *rest: Any) -> Any:
    return kernels.embedding_bag.fake(weight, None, Bags(ids, offsets, closed), mode, -1)


def _save(ctx: Any, output: tuple[Tensor, Tensor, Tensor], *args: Any) -> None:
    weight, sample_weights, ids, offsets, *options = args
    # Only the gradient of the sample weights needs the table, which is otherwise free to change.
    ctx.save_for_backward(weight if ctx.needs_input_grad[1] else None, sample_weights, ids, offsets, *output[1:])
    ctx.rows, ctx.options = weight.shape[0], options


def _backward(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, Tensor | None]:
    weight, sample_weights, ids, offsets, argmax, sizes = ctx.saved_tensors
    closed, mode, padding, by_frequency, sparse = ctx.options
    dweight = dsample_weights = None
    if ctx.needs_input_grad[0]:
        check_gradient_options("embedding_bag", by_frequency, sparse)
        dweight = _gradients[sparse](
            grad, ctx.rows, sparse, ids, offsets, closed, sample_weights, argmax, sizes, mode, padding, by_frequency
        )
    if ctx.needs_input_grad[1]:
        dsample_weights = _sample_weights_backward(grad, weight, ids, offsets, closed, padding)
    return dweight, dsample_weights


def _table_gradient(
    grad: Tensor,
    rows: int,
    sparse: bool,
    ids: Tensor,
    offsets: Tensor | None,
    closed: bool,
    sample_weights: Tensor | None,
    argmax: Tensor,
    sizes: Tensor,
    mode: str,
    padding: int,
    by_frequency: bool,
) -> Tensor:
    bags, ids, wide = Bags(ids, offsets, closed), ids.reshape(-1), accumulator_dtype(grad.dtype)
    if bags.number == 0:
        return empty_table_gradient(grad, rows, sparse).zero_()
    owners, scales = _locate(bags, sizes if mode == "mean" else None, wide)
    if sample_weights is not None:
        scales = sample_weights.to(wide).contiguous().view(-1)
    if closed:
        ids = ids.masked_fill(owners < 0, padding)
    if not sparse and mode != "max":
        return sum_rows_by_id(ids, grad, rows, skipped_id=padding, sources=owners, scales=scales, average=by_frequency)

    if sparse and (padding >= 0 or closed):
        positions = (ids != padding).nonzero().squeeze(1)
        ids, owners = ids.index_select(0, positions), owners.index_select(0, positions)
        scales = None if scales is None else scales.index_select(0, positions)
    elif mode == "max":
        positions = torch.arange(len(ids), device=ids.device)
        owners = owners.clamp(min=0)
    values = _gather(grad, owners, None, argmax, positions) if mode == "max" else _gather(grad, owners, scales)
    return sparse_table(ids, values, rows) if sparse else sum_rows_by_id(ids, values, rows, skipped_id=padding)


# `closed` offsets have the end of the last bag too.
_embedding_bag = define(
    "embedding_bag(Tensor weight, Tensor? sample_weights, Tensor ids, Tensor? offsets, bool closed, str mode, "
    "SymInt padding, bool by_frequency, bool sparse) -> (Tensor, Tensor, Tensor)",
    run=_run,
    fake=_fake,
    save=_save,
    backward=_backward,
)
_gradients = define_table_gradient(
    "embedding_bag",
    "Tensor ids, Tensor? offsets, bool closed, Tensor? sample_weights, Tensor argmax, Tensor sizes, str mode, "
    "SymInt padding, bool by_frequency",
    _table_gradient,
)
_sample_weights_backward = define(
    "embedding_bag_sample_weights_backward(Tensor grad, Tensor weight, Tensor ids, Tensor? offsets, bool closed, "
    "SymInt padding) -> Tensor",
    run=kernels.sample_weight_gradient,
)
