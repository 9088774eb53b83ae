"""A fingerprint of tensors' values, whatever their device and memory format."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

import torch

from tilewright.checkpoint.values import as_bytes


def digest_of(tensors: Iterable[torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(as_bytes(tensor).numpy().data)
    return digest.hexdigest()
