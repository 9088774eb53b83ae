"""Pooling of images."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import torch.nn.functional as F

import tilewright as tw
from tilewright.bench.case import Setup, Workload, forward_and_backward
from tilewright.bench.contenders import IMAGE_FORMATS, function_contenders


@dataclass(frozen=True)
class Pooling:
    function: str
    shape: tuple[int, int, int, int]
    options: dict[str, int]

    @property
    def summary(self) -> str:
        options = ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in self.options.items())
        return f"{' x '.join(map(str, self.shape))}, {options}"

    def build(self, setup: Setup, grad: bool) -> Workload:
        x = setup.randn(*self.shape, grad=grad)
        ours, theirs = (partial(getattr(library, self.function), **self.options) for library in (tw.ops, F))
        bytes_a_pass = x.nbytes + theirs(x.to("meta")).nbytes
        contenders = function_contenders(ours, theirs, [x], IMAGE_FORMATS)
        return Workload(contenders, bytes_moved=(2 if grad else 1) * bytes_a_pass)


POOLINGS = {
    "max-2x2": Pooling("max_pool2d", (16, 64, 56, 56), {"kernel_size": 2}),
    "max-3x3": Pooling("max_pool2d", (8, 64, 112, 112), {"kernel_size": 3, "stride": 2, "padding": 1}),
    "average-2x2": Pooling("avg_pool2d", (16, 64, 56, 56), {"kernel_size": 2}),
    "global": Pooling("adaptive_avg_pool2d", (64, 512, 7, 7), {"output_size": 1}),
}

CASES = [
    case for name, pool in POOLINGS.items() for case in forward_and_backward(f"pool-{name}", pool.summary, pool.build)
]
