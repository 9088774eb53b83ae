"""Hash tables. PyTorch has none, so their twins search sorted keys, or hash with Python's integers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.kernels.shared.sizes import power_of_two
from tilewright.ops import hashing
from tilewright.verify.case import Case, Maker, Size

_ABSENT, _PADDING, _STEP, _SEED, _HASHES = -1, 0, 7, 12345, 3
_WORD = 2**64


def _keys(make: Maker, stored: int, sought: int) -> list[Tensor]:
    """Distinct keys of both signs, and keys to look for, of which about half are among them."""
    pool = (torch.arange(2 * stored, device=make.device) - stored) * 0x61C8864680B583EB
    return [pool[::2].clone(), pool[make.randint(2 * stored, sought)]]


def _through_table(stored: Tensor, sought: Tensor) -> Tensor:
    """Each sought key's row, twice, and then the count and the step of each row."""
    slots, usage = stored.new_zeros(power_of_two(len(stored)), 2), stored.new_zeros(len(stored) + 1, 2)
    hashing.hash_insert_(slots, stored, torch.arange(1, len(stored) + 1, device=stored.device))
    slots = hashing.hash_rehash(slots, 4 * len(slots))
    found = hashing.hash_find(slots, sought, _ABSENT, _PADDING)
    touched = hashing.hash_touch_(slots, usage, sought, torch.full_like(sought, 3), _STEP, _ABSENT, _PADDING)
    return torch.cat([found, touched, *usage[1:].unbind(1)]).float()


def _through_sorting(stored: Tensor, sought: Tensor) -> Tensor:
    ordered, rows = stored.sort()
    places = torch.searchsorted(ordered, sought).clamp(max=len(stored) - 1)
    found = torch.where(sought == _PADDING, 0, torch.where(ordered[places] == sought, rows[places] + 1, _ABSENT))
    counts = found.clamp(min=0).bincount(minlength=len(stored) + 1)[1:]
    return torch.cat([found, found, 3 * counts, _STEP * (counts > 0)]).float()


def _find_stored(stored: Tensor, sought: Tensor) -> Tensor:
    return hashing.hash_find(stored.new_zeros(2**20, 2), sought, _ABSENT, None).float()


def _mix(bits: int) -> int:
    bits %= _WORD
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ bits >> shift) * factor % _WORD
    return bits


def _draw(state: int, number: int) -> int:
    return _mix(state + (number + 1) * 0x9E3779B97F4A7C15)


def _bloom(_: Tensor, keys: Tensor) -> Tensor:
    counters = torch.zeros(101, dtype=torch.int32, device=keys.device)
    return torch.cat([hashing.bloom_add_(counters, keys, torch.full_like(keys, 2), _HASHES), counters]).float()


def _bloom_in_python(_: Tensor, keys: Tensor) -> Tensor:
    places = torch.tensor([[_draw(_mix(key), n) % 101 for n in range(_HASHES)] for key in keys.tolist()])
    counters = 2 * places.view(-1).bincount(minlength=101)
    return torch.cat([counters[places].amin(1), counters]).to(keys.device, torch.float32)


def _rows(keys: Tensor, like: Tensor) -> Tensor:
    return hashing.initial_rows(keys, len(like), _SEED, 0.5, like.dtype)


def _rows_in_python(keys: Tensor, like: Tensor) -> Tensor:
    def element(key: int, column: int) -> float:
        words = (_draw(_mix(key ^ _draw(_SEED, 0)), 3 * column + n) for n in range(3))
        return 0.5 * (sum(word >> shift & 0xFFFF for word in words for shift in (0, 16, 32, 48)) - 6 * 65535) / 65536

    return like.new_tensor([[element(key, column) for column in range(len(like))] for key in keys.tolist()])


_ONCE: dict[str, Any] = {"derivatives": 0}
CASES = [
    Case("hash-odd", _through_table, _through_sorting, lambda make: _keys(make, 100, 77), **_ONCE),
    # An insert or a count is bound by the latency of scattered atomics, so only a plain search is held to wide loads.
    Case(
        "hash-large",
        _through_table,
        _through_sorting,
        lambda make: _keys(make, 40_000, 65_536),
        Size.UNALIGNED,
        **_ONCE,
    ),
    Case(
        "hash-search",
        _find_stored,
        _find_stored,
        lambda make: _keys(make, 16, 65_536),
        Size.ALIGNED,
        compile_only=True,
        **_ONCE,
    ),
    Case("hash-bloom-odd", _bloom, _bloom_in_python, lambda make: _keys(make, 20, 37), **_ONCE),
    Case(
        "hash-rows-odd",
        _rows,
        _rows_in_python,
        lambda make: [_keys(make, 35, 1)[0], make.randn(19)],
        dtypes=(torch.float32, torch.bfloat16),
        **_ONCE,
    ),
]
