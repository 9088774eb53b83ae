"""Pooling."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch.nn.functional as F

from tilewright import ops
from tilewright.verify.case import ALL_DTYPES, BFLOAT16, Case, Size

_ALIGNED: dict[str, Any] = {"size": Size.ALIGNED, "dtypes": BFLOAT16}
_OVERLAPPING = {"kernel_size": 3, "stride": 2, "padding": 1}


def _pool(
    kind: str, name: str, shape: tuple[int, ...], settings: dict[str, Any], planes: bool = False, **options: Any
) -> Case:
    ours, theirs = (partial(getattr(module, f"{kind}_pool2d"), **settings) for module in (ops, F))
    return Case(
        f"{kind}_pool2d-{name}", ours, theirs, lambda make: [(make.randn if planes else make.images)(*shape)], **options
    )


CASES = [
    _pool("max", "3x3", (4, 64, 56, 56), _OVERLAPPING, **_ALIGNED),
    _pool("avg", "2x2", (4, 64, 56, 56), {"kernel_size": 2}, **_ALIGNED),
    _pool("adaptive_avg", "global", (32, 512, 7, 7), {"output_size": 1}, **_ALIGNED),
    _pool("max", "many", (1024, 64, 2, 2), {"kernel_size": 2}, planes=True, size=Size.UNALIGNED),
    _pool("max", "odd", (2, 3, 9, 10), _OVERLAPPING | {"ceil_mode": True}, planes=True, dtypes=ALL_DTYPES),
    _pool("avg", "odd", (2, 5, 9, 10), _OVERLAPPING | {"count_include_pad": False}),
    _pool("adaptive_avg", "odd", (2, 3, 10, 7), {"output_size": 3}, planes=True),
    _pool("adaptive_avg", "odd-global", (2, 3, 10, 7), {"output_size": 1}, planes=True),
]
