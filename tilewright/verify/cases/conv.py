"""Convolutions."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from tilewright import ops
from tilewright.verify.case import ALL_DTYPES, BFLOAT16, Case, Maker, Size

_ALIGNED: dict[str, Any] = {"size": Size.ALIGNED, "dtypes": BFLOAT16}
_ON_TENSOR_CORES = _ALIGNED | {"needs_tensor_cores": True}


def _conv(
    name: str,
    image: tuple[int, ...],
    outputs: int,
    taps: int,
    settings: dict[str, Any],
    planes: bool = False,
    **options: Any,
) -> Case:
    def inputs(make: Maker) -> list[torch.Tensor]:
        tensor = make.randn if planes else make.images
        return [tensor(*image), tensor(outputs, image[1] // settings.get("groups", 1), taps, taps), make.randn(outputs)]

    ours, theirs = partial(ops.conv2d, **settings), partial(F.conv2d, **settings)
    return Case(f"conv2d-{name}", ours, theirs, inputs, precision="conv", **options)


CASES = [
    _conv("3x3", (10, 64, 56, 56), 64, 3, {"padding": 1}, **_ON_TENSOR_CORES),
    _conv("3x3-wide", (5, 128, 56, 56), 128, 3, {"padding": 1}, **_ON_TENSOR_CORES),
    _conv("3x3-narrow", (64, 16, 26, 26), 32, 3, {}, **_ON_TENSOR_CORES),
    _conv("strided", (2, 64, 28, 28), 128, 3, {"stride": 2, "padding": 1}, **_ON_TENSOR_CORES),
    _conv("1x1", (16, 128, 56, 56), 128, 1, {}, **_ON_TENSOR_CORES),
    _conv("multiples-of-8", (5, 72, 56, 56), 120, 3, {"padding": 1}, **_ON_TENSOR_CORES),
    _conv("depthwise-multiples-of-8", (12, 72, 28, 28), 72, 3, {"padding": 1, "groups": 72}, **_ALIGNED),
    _conv("grouped", (2, 128, 14, 14), 128, 3, {"padding": 1, "groups": 4}, **_ON_TENSOR_CORES),
    _conv("planes", (8, 64, 32, 32), 64, 1, {}, planes=True, **_ON_TENSOR_CORES),
    _conv("depthwise", (8, 128, 28, 28), 128, 3, {"padding": 1, "groups": 128}, **_ALIGNED),
    _conv("float32", (8, 32, 20, 20), 64, 3, {"padding": 1}, size=Size.ALIGNED),
    _conv("tf32", (16, 64, 56, 56), 64, 3, {"padding": 1}, size=Size.ALIGNED, allows_tf32=True, compile_only=True),
    _conv("64-bit", (520, 64, 256, 256), 64, 3, {"padding": 1}, compile_only=True, **_ON_TENSOR_CORES),
    _conv("stem", (2, 3, 64, 64), 64, 7, {"stride": 2, "padding": 3}, size=Size.UNALIGNED, dtypes=BFLOAT16),
    _conv("odd", (2, 3, 7, 6), 5, 3, {"padding": 1}, planes=True, dtypes=ALL_DTYPES),
    _conv("odd-stem", (2, 3, 7, 6), 16, 3, {"padding": 1}),
    _conv("odd-dilated", (2, 6, 9, 8), 4, 2, {"stride": 2, "dilation": 2, "groups": 2}),
    _conv("odd-depthwise", (2, 5, 7, 6), 5, 3, {"padding": 1, "groups": 5}),
]
