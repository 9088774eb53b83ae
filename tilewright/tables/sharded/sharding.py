"""Turns a table into one rank's shard."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tilewright.common.state_names import TABLE_STATE, state_shape
from tilewright.kernels.tiling.sizes import accumulator_dtype
from tilewright.tables.sharded.collectives import gather_json, largest_of_ranks
from tilewright.tables.sharded.exchange import exchange_of
from tilewright.tables.sharded.shard import Shard
from tilewright.tables.state import ADMITTED, WAITING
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
    exchange, store = exchange_of(group), table.store
    state = {} if table.weight.is_meta else table.state()
    summary = {
        "options": _shared_options(table, state),
        "seed": table.seed,
        "steps": table.steps,
        "number": exchange.next_number,
        "has_keys": any(name in state and len(state[name]) for name in ("keys", "waiting_keys")),
        "has_bloom_counts": "bloom_counters" in state and bool(state["bloom_counters"].any()),
        "moments": sorted(store.moments),
    }
    summaries = gather_json(summary, group, store.rows.device)
    _check_same_options([each["options"] for each in summaries])
    most = {name: max(each[name] for each in summaries) for name in summary if name != "options"}
    shard = Shard(store, exchange, most["number"])
    if most["has_keys"] or most["has_bloom_counts"]:
        if most["moments"] != summary["moments"]:
            dtype, weight = accumulator_dtype(store.rows.dtype), state["weight"]
            state = {name: tensor for name, tensor in state.items() if name not in TABLE_STATE}
            state |= {name: weight.new_zeros(state_shape(name, weight.shape), dtype=dtype) for name in most["moments"]}
        table.restore(_merged(state, shard))
    store.seed, store.steps = summaries[0]["seed"], most["steps"]
    store.journal.run(store.changes.forget)
    table.become_shard(shard)


def _shared_options(table: KeyedTable, state: Mapping[str, Tensor]) -> dict[str, Any]:
    names = ("embedding_dim", "init_std", "padding_key", "min_count", "limits")
    bloom = (len(state["bloom_counters"]), int(state["bloom_hashes"])) if "bloom_counters" in state else None
    options = {name: getattr(table, name) for name in names} | {"dtype": table.weight.dtype, "Bloom filter": bloom}
    options["hot_keys"] = None if table.hot_keys is None else "given"
    return {name: str(value) for name, value in options.items()}


def _check_same_options(options: list[dict[str, Any]]) -> None:
    for rank, theirs in enumerate(options):
        for name, first in options[0].items():
            if theirs[name] != first:
                raise ValueError(f"A sharded table's {name} is {first} on rank 0, and {theirs[name]} on rank {rank}")


def _merged(state: dict[str, Tensor], shard: Shard) -> dict[str, Tensor]:
    for group in ((*ADMITTED, *TABLE_STATE), WAITING):
        if names := [name for name in group if name in state]:
            state |= dict(zip(names, shard.route(*(state[name] for name in names)), strict=True))
    if "waiting_keys" in state:
        still_waits = ~torch.isin(state["waiting_keys"], state["keys"])
        state |= {name: state[name][still_waits] for name in WAITING}
    if "bloom_counters" in state:
        state["bloom_counters"] = largest_of_ranks(state["bloom_counters"], shard.exchange.group)
    return state
