"""The source of a case's inputs."""

from __future__ import annotations

import shutil
import tempfile
import weakref
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from tilewright.common.errors import TilewrightError

NHWC, NCHW = torch.channels_last, torch.contiguous_format


@dataclass(frozen=True)
class Maker:
    """It draws on the CPU, so every device gets the same values. `blank` tensors are never written, and are free."""

    device: torch.device
    dtype: torch.dtype
    blank: bool = False
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))
    # What a workload holds until `close`.
    resources: ExitStack = field(default_factory=ExitStack, init=False, repr=False, compare=False)

    def randn(self, *shape: int, scale: float = 1.0) -> Tensor:
        if self.blank:
            return torch.empty(shape, dtype=self.dtype, device=self.device)
        return torch.randn(shape, generator=self.generator).mul_(scale).to(self.device, self.dtype)

    def images(self, shape: tuple[int, ...], layout: torch.memory_format = NHWC, scale: float = 1.0) -> Tensor:
        if layout == NCHW:
            return self.randn(*shape, scale=scale)
        return self.randn(shape[0], *shape[2:], shape[1], scale=scale).movedim(-1, 1)

    def randint(self, high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, generator=self.generator).to(self.device)

    def like(self, tensor: Tensor) -> Tensor:
        """With the tensor's strides."""
        result = torch.empty_like(tensor)
        return result if self.blank else result.copy_(self.randn(*tensor.shape))

    def temporary_folder(self) -> Path:
        """It lasts until `close`, or at the longest as long as this object."""
        try:
            folder = Path(tempfile.mkdtemp(prefix="tilewright-bench-"))
        except OSError as error:
            raise TilewrightError(f"cannot make a temporary folder: {error}") from None
        self.resources.callback(weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True))
        return folder

    def close(self) -> None:
        self.resources.close()
