"""The list of ATen's operators that we serve, and the reasons for handing a call back to PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from tilewright.ops.checks import FLOAT_DTYPES

Function = TypeVar("Function", bound=Callable[..., Any])

# Below these sizes, PyTorch's kernel ends before our call's overhead is won back.
SMALLEST = {
    # In multiply-adds.
    "product": 2**20,
    "convolution": 2**20,
    "attention": 2**21,
    # In elements.
    "dropout": 2**12,
    "costly activation": 2**15,
    "cheap activation": 2**20,
    "softmax": 2**17,
    "loss": 2**19,
    "norm": 2**18,
    "rms norm": 2**13,
    "pooling": 2**19,
    "resizing": 2**15,
    "embedding": 2**19,
}

SLOWER = "PyTorch is faster at this shape"


class Server(NamedTuple):
    """`serve` takes ATen's arguments.

    Most operators are served below autograd. Either pass may then be PyTorch's, so what one keeps for the other has
    PyTorch's form. A *composite* is an operator that PyTorch builds from others, above autograd.
    """

    serve: Callable[..., Any]
    is_composite: bool


SERVERS: dict[str, Server] = {}


class HandBack(Exception):
    """PyTorch's kernel should take this call. The argument is the reason to report, or None to report nothing."""


def serves(*names: str, composite: bool = False) -> Callable[[Function], Function]:
    def register(serve: Function) -> Function:
        SERVERS.update(dict.fromkeys(names, Server(serve, composite)))
        return serve

    return register


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise HandBack(reason)


def require_valid(condition: Any) -> None:
    """PyTorch will then raise its own error. Our kernels must never see tensors that do not fit each other."""
    if not condition:
        raise HandBack("its arguments do not fit each other")


def require_size(kind: str, size: int) -> None:
    if not size or size < SMALLEST[kind]:
        raise HandBack("too small to gain")


def require_floats(first: Tensor, *others: Tensor | None) -> None:
    if (dtype := first.dtype) not in FLOAT_DTYPES:
        raise HandBack("complex numbers" if dtype.is_complex else "not a float of 16 bits or more")
    for other in others:
        if other is not None and other.dtype != dtype:
            raise HandBack("mixed dtypes")


def is_dense(x: Tensor) -> bool:
    """In one of the formats that our kernels read in place."""
    if x.is_contiguous():
        return True
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return x.dim() in formats and x.is_contiguous(memory_format=formats[x.dim()])
