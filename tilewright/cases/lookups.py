"""The table and ids that the cases for sparse optimizers and hash tables share."""

from __future__ import annotations

import torch
from torch import Tensor

from tilewright.cases.maker import Maker

ROWS, WIDTH, IDS = 1_000_000, 64, 65_536
ZIPF_EXPONENT = 1.05
# Calls take these many batches in turn, so that a call does not find the last one's rows in the cache.
BATCHES = 8


class Problem:
    """Batches of ids, and the gradient of each position."""

    def __init__(self, make: Maker, rows: int, count: int, is_zipf: bool) -> None:
        self.rows = rows
        self.grads = make.randn(count, WIDTH)
        self._first_rows = make.randn(min(rows, ROWS), WIDTH)
        self.batches = _zipf_ids(make, rows, count) if is_zipf else make.randint(rows, BATCHES, count)

    def table(self) -> Tensor:
        return self._first_rows.repeat(self.rows // len(self._first_rows), 1)

    def rows_of(self, ids: Tensor) -> Tensor:
        return self._first_rows[ids % len(self._first_rows)]

    def moved_bytes(self, passes_over_grads: int) -> int:
        """Each distinct id reads and writes a row of the table and of both float32 moments."""
        distinct = len(self.batches[0].unique())
        return passes_over_grads * self.grads.nbytes + 2 * distinct * WIDTH * (self.grads.itemsize + 2 * 4)


def _zipf_ids(make: Maker, rows: int, count: int) -> Tensor:
    """The frequent ids are scattered over the table."""
    shares = torch.arange(1, rows + 1, dtype=torch.float64) ** -ZIPF_EXPONENT
    ranks = torch.multinomial(shares, BATCHES * count, replacement=True, generator=make.generator)
    return torch.randperm(rows, generator=make.generator)[ranks].view(BATCHES, count).to(make.device)
