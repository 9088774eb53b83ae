"""Hash tables of millions of keys: their tiers, and their checkpoints. The peers are our own other ways."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from tilewright import nn, optim
from tilewright.cases.declaration import benchmark
from tilewright.cases.lookups import IDS, ROWS, WIDTH, ZIPF_EXPONENT
from tilewright.cases.maker import Maker
from tilewright.cases.workload import OURS, Call, Contender, Workload
from tilewright.checkpoint import FlexCheckpoint

HOT_SHARE = 0.1
# Rows leave the hot tier many at a time, so a call must span several such moves.
STEPS_A_CALL = 64
# No batch comes twice in a run of the default length: its keys would be hot by then.
CALLS_OF_BATCHES = 16
SAVED_KEYS, SAVED_WIDTH, CHANGED_SHARE = 6_000_000, 16, 0.01
# Odd, so that distinct numbers give distinct keys, in no order.
_SPREAD = 0x61C88647


def _keys(numbers: Tensor) -> Tensor:
    return (numbers * _SPREAD).int()


class _Training:
    """A table with SparseAdam, which has met each of its keys once."""

    def __init__(self, make: Maker, keys: int, grads: Tensor, is_tiered: bool = False) -> None:
        options = {"hot_keys": int(keys * HOT_SHARE), "spill_to": make.temporary_folder()} if is_tiered else {}
        width, self._grads = grads.shape[1], grads
        self.table = nn.HashEmbedding(width, capacity=keys, seed=0, device=make.device, dtype=make.dtype, **options)
        self.optimizer = optim.SparseAdam(self.table.parameters())
        for first in range(0, keys, len(grads)):
            self.step(_keys(torch.arange(first, min(first + len(grads), keys), device=make.device)))

    def step(self, keys: Tensor) -> None:
        self.table(keys).backward(self._grads[: len(keys)])
        self.optimizer.step()
        self.optimizer.zero_grad()

    def rows(self, keys: Tensor) -> Iterator[Tensor]:
        rows = self.table.eval()(keys).detach()
        self.table.train()
        yield rows


def _zipf_batches(make: Maker, keys: int, ids: int, count: int) -> list[Tensor]:
    """By the inverse of the continuous distribution, which needs no table of all keys."""
    power = 1 - ZIPF_EXPONENT
    shares = (torch.rand(ids, dtype=torch.float64, generator=make.generator) for _ in range(count))
    ranks = ((1 + each * ((keys + 1) ** power - 1)).pow(1 / power).long().clamp_(1, keys) - 1 for each in shares)
    return [_keys(each).to(make.device) for each in ranks]


def tiered_speed(make: Maker, keys: int, ids: int = IDS, steps: int = STEPS_A_CALL) -> Workload:
    grads, batches = make.randn(ids, WIDTH), _zipf_batches(make, keys, ids, steps * CALLS_OF_BATCHES)

    def prepare(is_tiered: bool) -> Call:
        training, turns = _Training(make, keys, grads, is_tiered), itertools.cycle(batches)

        def call() -> Iterator[Tensor]:
            for batch in itertools.islice(turns, steps):
                training.step(batch)
            return training.rows(batches[0])

        return call

    contenders = [Contender(OURS, partial(prepare, True)), Contender("untiered", partial(prepare, False))]
    return Workload(contenders, counted=(steps * ids, "keys/s"), host_bound=True, referee="untiered")


def tiered_memory(make: Maker, keys: int, ids: int = IDS, steps: int = STEPS_A_CALL) -> Workload:
    """A call makes the table, so that its peak of memory is that of the table and its training."""
    grads, batches = make.randn(ids, WIDTH), _zipf_batches(make, keys, ids, steps)

    def call(is_tiered: bool) -> Iterator[Tensor]:
        training = _Training(make, keys, grads, is_tiered)
        for batch in batches:
            training.step(batch)
        return training.rows(batches[0])

    contenders = [Contender(OURS, lambda: partial(call, True)), Contender("untiered", lambda: partial(call, False))]
    return Workload(contenders, host_bound=True, is_slow=True, measures_memory=True, referee="untiered")


def _saved_training(make: Maker, keys: int) -> _Training:
    return _Training(make, keys, make.randn(max(1, int(keys * CHANGED_SHARE)), SAVED_WIDTH))


def _read_back(checkpoint: FlexCheckpoint, training: _Training) -> Iterator[Tensor]:
    """Whether the checkpoint holds the table."""
    table = nn.HashEmbedding(SAVED_WIDTH, device=training.table.weight.device, dtype=training.table.weight.dtype)
    checkpoint.load(table, optim.SparseAdam(table.parameters()))
    loaded, live = table.state(), training.table.state()
    yield torch.tensor(loaded.keys() == live.keys() and all(torch.equal(loaded[name], live[name]) for name in live))


def loading(make: Maker, keys: int = SAVED_KEYS) -> Workload:
    training = _saved_training(make, keys)

    def prepare(loads: bool) -> Call:
        checkpoint = FlexCheckpoint(make.temporary_folder())
        checkpoint.save(training.table, training.optimizer)

        def load() -> Iterator[Tensor]:
            table = nn.HashEmbedding(SAVED_WIDTH, device=make.device, dtype=make.dtype)
            checkpoint.load(table, optim.SparseAdam(table.parameters()))
            return _read_back(checkpoint, training)

        def save() -> Iterator[Tensor]:
            checkpoint.save(training.table, training.optimizer)
            return _read_back(checkpoint, training)

        return load if loads else save

    contenders = [Contender(OURS, partial(prepare, True)), Contender("full-save", partial(prepare, False))]
    return Workload(contenders, counted=(keys, "keys/s"), host_bound=True, expected=[torch.tensor(True)], is_slow=True)


def increments(make: Maker, earlier_saves: int, keys: int = SAVED_KEYS, saves_a_call: int = 8) -> Workload:
    """Each save follows a step on keys drawn anew. A call spans several, since only some of them merge layers."""
    changed = max(1, int(keys * CHANGED_SHARE))

    def prepare(incremental: bool) -> Call:
        training, checkpoint = _saved_training(make, keys), FlexCheckpoint(make.temporary_folder())
        checkpoint.save(training.table, training.optimizer)

        def call(saves: int = saves_a_call) -> Iterator[Tensor]:
            for _ in range(saves):
                training.step(_keys(make.randint(keys, changed)))
                checkpoint.save(training.table, training.optimizer, incremental=incremental)
            return _read_back(checkpoint, training)

        call(earlier_saves if incremental else 0)
        return call

    contenders = [Contender(OURS, partial(prepare, True)), Contender("full-save", partial(prepare, False))]
    return Workload(
        contenders, counted=(saves_a_call, "saves/s"), host_bound=True, expected=[torch.tensor(True)], is_slow=True
    )


_SAVED = f"{SAVED_KEYS:,} keys x {SAVED_WIDTH} with Adam"
CASES = [
    *(
        benchmark(
            f"large-tiered-{aspect}-{keys // 10**6}m",
            f"Zipf keys of {keys:,} x {WIDTH} with Adam, a tenth hot and the rest in files",
            partial(workload, keys=keys),
        )
        for aspect, workload in (("speed", tiered_speed), ("memory", tiered_memory))
        for keys in (ROWS, 10 * ROWS)
    ),
    benchmark("large-load", f"{_SAVED}, against saving them", loading),
    benchmark("large-increment-first", f"1% of {_SAVED}", partial(increments, earlier_saves=0)),
    benchmark("large-increment-late", f"1% of {_SAVED}, after 100 saves", partial(increments, earlier_saves=100)),
]
