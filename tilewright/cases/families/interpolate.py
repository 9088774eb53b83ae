"""Resizing of images and volumes."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from tilewright import ops
from tilewright.cases.case import ALL_DTYPES
from tilewright.cases.declaration import Operator
from tilewright.cases.maker import NCHW


def _moved(x: Tensor, **settings: Any) -> int:
    return (2 if x.requires_grad else 1) * (x.nbytes + F.interpolate(x.to("meta"), **settings).nbytes)


RESIZE = Operator(
    ops.interpolate, F.interpolate, lambda make, *image: [make.images(*image)], bytes_moved=_moved, both_layouts=True
)
NEAREST, BILINEAR = RESIZE.using(scale_factor=2), RESIZE.using(mode="bilinear")

CASES = [
    BILINEAR.using(size=(7, 4)).small("interpolate-odd", (2, 3, 5, 6), NCHW, dtypes=ALL_DTYPES),
    RESIZE.using(scale_factor=1.5).small("interpolate-odd-volume", (1, 3, 2, 3, 4)),
    NEAREST.aligned("interpolate-nearest", (4, 64, 32, 32)),
    BILINEAR.using(scale_factor=2).aligned("interpolate-bilinear", (4, 64, 32, 32)),
    *NEAREST.benchmarks("interpolate-nearest", (8, 128, 32, 32)),
    *NEAREST.benchmarks("interpolate-nearest-nchw", (8, 128, 32, 32), NCHW, both_layouts=False),
    *BILINEAR.using(scale_factor=2).benchmarks("interpolate-bilinear", (8, 128, 32, 32)),
    *BILINEAR.using(scale_factor=2).benchmarks("interpolate-bilinear-nchw", (8, 128, 32, 32), NCHW, both_layouts=False),
    *BILINEAR.using(size=512).benchmarks("interpolate-logits", (2, 21, 65, 65)),
]
