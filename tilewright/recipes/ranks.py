"""One process's place among those that train together."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist

from tilewright.recipes.devices import choose_device
from tilewright.recipes.errors import DeviceError, TrainingError

T = TypeVar("T")


@dataclass(frozen=True)
class Rank:
    """Number `index` of `count` ranks, and number `local_index` of the `local_count` on this machine."""

    index: int = 0
    count: int = 1
    local_index: int = 0
    local_count: int = 1
    rendezvous: str = "env://"

    @classmethod
    def from_environment(cls) -> Rank | None:
        """The rank that `torchrun` gave this process, if it started it."""
        if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
            return None
        try:
            index, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
            local_index = int(os.environ.get("LOCAL_RANK", 0))
            return cls(index, count, local_index, int(os.environ.get("LOCAL_WORLD_SIZE", local_index + 1)))
        except ValueError as error:
            raise TrainingError(f"RANK, WORLD_SIZE and their LOCAL_ twins must be integers: {error}") from None

    def choose_device(self, name: str) -> torch.device:
        device = choose_device(name)
        if device.type == "cpu" or self.count == 1:
            return device
        if device.index is not None and self.local_count > 1:
            raise DeviceError(f"{self.local_count} ranks cannot share {device}; --device cuda gives each its own GPU")
        if self.local_count > (gpus := torch.cuda.device_count()):
            raise DeviceError(f"{self.local_count} ranks need a GPU each, and PyTorch sees {gpus}; use --device cpu")
        return device if device.index is not None else torch.device("cuda", self.local_index)

    @contextlib.contextmanager
    def joined(self, device: torch.device) -> Iterator[None]:
        """Holds the process group open. A lone rank needs none."""
        if self.count == 1:
            yield
            return
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, init_method=self.rendezvous, rank=self.index, world_size=self.count)
        yield
        # Not after an error: tearing down can wait for ranks that are stuck in a collective.
        dist.destroy_process_group()

    def share(self, indices: torch.Tensor) -> torch.Tensor:
        """This rank's part of a batch. It is empty when there are too few samples to go round."""
        return indices.tensor_split(self.count)[self.index]

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """Adds `values` in the order of the ranks. An all-reduce may round an element by where it stands."""
        if self.count == 1:
            return values
        parts = [torch.empty_like(values) for _ in range(self.count)]
        dist.all_gather(parts, values)
        return functools.reduce(torch.add, parts)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values
