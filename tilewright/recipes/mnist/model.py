"""The MNIST CNN, built from either engine's parts."""

from __future__ import annotations

import torch

import tilewright as tw
from tilewright.recipes.mnist.settings import MemoryFormat
from tilewright.recipes.recipe import library_of
from tilewright.recipes.settings import Engine

TORCH_MEMORY_FORMATS = {
    MemoryFormat.CHANNELS_LAST: torch.channels_last,
    MemoryFormat.CONTIGUOUS: torch.contiguous_format,
}


class MnistCnn(torch.nn.Module):
    """Conv(1, 16, 3), ReLU, Conv(16, 32, 3), ReLU, Flatten, Linear.

    From one seed, both engines start from the same weights under the same names.
    """

    def __init__(
        self,
        engine: Engine = Engine.TILEWRIGHT,
        memory_format: MemoryFormat = MemoryFormat.CHANNELS_LAST,
        image_size: tuple[int, int] = (28, 28),
        classes: int = 10,
    ) -> None:
        super().__init__()
        height, width = image_size
        layers = library_of(engine).nn
        self.conv1 = _conv_relu(engine, 1, 16)
        self.conv2 = _conv_relu(engine, 16, 32)
        self.flatten = layers.Flatten()
        self.classifier = layers.Linear(32 * (height - 4) * (width - 4), classes)
        # An image of one channel is in both formats at once, so the weights decide the format of every feature map.
        self.to(memory_format=TORCH_MEMORY_FORMATS[memory_format])

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.classifier(self.flatten(self.conv2(self.conv1(images))))


def _conv_relu(engine: Engine, in_channels: int, out_channels: int) -> torch.nn.Module:
    if engine == Engine.TORCH:
        return torch.nn.Sequential(torch.nn.Conv2d(in_channels, out_channels, 3), torch.nn.ReLU(inplace=True))
    return torch.nn.Sequential(tw.nn.Conv2d(in_channels, out_channels, 3, activation="relu"))
