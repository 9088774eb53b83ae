"""The table and ids that the cases for sparse optimizers and hash tables share."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.cases.maker import Maker
from tilewright.cases.workload import BenchError

ROWS, WIDTH, IDS = 1_000_000, 64, 65_536
ZIPF_EXPONENT = 1.05
# Calls take these many batches in turn, so that a call does not find the last one's rows in the cache.
BATCHES = 8
# Odd, so that distinct numbers give distinct keys, spread over all 64 bits.
SPREAD = 0x61C8864680B583EB


class Problem:
    """Batches of ids, and the gradient of each position."""

    def __init__(self, make: Maker, rows: int, count: int, is_zipf: bool) -> None:
        self.rows = rows
        self.grads = make.randn(count, WIDTH)
        self._first_rows = make.randn(min(rows, ROWS), WIDTH)
        self.batches = zipf_ids(make, rows, count) if is_zipf else make.randint(rows, BATCHES, count)

    def table(self) -> Tensor:
        return self._first_rows.repeat(self.rows // len(self._first_rows), 1)

    def rows_of(self, ids: Tensor) -> Tensor:
        return self._first_rows[ids % len(self._first_rows)]

    def moved_bytes(self, passes_over_grads: int) -> int:
        """Each distinct id reads and writes a row of the table and of both float32 moments."""
        distinct = len(self.batches[0].unique())
        return passes_over_grads * self.grads.nbytes + 2 * distinct * WIDTH * (self.grads.itemsize + 2 * 4)


def zipf_ids(make: Maker, rows: int, count: int) -> Tensor:
    """The frequent ids are scattered over the table."""
    shares = torch.arange(1, rows + 1, dtype=torch.float64) ** -ZIPF_EXPONENT
    ranks = torch.multinomial(shares, BATCHES * count, replacement=True, generator=make.generator)
    return torch.randperm(rows, generator=make.generator)[ranks].view(BATCHES, count).to(make.device)


def fbgemm_tables(tables: Sequence[Tensor], lr: float, eps: float) -> tuple[Any, list[Tensor]]:
    """FBGEMM's module with row-wise Adagrad, which starts from these rows, and its weights."""
    if not tables[0].is_cpu or tables[0].dtype != torch.float32:
        raise BenchError("FBGEMM is compared only on a CPU in float32")
    try:
        fbgemm = importlib.import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    except (ImportError, OSError, AttributeError) as error:
        raise BenchError(f"fbgemm_gpu does not load with this torch: {error}") from None
    module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(*table.shape, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU) for table in tables],
        optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=lr,
        eps=eps,
        device="cpu",
    )
    return module, [own.copy_(table) for own, table in zip(module.split_embedding_weights(), tables, strict=True)]


def rowwise_adagrad_step(weight: Tensor, squares: Tensor, ids: Tensor, grads: Tensor, lr: float, eps: float) -> None:
    """What FBGEMM computes."""
    rows, which = ids.unique(return_inverse=True)
    grad = squares.new_zeros(len(rows), weight.shape[1]).index_add_(0, which, grads)
    squares[rows] += grad.square().mean(1, keepdim=True)
    weight[rows] -= lr * grad / (squares[rows].sqrt() + eps)
