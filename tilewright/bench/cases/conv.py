"""Two-dimensional convolutions."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.nn.functional as F

import tilewright as tw
from tilewright.bench.case import Setup, Workload, forward_and_backward
from tilewright.bench.contenders import IMAGE_FORMATS, function_contenders


@dataclass(frozen=True)
class Layer:
    """A network's first layer reads the data, and so `needs_input_grad` is false for it."""

    in_channels: int
    out_channels: int
    side: int
    kernel: int = 3
    stride: int = 1
    padding: int = 1
    groups: int = 1
    batch: int = 16
    bias: bool = False
    needs_input_grad: bool = True

    @property
    def summary(self) -> str:
        shape = f"{self.batch} x {self.in_channels} x {self.side} x {self.side}"
        stride = f", stride {self.stride}" if self.stride > 1 else ""
        groups = f", {self.groups} groups" if self.groups > 1 else ""
        return f"{shape} to {self.out_channels}, {self.kernel}x{self.kernel}{stride}{groups}"

    def build(self, setup: Setup, grad: bool) -> Workload:
        group_channels = self.in_channels // self.groups
        fan_in = group_channels * self.kernel**2
        x = setup.randn(self.batch, self.in_channels, self.side, self.side, grad=grad and self.needs_input_grad)
        weight = setup.randn(self.out_channels, group_channels, self.kernel, self.kernel, scale=fan_in**-0.5, grad=grad)
        bias = [setup.randn(self.out_channels, grad=grad)] if self.bias else []
        options: dict[str, Any] = {"stride": self.stride, "padding": self.padding, "groups": self.groups}
        contenders = function_contenders(
            partial(tw.ops.conv2d, **options), partial(F.conv2d, **options), [x, weight, *bias], IMAGE_FORMATS
        )
        out_side = (self.side + 2 * self.padding - self.kernel) // self.stride + 1
        passes = 1 + x.requires_grad + weight.requires_grad
        return Workload(contenders, flops=passes * 2 * self.batch * out_side**2 * self.out_channels * fan_in)


LAYERS = {
    "mnist-1": Layer(1, 16, 28, padding=0, batch=64, bias=True, needs_input_grad=False),
    "mnist-2": Layer(16, 32, 26, padding=0, batch=64, bias=True),
    # Every distinct convolution of ResNet-18 on images of 224 x 224.
    "resnet-stem": Layer(3, 64, 224, kernel=7, stride=2, padding=3, needs_input_grad=False),
    "resnet-64": Layer(64, 64, 56),
    "resnet-128": Layer(128, 128, 28),
    "resnet-256": Layer(256, 256, 14),
    "resnet-512": Layer(512, 512, 7),
    "resnet-strided-128": Layer(64, 128, 56, stride=2),
    "resnet-strided-256": Layer(128, 256, 28, stride=2),
    "resnet-strided-512": Layer(256, 512, 14, stride=2),
    "resnet-shortcut-128": Layer(64, 128, 56, kernel=1, stride=2, padding=0),
    "resnet-shortcut-256": Layer(128, 256, 28, kernel=1, stride=2, padding=0),
    "resnet-shortcut-512": Layer(256, 512, 14, kernel=1, stride=2, padding=0),
    "1x1": Layer(256, 64, 28, kernel=1, padding=0),
    "grouped": Layer(256, 256, 14, groups=8),
    "depthwise": Layer(192, 192, 28, groups=192),
    "depthwise-strided": Layer(96, 96, 56, stride=2, groups=96),
}

CASES = [
    case for name, layer in LAYERS.items() for case in forward_and_backward(f"conv-{name}", layer.summary, layer.build)
]
