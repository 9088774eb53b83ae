"""Finds the table of a parameter, and tells tables of the steps that optimizers take."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

if TYPE_CHECKING:
    from tilewright.tables.table import KeyedTable

_tables: weakref.WeakSet[KeyedTable] = weakref.WeakSet()


def register(table: KeyedTable) -> None:
    _watch_optimizers()
    _tables.add(table)


def tables_by_weight() -> dict[int, KeyedTable]:
    """Keyed by `id(parameter)`."""
    return {id(table.weight): table for table in _tables}


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _tables_of(optimizer: torch.optim.Optimizer) -> Iterator[tuple[KeyedTable, dict[str, Any]]]:
    if tables := tables_by_weight():
        for group in optimizer.param_groups:
            yield from ((tables[id(param)], group) for param in group["params"] if id(param) in tables)


@torch._disable_dynamo
def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """State of its own, by row number, would be left behind when the table grows or gives a row to another key."""
    if getattr(optimizer, "follows_tables", False):
        return
    for table, group in _tables_of(optimizer):
        if table.weight.requires_grad and not (type(optimizer) is torch.optim.SGD and not group["momentum"]):
            raise RuntimeError(
                f"{type(optimizer).__name__} cannot follow a {type(table).__name__}, which grows and reuses its rows. "
                "Use tw.optim.SparseAdam, tw.optim.SparseAdamAsync, or torch.optim.SGD without momentum"
            )


@torch._disable_dynamo
def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for table, _group in _tables_of(optimizer):
        table.end_step(skipped=getattr(optimizer, "skipped_last_step", False))
