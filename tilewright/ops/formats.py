"""Change the memory format of a batch of images or volumes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tilewright.kernels.shared.layout import memory_format
from tilewright.kernels.shared.repack import repack
from tilewright.ops.library import define
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec


def _define_repack(name: str, channels_last: bool) -> Any:
    @planned
    def run(plan: Plan, x: Spec) -> Iterator[Spec]:
        yield (out := plan.empty(x.shape, x.dtype, memory_format(channels_last, x.ndim)))
        repack(plan, x, out)

    return define(f"{name}(Tensor x) -> Tensor", run=run, backward=lambda ctx, grad: grad)


to_channels_last = _define_repack("to_channels_last", True)
to_planes = _define_repack("to_planes", False)
