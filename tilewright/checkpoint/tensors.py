"""A live tensor as a checkpoint sees it: whether it can be stored, its ties, and this rank's part of it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.checkpoint.boxes import Box
from tilewright.checkpoint.errors import CheckpointError
from tilewright.common.tensors import is_distributed
from tilewright.runtime.torch_private import local_shape_and_offset


def check_dense(tensor: Tensor, name: str) -> None:
    local = local_tensor(tensor)
    if local.is_quantized or not _is_plain(local):
        raise CheckpointError(
            f"{name!r} is sparse, nested, quantized or a wrapper of other tensors, not a dense tensor"
        )


def identity(tensor: Tensor) -> object:
    """Equal for tied tensors, even after `state_dict()` has detached them."""
    if torch.nn.parameter.is_lazy(tensor) or not _is_plain(tensor):
        return id(tensor)
    if tensor.is_meta or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj()


def local_tensor(tensor: Any) -> Tensor:
    """This rank's part of `tensor`, sharing its memory."""
    return tensor.detach().to_local() if is_distributed(tensor) else tensor.detach()


def local_box(tensor: Any, name: str) -> Box:
    """Where `local_tensor` lies in the whole."""
    if not is_distributed(tensor):
        return Box.whole(tensor.shape)
    if any(placement.is_partial() for placement in tensor.placements):
        raise CheckpointError(f"{name!r} is a partial sum over ranks. Redistribute it first")
    if tensor.device_mesh.get_coordinate() is None:
        raise CheckpointError(f"This rank is outside the device mesh of {name!r}")
    size, start = local_shape_and_offset(tensor)
    local = local_tensor(tensor)
    if tuple(size) != local.shape and (local.numel() or all(size)):
        raise CheckpointError(f"This rank's shard of {name!r} is {list(local.shape)}; its placements say {list(size)}")
    return Box(tuple(start), tuple(size))


def _is_plain(tensor: Tensor) -> bool:
    """Neither sparse, nor nested, nor a wrapper of other tensors."""
    return tensor.layout == torch.strided and not tensor.is_nested and not hasattr(tensor, "__tensor_flatten__")
