"""Eager forms of shared planners, for the launchers that do not plan yet. Delete each when its last caller goes."""

from typing import Any

import torch

from tilewright.kernels.dense import elementwise, sums
from tilewright.kernels.dense.gemm import multiply
from tilewright.kernels.shared import repack as repacking
from tilewright.kernels.shared.activations import ACTIVATIONS
from tilewright.kernels.shared.epilogue import finish_splits
from tilewright.kernels.shared.layout import memory_format
from tilewright.runtime import settings
from tilewright.runtime.executor import planned

gemm, sum_splits, map_into, sum_into = map(planned, (multiply, finish_splits, elementwise.map_into, sums.sum_into))
repack, transpose = planned(repacking.repack), planned(repacking.transpose_into)


def target_of(x: torch.Tensor) -> Any:
    return settings.current.target_for(x.device)


def in_format(x: torch.Tensor, channels_last: bool) -> torch.Tensor:
    if x.is_contiguous(memory_format=(layout := memory_format(channels_last, x.dim()))):
        return x
    repack(x, out := torch.empty_like(x, memory_format=layout))
    return out


def activation_constants(name: str | None) -> tuple[Any, float]:
    return (None, 0.0) if name is None else (ACTIVATIONS[name].value, ACTIVATIONS[name].parameter)
