"""Autograd knows rows by their numbers. This tells which rows it may still use, and which so must not move."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from tilewright.runtime.torch_private import is_graph_kept, queue_callback
from tilewright.tables.directory import Directory


class _Hold:
    """A hook on the node of a lookup, which keeps it alive. A logged loss keeps that node long after its backward."""

    def __init__(self, keys: Tensor) -> None:
        self.keys: Tensor | None = keys

    def __call__(self, *_: Any) -> None:
        if not is_graph_kept():
            # Only at the end of the pass has the gradient surely reached the weight.
            queue_callback(self._release)

    def _release(self) -> None:
        self.keys = None


class Holds:
    def __init__(self) -> None:
        self._holds: list[weakref.ref[_Hold]] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Holds, ()

    def add(self, keys: Tensor, result: Any) -> None:
        result.grad_fn.register_hook(hold := _Hold(keys.clone()))
        self._holds = [each for each in self._holds if _keys_of(each) is not None] + [weakref.ref(hold)]

    def rows(self, directory: Directory, grad: Tensor | None) -> Iterator[Tensor]:
        """Those of live graphs, and of the gradient. Even one that was applied may be added to and applied again."""
        for keys in map(_keys_of, self._holds):
            if keys is not None:
                yield directory.find(keys.to(directory.keys.device)).view(-1)
        if grad is not None:
            yield rows_named_by(grad)


def rows_named_by(grad: Tensor) -> Tensor:
    return grad._indices()[0] if grad.is_sparse else grad.ne(0).any(1).nonzero().view(-1)


def _keys_of(reference: weakref.ref[_Hold]) -> Tensor | None:
    return None if (hold := reference()) is None else hold.keys
