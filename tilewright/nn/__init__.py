"""Layers. One that has a twin in `torch.nn` subclasses it, so constructors and state dicts match."""

from tilewright.nn.conv import Conv2d
from tilewright.nn.linear import Linear
from tilewright.nn.loss import CrossEntropyLoss
from tilewright.nn.softmax import LogSoftmax, Softmax

__all__ = ["Conv2d", "CrossEntropyLoss", "Linear", "LogSoftmax", "Softmax"]
