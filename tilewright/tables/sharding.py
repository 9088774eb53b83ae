"""Turns a table into one rank's shard, and decides what a shard takes from a state dict."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from tilewright.common.state_names import MOMENTS
from tilewright.tables.exchange import exchange_of
from tilewright.tables.shard import Shard
from tilewright.tables.state import ADMITTED, WAITING

if TYPE_CHECKING:
    from tilewright.tables.table import KeyedTable


def shard_table(table: KeyedTable, group: Any = None) -> None:
    """Collective. The table gets rank 0's seed and the keys of all ranks; of equal keys, the lowest rank's row."""
    group = dist.group.WORLD if group is None else group
    if dist.get_rank(group) < 0:
        raise ValueError("This rank is not in the process group that the table is to be sharded over")
    if table.shard is not None:
        if table.shard_group is not group:
            raise ValueError(f"The {type(table).__name__} is already sharded over another process group")
        return
    exchange = exchange_of(group)
    state = {} if table.weight.is_meta else table.state()
    summary = {
        "options": _shared_options(table, state),
        "seed": table.seed,
        "steps": table.steps,
        "number": exchange.next_number,
        "has_keys": any(name in state and len(state[name]) for name in ("keys", "waiting_keys")),
        "has_bloom_counts": "bloom_counters" in state and bool(state["bloom_counters"].any()),
        "has_moments": bool(table.moments),
    }
    summaries: list[Any] = [None] * exchange.ranks
    dist.all_gather_object(summaries, summary, group=group)
    _check_same_options([each["options"] for each in summaries])
    most = {name: max(each[name] for each in summaries) for name in summary if name != "options"}
    shard = Shard(table, exchange, most["number"])
    if most["has_keys"] or most["has_bloom_counts"]:
        if most["has_moments"]:
            state |= {name: table.moment(name)[table.directory.rows_by_key()] for name in MOMENTS}
        table.restore(_merged(state, shard))
    table.seed, table.steps = summaries[0]["seed"], most["steps"]
    table.shard, table.shard_group = shard, group


def placement(table: KeyedTable) -> tuple[int, int]:
    """The table's rank, and the number of ranks."""
    group = table.shard_group
    return (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))


def problem_with_placement(table: KeyedTable, saved: tuple[int, int] | None) -> str | None:
    """A shard anywhere but in its own place would pass for the whole table."""
    if saved is None or saved[1] == 1 or tuple(saved) == placement(table):
        return None
    rank, ranks = placement(table)
    return (
        f"it holds only the keys of rank {saved[0]} of {saved[1]}, and this is rank {rank} of {ranks}. "
        "Save and load a sharded table with FlexCheckpoint"
    )


def owned_part(table: KeyedTable, state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    if table.shard_group is None:
        return state
    part = dict(state)
    for names in ((*ADMITTED, *MOMENTS), WAITING):
        if names[0] in state:
            is_owned = table.owns(state[names[0]])
            part |= {name: state[name][is_owned.to(state[name].device)] for name in names if name in state}
    return part


def _shared_options(table: KeyedTable, state: Mapping[str, Tensor]) -> dict[str, Any]:
    names = ("embedding_dim", "init_std", "padding_key", "min_count", "limits")
    bloom = (len(state["bloom_counters"]), int(state["bloom_hashes"])) if "bloom_counters" in state else None
    return {name: getattr(table, name) for name in names} | {"dtype": table.weight.dtype, "Bloom filter": bloom}


def _check_same_options(options: list[dict[str, Any]]) -> None:
    for rank, theirs in enumerate(options):
        for name, first in options[0].items():
            if theirs[name] != first:
                raise ValueError(f"A sharded table's {name} is {first} on rank 0, and {theirs[name]} on rank {rank}")


def _merged(state: dict[str, Tensor], shard: Shard) -> dict[str, Tensor]:
    for group in ((*ADMITTED, *MOMENTS), WAITING):
        if names := [name for name in group if name in state]:
            state |= dict(zip(names, shard.route(*(state[name] for name in names)), strict=True))
    if "waiting_keys" in state:
        still_waits = ~torch.isin(state["waiting_keys"], state["keys"])
        state |= {name: state[name][still_waits] for name in WAITING}
    if "bloom_counters" in state:
        dist.all_reduce(state["bloom_counters"], dist.ReduceOp.MAX, group=shard.exchange.group)
    return state
