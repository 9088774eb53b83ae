"""The operators under hash tables. `slots` is int64 [a power of two, 2]: keys and values, with 0 for no value."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.kernels.tables.hashing import launcher
from tilewright.ops.library import define
from tilewright.runtime.pages import in_huge_pages


def _check_pairs(name: str, pairs: Tensor) -> None:
    if pairs.dtype != torch.int64 or pairs.ndim != 2 or pairs.shape[1] != 2 or not pairs.is_contiguous():
        raise RuntimeError(f"{name} must be contiguous int64 of shape [n, 2], not {pairs.dtype} {list(pairs.shape)}")


def _check_slots(slots: Tensor) -> None:
    _check_pairs("slots", slots)
    if slots.shape[0].bit_count() != 1:
        raise RuntimeError(f"The number of slots must be a power of two, not {slots.shape[0]}")


def _flat(name: str, tensor: Tensor, like: Tensor | None = None) -> Tensor:
    if tensor.dtype != torch.int64 or (like is not None and tensor.shape != like.shape):
        raise RuntimeError(f"{name} must be int64, one for each key, not {tensor.dtype} {list(tensor.shape)}")
    return tensor.contiguous().view(-1)


def _find(slots: Tensor, keys: Tensor, absent: int, padding_key: int | None) -> Tensor:
    _check_slots(slots)
    return launcher.find(slots, _flat("keys", keys), absent, padding_key).view(keys.shape)


def _touch(
    slots: Tensor,
    usage: Tensor,
    keys: Tensor,
    occurrences: Tensor | None,
    step: int,
    absent: int,
    padding_key: int | None,
) -> Tensor:
    _check_slots(slots)
    _check_pairs("usage", usage)
    if not len(usage):
        raise RuntimeError("usage needs at least the row 0, which no key has")
    occurrences = None if occurrences is None else _flat("occurrences", occurrences, keys)
    torch.autograd.graph.increment_version(usage)
    return launcher.find(slots, _flat("keys", keys), absent, padding_key, usage, occurrences, step).view(keys.shape)


def _insert(slots: Tensor, keys: Tensor, values: Tensor) -> None:
    _check_slots(slots)
    torch.autograd.graph.increment_version(slots)
    launcher.insert(slots, _flat("keys", keys), _flat("values", values, keys))


def _rehash(slots: Tensor, slot_count: int) -> Tensor:
    larger = in_huge_pages(slots.new_empty(slot_count, 2)).zero_()
    _check_slots(slots)
    _check_slots(larger)
    launcher.insert(larger, *slots.unbind(1))
    return larger


def _bloom_add(counters: Tensor, keys: Tensor, amounts: Tensor, hashes: int) -> Tensor:
    if counters.dtype != torch.int32 or not counters.is_contiguous() or not counters.numel():
        raise RuntimeError(
            f"counters must be contiguous int32 and not empty, not {counters.dtype} {list(counters.shape)}"
        )
    torch.autograd.graph.increment_version(counters)
    return launcher.bloom_add(counters, _flat("keys", keys), _flat("amounts", amounts, keys), hashes).view(keys.shape)


def _empty_rows(keys: Tensor, width: int, seed: int, std: float, dtype: torch.dtype) -> Tensor:
    return keys.new_empty((keys.numel(), width), dtype=dtype)


def _initial_rows(keys: Tensor, width: int, seed: int, std: float, dtype: torch.dtype) -> Tensor:
    rows = _empty_rows(keys, width, seed, std, dtype)
    launcher.initial_rows(rows, _flat("keys", keys), seed, std)
    return rows


def _one_for_each_key(_: Tensor, keys: Tensor, *__: Any) -> Tensor:
    return keys.new_empty(keys.shape)


hash_find = define(
    "hash_find(Tensor slots, Tensor keys, int absent, int? padding_key) -> Tensor", run=_find, fake=_one_for_each_key
)
# Also counts each key in its row of `usage`, and records the step there.
hash_touch_ = define(
    "hash_touch_(Tensor slots, Tensor(a!) usage, Tensor keys, Tensor? occurrences, int step, int absent, "
    "int? padding_key) -> Tensor",
    run=_touch,
    fake=lambda slots, usage, keys, *_: _one_for_each_key(slots, keys),
)
# The keys must be distinct, and absent from the table.
hash_insert_ = define(
    "hash_insert_(Tensor(a!) slots, Tensor keys, Tensor values) -> ()", run=_insert, fake=lambda *_: None
)
hash_rehash = define(
    "hash_rehash(Tensor slots, int slot_count) -> Tensor",
    run=_rehash,
    fake=lambda slots, slot_count: slots.new_empty(slot_count, 2),
)
bloom_add_ = define(
    "bloom_add_(Tensor(a!) counters, Tensor keys, Tensor amounts, int hashes) -> Tensor",
    run=_bloom_add,
    fake=_one_for_each_key,
)
initial_rows = define(
    "initial_rows(Tensor keys, int width, int seed, float std, ScalarType dtype) -> Tensor",
    run=_initial_rows,
    fake=_empty_rows,
)
