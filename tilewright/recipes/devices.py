"""The device that a command runs on: choosing it, describing it, and preparing it."""

from __future__ import annotations

import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import triton

import tilewright
from tilewright.compiler.host import processor
from tilewright.recipes.errors import DeviceError


def choose_device(name: str) -> torch.device:
    """`auto` is a GPU when there is one."""
    spelling = name.strip().lower()
    if spelling == "auto":
        spelling = "cuda" if torch.cuda.is_available() else "cpu"
    if spelling == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"(?:cuda|gpu)(?::([0-9]+))?", spelling)
    if not match:
        raise DeviceError(f"unknown device {name!r}; use auto, cpu, cuda or cuda:N")
    if not torch.cuda.is_available():
        raise DeviceError(f"device {name!r} needs a GPU, and PyTorch sees none; use --device cpu")
    if match[1] is None:
        return torch.device("cuda")
    if int(match[1]) >= torch.cuda.device_count():
        raise DeviceError(f"there is no device {name!r}; the last GPU is cuda:{torch.cuda.device_count() - 1}")
    return torch.device("cuda", int(match[1]))


def make_current(device: torch.device) -> None:
    """Events, NCCL and `synchronize` all act on the current GPU."""
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"{processor().get('model name', platform.machine())}, {threads} thread{'s' * (threads != 1)}"


def versions() -> dict[str, str]:
    return {module.__name__: str(module.__version__) for module in (tilewright, torch, triton)}


@contextmanager
def nan_in_empty_tensors() -> Iterator[None]:
    """An element that a kernel forgets to write then fails the comparison."""
    was_on, only_warned = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
