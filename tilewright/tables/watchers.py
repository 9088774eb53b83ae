"""Hooks, through torch's own registries, by which tables learn of optimizers' steps and of wrappers."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tilewright.runtime.torch_private import calling_scaler, disable_dynamo
from tilewright.tables.journal import run_together
from tilewright.tables.sharded.notices import Purpose
from tilewright.tables.sharded.shard import Shard, by_exchange
from tilewright.tables.state_dicts import add_wrapper_name
from tilewright.tables.store import Store, clear_reserved_rows
from tilewright.tables.table import KeyedTable, tables_by_weight


@functools.cache
def watch_torch() -> None:
    register_module_module_registration_hook(_refuse_plain_ddp)
    register_module_module_registration_hook(_help_wrapper_load)
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def collect_gradients(parameters: Any, purpose: Purpose) -> None:
    """Collective. A rank whose backward pass reached no table takes what the others have for it."""
    given = {id(each) for each in parameters}
    shards = [each for each in _shards() if id(each.store.weight) in given and each.store.weight.requires_grad]
    for first, *_ in by_exchange(shards):
        first.meet(purpose)


def _shards() -> list[Shard]:
    return [table.shard for table in tables_by_weight().values() if table.shard is not None]


def _refuse_plain_ddp(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    """DDP takes its module as an attribute before it broadcasts anything."""
    if not isinstance(parent, DistributedDataParallel) or name != "module" or child is None:
        return
    tables = tables_by_weight()
    for key, parameter in child.named_parameters():
        if id(parameter) in tables and key not in getattr(parent, "parameters_to_ignore", ()):
            raise RuntimeError(
                f"DistributedDataParallel would overwrite {key!r}, the rows of a {type(tables[id(parameter)]).__name__}"
                ", with rank 0's, and mix the gradients of different keys. Use tw.nn.data_parallel(model)"
            )


def _help_wrapper_load(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    """Torch's `set_model_state_dict` adds the prefixes of DDP and `torch.compile` to parameters and buffers only."""
    is_wrapper = name == "_orig_mod" or (name == "module" and isinstance(parent, DistributedDataParallel))
    if is_wrapper and child is not None and any(isinstance(each, KeyedTable) for each in child.modules()):
        parent.register_load_state_dict_pre_hook(add_wrapper_name)


def _tables_of(optimizer: torch.optim.Optimizer) -> Iterator[tuple[KeyedTable, dict[str, Any]]]:
    if tables := tables_by_weight():
        for group in optimizer.param_groups:
            yield from ((tables[id(param)], group) for param in group["params"] if id(param) in tables)


def _refuse_state_by_row(optimizer: torch.optim.Optimizer) -> None:
    """State of its own, by row number, would be left behind when the table grows or gives a row to another key."""
    for table, group in _tables_of(optimizer):
        if table.weight.requires_grad and not (type(optimizer) is torch.optim.SGD and not group["momentum"]):
            raise RuntimeError(
                f"{type(optimizer).__name__} cannot follow a {type(table).__name__}, which grows and reuses its rows. "
                "Use tw.optim.SparseAdam, SparseAdamAsync, SparseAdagrad or SparseFtrl, or SGD without momentum"
            )


@disable_dynamo
def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not getattr(optimizer, "follows_tables", False):
        _refuse_state_by_row(optimizer)
    if not getattr(optimizer, "meets_other_ranks", False) and _shards():
        tables = [table for table, _group in _tables_of(optimizer)]
        collect_gradients([table.weight for table in tables], Purpose.OPTIMIZER_STEP)
        refuse_gradients_that_stayed_scaled(optimizer, [table.shard for table in tables if table.shard is not None])


def refuse_gradients_that_stayed_scaled(optimizer: torch.optim.Optimizer, shards: Iterable[Shard]) -> None:
    exchanges = {shard.exchange for shard in shards}
    was_late = any(each.was_late for each in exchanges)
    for exchange in exchanges:
        exchange.was_late = False
    # An optimizer that is given `grad_scale` has yet to unscale its gradients.
    if was_late and getattr(optimizer, "grad_scale", None) is None and calling_scaler() is not None:
        raise RuntimeError(
            "A rank got gradients for a sharded HashEmbedding after GradScaler had unscaled its others, because its "
            "backward pass did not reach the table. Run backward on every rank, through tw.nn.data_parallel(model)"
        )


@disable_dynamo
def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not (tables := tables_by_weight()):
        return
    params = (param for group in optimizer.param_groups for param in group["params"])
    if stepped := [tables[id(param)].store for param in params if id(param) in tables]:
        run_together(
            [store.journal for store in stepped], _end_step, stepped, getattr(optimizer, "skipped_last_step", False)
        )
    for table in tables.values():
        # No optimizer may ever step a frozen table, which would keep its checkpointed lookups for good.
        if (shard := table.shard) is not None and (shard.store in stepped or not shard.store.weight.requires_grad):
            shard.end_step()


def _end_step(stores: list[Store], skipped: bool) -> None:
    clear_reserved_rows(stores)
    for store in stores:
        store.end_step(skipped)
