"""Layer, RMS, group and instance norms."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright import ops
from tilewright.cases.case import FLOAT16, FLOAT32, FLOAT64
from tilewright.cases.declaration import Operator, passes
from tilewright.cases.maker import NCHW, NHWC, Maker


def _rows(make: Maker, rows: int, length: int) -> list[Any]:
    return [make.randn(rows, length), (length,), make.randn(length)]


def _rows_and_bias(make: Maker, rows: int, length: int) -> list[Any]:
    return [*_rows(make, rows, length), make.randn(length)]


def _groups(make: Maker, shape: tuple[int, ...], groups: int, layout: torch.memory_format) -> list[Any]:
    return [make.images(shape, layout), groups, make.randn(shape[1]), make.randn(shape[1])]


def _with_residual(name: str, plain: Operator) -> Operator:
    """Its result is the norm and the sum."""

    def ours(residual: Tensor, *arguments: Any) -> Tensor:
        return torch.stack(getattr(ops, name)(*arguments, residual=residual))

    def theirs(residual: Tensor, x: Tensor, *arguments: Any) -> Tensor:
        summed = x + residual
        return torch.stack((getattr(F, name)(summed, *arguments), summed))

    return Operator(ours, theirs, lambda make, *sizes: [make.randn(*sizes), *plain.inputs(make, *sizes)])


LAYER = Operator(ops.layer_norm, F.layer_norm, _rows_and_bias, "layer_norm of {} x {}", bytes_moved=passes(2, 5))
RMS = Operator(ops.rms_norm, F.rms_norm, _rows, "rms_norm of {} x {}", bytes_moved=passes(2, 5))
GROUP = Operator(ops.group_norm, F.group_norm, _groups, "group_norm of {} in {} groups", bytes_moved=passes(2, 5))
INSTANCE = Operator(
    ops.instance_norm,
    F.instance_norm,
    lambda make, shape: [make.randn(*shape), None, None, make.randn(shape[1]), make.randn(shape[1])],
    "instance_norm of {}",
    bytes_moved=passes(2, 5),
    both_layouts=True,
)
RMS_AND_SUM = _with_residual("rms_norm", RMS)
# Only the norm is passed on, so a compiled forward pass need not write the sum, as ours does.
RMS_OF_SUM = Operator(
    lambda residual, *arguments: ops.rms_norm(*arguments, residual=residual)[0],
    lambda residual, x, *arguments: F.rms_norm(x + residual, *arguments),
    RMS_AND_SUM.inputs,
    "rms_norm of a sum, {} x {}",
    bytes_moved=passes(4, 7),
)

CASES = [
    LAYER.small("layer_norm-odd", 7, 33, dtypes=FLOAT32 + FLOAT16 + FLOAT64),
    RMS_AND_SUM.small("rms_norm-odd-residual", 19, 301),
    GROUP.small("group_norm-odd-planes", (3, 6, 5, 7), 2, NCHW),
    GROUP.small("group_norm-odd", (3, 6, 5, 7), 2, NHWC),
    INSTANCE.small("instance_norm-odd", (3, 2, 5, 7), derivatives=2),
    LAYER.unaligned("layer_norm-twice", 256, 192, derivatives=2),
    LAYER.aligned("layer_norm-tokens", 1024, 768),
    RMS.aligned("rms_norm-long", 32, 16384),
    _with_residual("layer_norm", LAYER).aligned("layer_norm-residual", 64, 8192),
    GROUP.aligned("group_norm-planes", (8, 64, 32, 32), 32, NCHW),
    GROUP.aligned("group_norm-channels-last", (2, 320, 32, 32), 32, NHWC),
    GROUP.aligned("group_norm-one-group", (1, 16, 192, 192), 1, NCHW),
    LAYER.unaligned("layer_norm-odd-long", 2, 131073),
    *LAYER.benchmarks("norm-layer-192", 12544, 192),
    *LAYER.benchmarks("norm-layer-768", 512, 768),
    *LAYER.benchmarks("norm-layer-1024", 4096, 1024),
    *RMS.benchmarks("norm-rms-768", 512, 768),
    *RMS.benchmarks("norm-rms-1024", 4096, 1024),
    *RMS_OF_SUM.benchmarks("norm-residual", 4096, 1024),
    *GROUP.benchmarks("norm-group-nchw", (8, 320, 32, 32), 32, NCHW),
    *GROUP.benchmarks("norm-group-nhwc", (8, 320, 32, 32), 32, NHWC),
    *INSTANCE.benchmarks("norm-instance", (4, 64, 128, 128)),
]
