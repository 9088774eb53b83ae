"""What a checkpoint needs to save and load a table without a second copy of its rows."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from tilewright.tables.table import KeyedTable

_left_out = ContextVar("tables_left_out", default=False)


@contextlib.contextmanager
def tables_left_out() -> Iterator[None]:
    """Within this, `state_dict()` and `load_state_dict()` pass over tables."""
    token = _left_out.set(True)
    try:
        yield
    finally:
        _left_out.reset(token)


def are_tables_left_out() -> bool:
    return _left_out.get()


def admission_state(table: KeyedTable) -> dict[str, Tensor]:
    """A copy of what `state()` has on keys without a row."""
    return table._admission.state()


def restore_without_rows(table: KeyedTable, state: Mapping[str, Tensor]) -> None:
    """Like `restore`, for a state with no weight and no moments. Each key gets a row of zeros."""
    zeros = table.weight.data.new_zeros(()).expand(len(state["keys"]), table.embedding_dim)
    table.restore({**state, "weight": zeros})
    # A weight that was swapped for one with memory still lists its hooks, but calls them only once they are set anew.
    table.weight._backward_hooks = table.weight._backward_hooks


def write_rows(table: KeyedTable, moment: str | None, slabs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Sets the weight, or a moment. Each slab is keys that the table has, and their rows."""
    with torch.inference_mode(False):
        target = table.weight.data if moment is None else table.moment(moment)
        for keys, rows in slabs:
            target.index_copy_(0, table.directory.find(keys.to(target.device)), rows.to(target.device, target.dtype))
