"""Pooling of images."""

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


MAX, AVERAGE = _pooling(ops.max_pool2d, F.max_pool2d), _pooling(ops.avg_pool2d, F.avg_pool2d)
ADAPTIVE = _pooling(ops.adaptive_avg_pool2d, F.adaptive_avg_pool2d)
GLOBAL = ADAPTIVE.using(output_size=1)
_OVERLAPPING = {"kernel_size": 3, "stride": 2, "padding": 1}

CASES = [
    MAX.using(**_OVERLAPPING, ceil_mode=True).small("max_pool2d-odd", (2, 3, 9, 10), NCHW, dtypes=ALL_DTYPES),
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
    *GLOBAL.benchmarks("pool-global", (64, 512, 7, 7)),
]
