"""Copies stored values into this rank's part of live tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.tensors import check_dense, local_box, local_tensor
from tilewright.checkpoint.values import Values
from tilewright.checkpoint.workers import workers
from tilewright.common.tensors import is_distributed, is_expanded


class Fill:
    """`before` gives the local tensor the values that stay wherever `values` has gaps."""

    def __init__(
        self, name: str, target: Tensor, values: Values, before: Callable[[Tensor], object] | None = None
    ) -> None:
        check_dense(target, name)
        self._target, self._local, self._before = target, local_tensor(target), before
        if self._local.numel() and is_expanded(self._local):
            raise CheckpointError(f"{name!r} is an expanded view, and cannot be written to. Clone it, or skip it")
        self._box = local_box(target, name)
        self.pieces = list(values.pieces(self._box)) if self._box.volume else []

    def run(self, verify: bool = False) -> None:
        """Without `verify`, the caller must have checked the pieces, as `verify_all` does."""
        for piece in self.pieces if verify else ():
            piece.verify()
        with torch.inference_mode() if self._local.is_inference() else contextlib.nullcontext():
            if self._before is not None:
                self._before(self._local)
            for piece in self.pieces:
                piece.box.within(self._box).of(self._local).copy_(piece.read())
        if is_distributed(self._target):
            torch.autograd.graph.increment_version(self._target)


def verify_all(fills: Iterable[Fill]) -> None:
    """Raises if any byte that the fills need is missing or damaged."""
    checks = [check for fill in fills for piece in fill.pieces for check in piece.checks]
    threads = max(1, min(torch.get_num_threads(), len(checks)))
    # A few batches a thread, since a task for each small tensor would cost more than its check.
    size = -(-len(checks) // (8 * threads)) or 1

    def run_batch(start: int) -> None:
        for check in checks[start : start + size]:
            check()

    with workers(threads) as hand_over:
        for start in range(0, len(checks), size):
            hand_over(partial(run_batch, start))
