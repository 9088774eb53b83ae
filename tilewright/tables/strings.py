"""Keys for ids that are text."""

from __future__ import annotations

import hashlib
import unicodedata
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor


def digest_of(text: str | bytes) -> bytes:
    """Tables are stored under these bits, so they may never change."""
    if isinstance(text, str):
        text = unicodedata.normalize("NFC", text).encode(errors="surrogateescape")
    elif not isinstance(text, bytes):
        raise TypeError(f"string_keys takes strings and bytes, not {type(text).__name__}: {text!r}")
    return hashlib.blake2b(text, digest_size=8).digest()


def string_keys(strings: Iterable[str | bytes]) -> Tensor:
    """An int64 on the CPU for each string, which is the same in every process, on every machine and in every release.

    A NumPy array gives a tensor of its shape. Strings that Unicode counts as equal, however composed, share a key.
    """
    if isinstance(strings, str | bytes):
        raise TypeError("string_keys takes a collection of strings. Put a single one in a list")
    shape = strings.shape if isinstance(strings, np.ndarray) else -1
    flat = strings.ravel().tolist() if isinstance(strings, np.ndarray) else strings
    keys = np.frombuffer(b"".join(map(digest_of, flat)), "<i8")
    return torch.from_numpy(keys.astype(np.int64).reshape(shape))
