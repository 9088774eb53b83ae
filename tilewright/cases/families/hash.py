"""Hash tables. PyTorch has none, so their twins search sorted keys, or hash with Python's integers."""

from __future__ import annotations

import itertools
from functools import partial

import torch
from torch import Tensor

from tilewright import nn
from tilewright.cases.case import BFLOAT16, FLOAT32
from tilewright.cases.declaration import Operator, benchmark
from tilewright.cases.lookups import IDS, ROWS, SPREAD, WIDTH, Problem
from tilewright.cases.maker import Maker
from tilewright.cases.workload import EAGER, OURS, Call, Contender, Workload
from tilewright.kernels.tables import directories
from tilewright.kernels.tiling.sizes import power_of_two
from tilewright.ops import hashing
from tilewright.tables.directory import UNKNOWN_ROW, Directory

_ABSENT, _PADDING, _STEP, _SEED, _HASHES = -1, 0, 7, 12345, 3
_WORD = 2**64


def _keys(make: Maker, stored: int, sought: int) -> list[Tensor]:
    """Distinct keys of both signs, and keys to look for, of which about half are among them."""
    pool = (torch.arange(2 * stored, device=make.device) - stored) * SPREAD
    return [pool[::2].clone(), pool[make.randint(2 * stored, sought)]]


def _through_table(stored: Tensor, sought: Tensor) -> Tensor:
    """Each sought key's row, twice, and then the count and the step of each row."""
    slots, rows = stored.new_zeros(power_of_two(len(stored)), 2), torch.arange(2, len(stored) + 2, device=stored.device)
    hashing.hash_insert_(slots, stored, rows)
    slots, usage = hashing.hash_rehash(slots, 4 * len(slots)), stored.new_zeros(len(stored) + 2, 2)
    found = hashing.hash_find(slots, sought, UNKNOWN_ROW, _PADDING)
    directory = Directory(stored, usage, slots, rows[:0])
    touched = directories.search([directory], sought, [0, len(sought)], [_PADDING], [_STEP], torch.full_like(sought, 3))
    return torch.cat([found, touched, *usage[2:].unbind(1)]).float()


def _through_sorting(stored: Tensor, sought: Tensor) -> Tensor:
    ordered, rows = stored.sort()
    places = torch.searchsorted(ordered, sought).clamp(max=len(stored) - 1)
    found = torch.where(sought == _PADDING, 0, torch.where(ordered[places] == sought, rows[places] + 2, UNKNOWN_ROW))
    counts = found.bincount(minlength=len(stored) + 2)[2:]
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
    estimates = directories.bloom_add([counters], [_HASHES], keys, [0, len(keys)], torch.full_like(keys, 2))
    return torch.cat([estimates, counters]).float()


def _bloom_in_python(_: Tensor, keys: Tensor) -> Tensor:
    places = torch.tensor([[_draw(_mix(key), n) % 101 for n in range(_HASHES)] for key in keys.tolist()])
    counters = 2 * places.view(-1).bincount(minlength=101)
    return torch.cat([counters[places].amin(1), counters]).to(keys.device, torch.float32)


def _rows(keys: Tensor, like: Tensor) -> Tensor:
    table = nn.HashEmbedding(len(like), capacity=0, seed=_SEED, init_std=0.5, device=like.device, dtype=like.dtype)
    return table.requires_grad_(False)(keys)


def _rows_in_python(keys: Tensor, like: Tensor) -> Tensor:
    def element(key: int, column: int) -> float:
        words = (_draw(_mix(key ^ _draw(_SEED, 0)), 3 * column + n) for n in range(3))
        return 0.5 * (sum(word >> shift & 0xFFFF for word in words for shift in (0, 16, 32, 48)) - 6 * 65535) / 65536

    return like.new_tensor([[element(key, column) for column in range(len(like))] for key in keys.tolist()])


def _lookup(is_zipf: bool, training: bool, make: Maker) -> Workload:
    """The price of raw keys: a hashed lookup, against PyTorch's plain one that is given the row numbers."""
    problem = Problem(make, ROWS, IDS, is_zipf)

    def in_turn(table: torch.nn.Module, batches: Tensor) -> Call:
        turns = itertools.cycle(batches)
        return lambda: (table(next(turns)),)

    def hashed() -> Call:
        table = nn.HashEmbedding(WIDTH, capacity=ROWS, device=make.device, dtype=make.dtype)
        table.insert(torch.arange(ROWS) * SPREAD, problem.table())
        return in_turn(table.train(training).requires_grad_(training), problem.batches * SPREAD)

    def plain() -> Call:
        return in_turn(torch.nn.Embedding.from_pretrained(problem.table(), not training, sparse=True), problem.batches)

    return Workload([Contender(OURS, hashed), Contender(EAGER, plain)], bytes_moved=2 * problem.grads.nbytes)


_declare = partial(Operator, derivatives=0, is_traceable=False)
TABLE, SEARCH = _declare(_through_table, _through_sorting, _keys), _declare(_find_stored, _find_stored, _keys)
NEW_ROWS = _declare(
    _rows, _rows_in_python, lambda make, count, width: [_keys(make, count, 1)[0], make.randn(width)], reads_values=True
)

CASES = [
    TABLE.small("hash-odd", 100, 77),
    _declare(_bloom, _bloom_in_python, _keys).small("hash-bloom-odd", 20, 37),
    NEW_ROWS.small("hash-rows-odd", 35, 19, dtypes=FLOAT32 + BFLOAT16),
    # An insert or a count is bound by the latency of scattered atomics, so only a plain search is held to wide loads.
    TABLE.unaligned("hash-large", 40_000, 65_536),
    SEARCH.aligned("hash-search", 16, 65_536, dtypes=FLOAT32, compile_only=True),
    *(
        benchmark(
            f"hash-{mode}-{ids}",
            f"{IDS:,} {ids} keys of {ROWS:,} x {WIDTH}",
            partial(_lookup, ids == "zipf", mode == "train"),
        )
        for mode in ("eval", "train")
        for ids in ("uniform", "zipf")
    ),
]
