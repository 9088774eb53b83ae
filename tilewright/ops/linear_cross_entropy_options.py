"""The `options` of `linear_cross_entropy`, and the size of chunk that they ask for."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from tilewright.kernels.tiling.sizes import cdiv, power_of_two
from tilewright.ops.checks import FLOAT_DTYPES


@dataclass(frozen=True)
class Options:
    """Stands in for `torch.nn.LinearCrossEntropyOptions`, which came with torch 2.13."""

    allow_retain_graph: bool = False
    batch_chunk_size: int | None = None
    chunking_method: str | None = "auto"
    acc_policy: str = "auto"
    acc_dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        size, method = self.batch_chunk_size, self.chunking_method
        if size is not None and not (isinstance(size, int) and size > 0):
            raise ValueError(f"batch_chunk_size must be a positive int or None, not {size!r}")
        if method is not None and not re.fullmatch(r"auto|aspect_ratio(:0*[1-9][0-9]*)?", method):
            raise ValueError(f"chunking_method must be 'auto', 'aspect_ratio[:N]' or None, not {method!r}")
        if self.acc_policy not in ("auto", "accurate", "compact"):
            raise ValueError(f"acc_policy must be 'auto', 'accurate' or 'compact', not {self.acc_policy!r}")
        if self.acc_dtype not in (None, *FLOAT_DTYPES):
            raise ValueError(f"acc_dtype must be a float dtype or None, not {self.acc_dtype!r}")


if TYPE_CHECKING:
    LinearCrossEntropyOptions = Options
else:
    LinearCrossEntropyOptions = getattr(torch.nn, "LinearCrossEntropyOptions", Options)


def chunk_request(options: Options | None) -> tuple[int, int]:
    """The rows of a chunk and the N of "aspect_ratio:N", as an operator takes them. Either is 0 if not given."""
    if options is None:
        return 0, 0
    if not isinstance(options, (Options, LinearCrossEntropyOptions)):
        raise TypeError(
            f"linear_cross_entropy: options must be LinearCrossEntropyOptions or None, not {type(options).__name__}"
        )
    method, _, divisor = (options.chunking_method or "auto").partition(":")
    return options.batch_chunk_size or 0, int(divisor or "1") if method == "aspect_ratio" else 0


def requested_rows(size: int, aspect_divisor: int, rows: int, features: int, classes: int) -> int:
    """What the result of `chunk_request` means for this problem. 0 leaves the choice open."""
    if not aspect_divisor:
        return size
    # So many rows of logits take as much memory as the whole input.
    even = power_of_two(cdiv(rows, max(cdiv(classes, max(features, 1)), 1)))
    by_aspect = max(min(even // aspect_divisor, rows), 1)
    if size not in (0, by_aspect):
        raise ValueError(
            f"linear_cross_entropy: batch_chunk_size is {size}, but chunking_method gives {by_aspect}. Pass only one"
        )
    return by_aspect
