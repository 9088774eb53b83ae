"""Change the memory format of a batch of images."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tilewright.kernels.shared.layout import empty_in_format
from tilewright.kernels.shared.repack.launcher import repack
from tilewright.ops.library import define


def _define_repack(name: str, channels_last: bool) -> Any:
    def allocate(x: Tensor) -> Tensor:
        return empty_in_format(x, x.shape, channels_last)

    def run(x: Tensor) -> Tensor:
        repack(x, out := allocate(x))
        return out

    return define(f"{name}(Tensor x) -> Tensor", run=run, fake=allocate, backward=lambda ctx, grad: grad)


to_channels_last = _define_repack("to_channels_last", True)
to_planes = _define_repack("to_planes", False)
