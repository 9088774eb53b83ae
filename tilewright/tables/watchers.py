"""Hooks, through torch's own registries, by which tables learn of other ranks' wrappers and steps."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tilewright.tables.exchange import Purpose
from tilewright.tables.registry import tables_by_weight
from tilewright.tables.shard import Shard


@functools.cache
def watch_ranks() -> None:
    register_module_module_registration_hook(_refuse_plain_ddp)
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def collect_gradients(parameters: Any, purpose: Purpose) -> None:
    """Collective. A rank whose backward pass reached no table takes what the others have for it."""
    given = {id(each) for each in parameters}
    first_of_group: dict[int, Shard] = {}
    for shard in sorted(_shards(), key=lambda each: each.number):
        if id(shard.table.weight) in given and shard.table.weight.requires_grad:
            first_of_group.setdefault(id(shard.exchange), shard)
    for shard in first_of_group.values():
        shard.meet(purpose)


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


@torch._disable_dynamo
def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if _shards():
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        collect_gradients(parameters, Purpose.OPTIMIZER_STEP)


@torch._disable_dynamo
def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if shards := _shards():
        stepped = {id(each) for group in optimizer.param_groups for each in group["params"]}
        for shard in shards:
            # No optimizer may ever step a frozen table, which would keep its checkpointed lookups for good.
            if id(shard.table.weight) in stepped or not shard.table.weight.requires_grad:
                shard.end_step()
