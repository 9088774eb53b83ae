"""Pooling of signals, images and volumes."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from tilewright import ops
from tilewright.cases.case import ALL_DTYPES
from tilewright.cases.declaration import Operator
from tilewright.cases.maker import NCHW
from tilewright.cases.workload import Function


def _pooling(ours: Function, theirs: Function) -> Operator:
    def moved(x: Tensor, **settings: Any) -> int:
        return (2 if x.requires_grad else 1) * (x.nbytes + theirs(x.to("meta"), **settings).nbytes)

    return Operator(ours, theirs, lambda make, *image: [make.images(*image)], bytes_moved=moved, both_layouts=True)


def _avg_pool3d(x: Tensor, **settings: Any) -> Tensor:
    """On a CPU, PyTorch's has no 16-bit types."""
    return F.avg_pool3d(x.float() if x.is_cpu and x.itemsize == 2 else x, **settings).to(x.dtype)


MAX, AVERAGE = _pooling(ops.max_pool2d, F.max_pool2d), _pooling(ops.avg_pool2d, F.avg_pool2d)
ADAPTIVE = _pooling(ops.adaptive_avg_pool2d, F.adaptive_avg_pool2d)
MAX_1D, AVERAGE_1D = _pooling(ops.max_pool1d, F.max_pool1d), _pooling(ops.avg_pool1d, F.avg_pool1d)
MAX_3D, AVERAGE_3D = _pooling(ops.max_pool3d, F.max_pool3d), _pooling(ops.avg_pool3d, _avg_pool3d)
GLOBAL = ADAPTIVE.using(output_size=1)
_OVERLAPPING = {"kernel_size": 3, "stride": 2, "padding": 1}

CASES = [
    MAX.using(**_OVERLAPPING, ceil_mode=True).small("max_pool2d-odd", (2, 3, 9, 10), NCHW, dtypes=ALL_DTYPES),
    MAX_3D.using(**_OVERLAPPING).small("max_pool3d-odd", (1, 3, 4, 5, 6), derivatives=2),
    AVERAGE_3D.using(**_OVERLAPPING, count_include_pad=False).small("avg_pool3d-odd", (1, 2, 4, 5, 6), NCHW),
    MAX_3D.using(kernel_size=2).aligned("max_pool3d-2x2x2", (2, 64, 8, 28, 28), derivatives=2),
    AVERAGE.using(**_OVERLAPPING, count_include_pad=False).small("avg_pool2d-odd", (2, 5, 9, 10)),
    ADAPTIVE.using(output_size=3).small("adaptive_avg_pool2d-odd", (2, 3, 10, 7), NCHW),
    GLOBAL.small("adaptive_avg_pool2d-odd-global", (2, 3, 10, 7), NCHW),
    MAX.using(**_OVERLAPPING).aligned("max_pool2d-3x3", (4, 64, 56, 56)),
    AVERAGE.using(kernel_size=2).aligned("avg_pool2d-2x2", (4, 64, 56, 56)),
    GLOBAL.aligned("adaptive_avg_pool2d-global", (32, 512, 7, 7)),
    MAX.using(kernel_size=2).unaligned("max_pool2d-many", (1024, 64, 2, 2), NCHW),
    *MAX.using(kernel_size=2).benchmarks("pool-max-2x2", (16, 64, 56, 56)),
    *MAX.using(**_OVERLAPPING).benchmarks("pool-max-3x3", (8, 64, 112, 112)),
    *AVERAGE.using(kernel_size=2).benchmarks("pool-average-2x2", (16, 64, 56, 56)),
    *MAX_1D.using(**_OVERLAPPING).benchmarks("pool-max-1d", (32, 128, 1024), NCHW),
    *AVERAGE_1D.using(kernel_size=2).benchmarks("pool-average-1d", (32, 128, 1024), NCHW),
    *MAX_3D.using(kernel_size=2).benchmarks("pool-max-3d", (2, 64, 16, 56, 56)),
    *AVERAGE_3D.using(kernel_size=2).benchmarks("pool-average-3d", (2, 64, 16, 56, 56)),
    *GLOBAL.benchmarks("pool-global", (64, 512, 7, 7)),
]
