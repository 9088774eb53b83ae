"""Many tables at once."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from tilewright.cases.case import ALL_DTYPES, BFLOAT16, FLOAT32, Case
from tilewright.cases.declaration import Operator, benchmark
from tilewright.cases.lookups import SPREAD, fbgemm_tables, rowwise_adagrad_step, zipf_ids
from tilewright.cases.maker import Maker
from tilewright.cases.workload import EAGER, OURS, Call, Contender, Workload
from tilewright.kernels.shared.catalog import Slices
from tilewright.kernels.tables.moves import Sources, rows_differ

_TABLES, _ROWS, _WIDTH, _LR, _EPS = 26, 100_000, 32, 0.1, 1e-3
_MODES = (None, None, "sum", "mean", "max")


def _inputs(make: Maker, rows: int, width: int, bags: int, length: int) -> list[Tensor]:
    """Ids and their weights, and a table for each mode. The second is twice as wide as the others."""
    tables = [make.randn(rows, width * (1 + (number == 1))) for number in range(len(_MODES))]
    return [make.randint(rows, bags, length), make.randn(bags, length), *tables]


def _together(ids: Tensor, weights: Tensor, *tables: Tensor) -> Tensor:
    modules = {
        str(number): tw.nn.EmbeddingBag(1, 1, mode=mode) if mode else tw.nn.Embedding(1, 1, padding_idx=0)
        for number, mode in enumerate(_MODES)
    }
    features = {
        name: (ids, None, weights) if mode == "sum" else ids for name, mode in zip(modules, _MODES, strict=True)
    }
    replaced = {f"{name}.weight": table for name, table in zip(modules, tables, strict=True)}
    results = torch.func.functional_call(tw.nn.TableCollection(modules), replaced, (features,))
    return torch.cat([each.flatten() for each in results.values()])


def _one_by_one(ids: Tensor, weights: Tensor, *tables: Tensor) -> Tensor:
    results = [
        F.embedding_bag(ids, table, mode=mode, per_sample_weights=weights if mode == "sum" else None)
        if mode
        else F.embedding(ids, table, 0)
        for table, mode in zip(tables, _MODES, strict=True)
    ]
    return torch.cat([each.flatten() for each in results])


def _compared(ids: Tensor, _: Tensor, table: Tensor, *others: Tensor) -> Tensor:
    """Whether each picked row differs from the first one picked, by the kernel that checks prefetched rows."""
    picks = ids.flatten()
    places = picks[:1].expand(len(picks)) * table.shape[1]
    return rows_differ(Sources.of([table]), Slices(picks, [0, len(picks)]), table.flatten(), places).float()


def _compared_by_torch(ids: Tensor, _: Tensor, table: Tensor, *others: Tensor) -> Tensor:
    return (table[ids.flatten()] != table[ids.flatten()[0]]).any(1).float()


class _Log:
    """Batches with a Zipf id for each table and sample, the tables' first rows, and the gradient of each result."""

    def __init__(self, make: Maker, batch: int, rows: int) -> None:
        self.rows, self.grads = rows, make.randn(batch, _TABLES, _WIDTH)
        self.batches = torch.stack([zipf_ids(make, rows, batch) for _ in range(_TABLES)], 1)
        self._first_rows = make.randn(min(rows, _ROWS), _WIDTH)

    def table(self) -> Tensor:
        return self._first_rows.repeat(self.rows // len(self._first_rows), 1)

    def in_turn(
        self, step: Callable[[Any], object], batches: Sequence[Any], rows_of: Callable[[int, Tensor], Tensor]
    ) -> Call:
        """The result is each table's rows of the first batch, which are gathered only for the check."""
        turns = itertools.cycle(batches)

        def call() -> Any:
            step(next(turns))
            return (rows_of(number, ids).detach() for number, ids in enumerate(self.batches[0]))

        return call


def _training(log: _Log, look_up: Callable[[Any], Sequence[Tensor]], optimizer: Any) -> Callable[[Any], None]:
    grads, graph = log.grads.unbind(1), list[Any]()

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        torch.autograd.backward(results := look_up(batch), grads)
        # As the `loss` of a training loop does, until the next is computed.
        graph[:] = [each.grad_fn for each in results]
        optimizer.step()

    return step


def _ours(log: _Log, make_optimizer: Callable[..., Any], is_hashed: bool) -> Call:
    def new_table() -> Any:
        if not is_hashed:
            return tw.nn.Embedding.from_pretrained(log.table(), freeze=False, sparse=True)
        table = tw.nn.HashEmbedding(_WIDTH, capacity=log.rows, device=log.grads.device, dtype=log.grads.dtype)
        table.insert(torch.arange(log.rows) * SPREAD, log.table())
        return table

    def rows_of(number: int, ids: Tensor) -> Tensor:
        table = tables[str(number)]
        return table.store.rows[table.directory.find(ids * SPREAD)] if is_hashed else table.weight[ids]

    tables: Any = tw.nn.TableCollection({str(number): new_table() for number in range(_TABLES)})
    batches = [dict(zip(tables, batch * SPREAD if is_hashed else batch, strict=True)) for batch in log.batches]
    step = _training(
        log, lambda batch: list(tables(batch).values()), make_optimizer(tables.parameters(), _LR, eps=_EPS)
    )
    return log.in_turn(step, batches, rows_of)


def _theirs(log: _Log) -> Call:
    tables = [torch.nn.Embedding.from_pretrained(log.table(), freeze=False, sparse=True) for _ in range(_TABLES)]
    optimizer = torch.optim.SparseAdam([table.weight for table in tables], _LR, eps=_EPS)
    step = _training(log, lambda batch: [table(ids) for table, ids in zip(tables, batch, strict=True)], optimizer)
    return log.in_turn(step, [batch.unbind() for batch in log.batches], lambda n, ids: tables[n].weight[ids])


def _fbgemm(log: _Log) -> Call:
    """Bags of one id. FBGEMM updates its tables during the backward pass."""
    tables, weights = fbgemm_tables([log.table() for _ in range(_TABLES)], _LR, _EPS)
    offsets, grads = torch.arange(log.batches[0].numel() + 1), log.grads.flatten(1)
    batches = log.batches.flatten(1).unbind()
    return log.in_turn(lambda ids: tables(ids, offsets).backward(grads), batches, lambda n, ids: weights[n][ids])


def _stated_adagrad(log: _Log) -> Call:
    weights, squares = [log.table() for _ in range(_TABLES)], log.grads.new_zeros(_TABLES, log.rows, 1)

    def step(batch: Tensor) -> None:
        for each in zip(weights, squares, batch, log.grads.unbind(1), strict=True):
            rowwise_adagrad_step(*each, _LR, _EPS)

    return log.in_turn(step, log.batches.unbind(), lambda number, ids: weights[number][ids])


def with_adam(batch: int, rows: int, is_hashed: bool, make: Maker) -> Workload:
    log = _Log(make, batch, rows)
    ours = Contender(OURS, partial(_ours, log, tw.optim.SparseAdam, is_hashed))
    return Workload([ours, Contender(EAGER, partial(_theirs, log))], host_bound=True)


def with_adagrad(batch: int, rows: int, is_hashed: bool, make: Maker) -> Workload:
    log = _Log(make, batch, rows)
    stated, rowwise = partial(_stated_adagrad, log), partial(tw.optim.SparseAdagrad, rowwise=True)
    ours = Contender(OURS, partial(_ours, log, rowwise, is_hashed), reference=stated)
    return Workload([ours, Contender("fbgemm", partial(_fbgemm, log), reference=stated)], host_bound=True)


def _benchmark(name: str, workload: Any, batch: int, rows: int = _ROWS, is_hashed: bool = True) -> Case:
    summary = f"{_TABLES} {'hash' if is_hashed else 'plain'} tables of {rows:,} x {_WIDTH}, batch {batch:,}"
    return benchmark(f"collection-{name}", summary, partial(workload, batch, rows, is_hashed))


_declare = partial(Operator, inputs=_inputs, reads_values=True, is_traceable=False)
COLLECTION = _declare(_together, _one_by_one)

CASES = [
    COLLECTION.small("collection-odd", 7, 5, 3, 3, dtypes=ALL_DTYPES),
    _declare(_compared, _compared_by_torch, derivatives=0).small("collection-compare-odd", 3, 5, 3, 3),
    COLLECTION.aligned("collection-large", 8192, 64, 1024, 4, dtypes=FLOAT32 + BFLOAT16),
    _benchmark("adam-512", with_adam, 512),
    _benchmark("adam-4096", with_adam, 4096),
    _benchmark("plain-512", with_adam, 512, is_hashed=False),
    _benchmark("adagrad-512", with_adagrad, 512),
    _benchmark("adagrad-4096", with_adagrad, 4096),
    _benchmark("10x-512", with_adagrad, 512, 10 * _ROWS),
]
