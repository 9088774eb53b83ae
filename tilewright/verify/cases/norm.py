"""Layer, RMS and group norms."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from tilewright import ops
from tilewright.verify.case import BFLOAT16, Case, Maker, Size

_ALIGNED: dict[str, Any] = {"size": Size.ALIGNED, "dtypes": BFLOAT16}
_PARAMETERS = {"layer_norm": 2, "rms_norm": 1}


def _rows(function: str, name: str, rows: int, length: int, **options: Any) -> Case:
    def inputs(make: Maker) -> list[Any]:
        return [make.randn(rows, length), (length,), *(make.randn(length) for _ in range(_PARAMETERS[function]))]

    return Case(f"{function}-{name}", getattr(ops, function), getattr(F, function), inputs, **options)


def _rows_with_residual(function: str, name: str, rows: int, length: int, **options: Any) -> Case:
    plain = _rows(function, name, rows, length)

    def ours(residual: torch.Tensor, *arguments: Any) -> torch.Tensor:
        return torch.stack(getattr(ops, function)(*arguments, residual=residual))

    def theirs(residual: torch.Tensor, x: torch.Tensor, *arguments: Any) -> torch.Tensor:
        summed = x + residual
        return torch.stack((plain.theirs(summed, *arguments), summed))

    return Case(plain.name, ours, theirs, lambda make: [make.randn(rows, length), *plain.inputs(make)], **options)


def _groups(name: str, shape: tuple[int, ...], groups: int, channels_last: bool, **options: Any) -> Case:
    def inputs(make: Maker) -> list[Any]:
        return [(make.images if channels_last else make.randn)(*shape), groups, *map(make.randn, [shape[1]] * 2)]

    return Case(f"group_norm-{name}", ops.group_norm, F.group_norm, inputs, **options)


CASES = [
    _rows("layer_norm", "tokens", 1024, 768, **_ALIGNED),
    _rows("rms_norm", "long", 32, 16384, **_ALIGNED),
    _rows_with_residual("layer_norm", "residual", 64, 8192, **_ALIGNED),
    _rows("layer_norm", "odd-long", 2, 131073, size=Size.UNALIGNED),
    _rows("layer_norm", "odd", 7, 33, dtypes=(torch.float32, torch.float16, torch.float64)),
    _rows_with_residual("rms_norm", "odd-residual", 19, 301),
    _groups("planes", (8, 64, 32, 32), 32, False, **_ALIGNED),
    _groups("channels-last", (2, 320, 32, 32), 32, True, **_ALIGNED),
    _groups("one-group", (1, 16, 192, 192), 1, False, **_ALIGNED),
    _groups("odd-planes", (3, 6, 5, 7), 2, False),
    _groups("odd", (3, 6, 5, 7), 2, True),
]
