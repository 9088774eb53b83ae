"""Questions about a tensor that torch has no cheap call for."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor


def is_distributed(tensor: object) -> bool:
    """Whether it is a DTensor. Importing that class is slow, and fails on a build without torch.distributed."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and isinstance(tensor, kind)


def is_expanded(tensor: Any) -> bool:
    """Whether a stride of 0 makes several elements share memory, so that the tensor cannot be written to."""
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def flat_bytes(tensor: Tensor) -> Tensor:
    """The elements in row-major order, as uint8. A view if the tensor is contiguous."""
    # With one element or none, a contiguous tensor may have any stride, which a view as bytes refuses.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
