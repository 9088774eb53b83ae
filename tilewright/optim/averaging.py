"""A running average of a model that has hash tables."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.runtime.torch_private import disable_dynamo
from tilewright.tables.contents import facts_of
from tilewright.tables.directory import COUNT, LAST_USED
from tilewright.tables.listing import Listing, Slab
from tilewright.tables.moves import bytes_a_row, slabs_of
from tilewright.tables.table import KeyedTable

# What DDP, `data_parallel`, `MixedPrecision` and `torch.compile` put before every name.
_WRAPPERS = ("module.", "_orig_mod.")


@disable_dynamo
@torch.no_grad()
def update_average(average: Module, model: Module, decay: float) -> None:
    """Sets each parameter of `average` to `decay` times itself plus `1 - decay` times that of `model`.

    Hash tables are averaged by key, and get the keys of `model`. A new key starts from its row there. Buffers are
    copied. A decay of `n / (n + 1)` after `n` updates gives the plain mean. Either model may be wrapped.
    """
    if not 0 <= decay <= 1:
        raise ValueError(f"decay must be from 0 to 1, not {decay}")
    own, theirs = _parts(average), _parts(model)
    for name in sorted(own.keys() | theirs.keys()):
        if (first := _described(own.get(name))) != (second := _described(theirs.get(name))):
            raise ValueError(f"{name!r} is {first} in the average, and {second} in the model")
        if _is_16_bit(own[name]) and _values(theirs[name]).requires_grad:
            raise ValueError(
                f"{name!r} has 16 bits in the average, which would round small updates away. Call float() on it first"
            )
    for name, target in own.items():
        source = theirs[name]
        if isinstance(target, KeyedTable) and isinstance(source, KeyedTable):
            _average_table(target, source, decay)
        elif isinstance(target, torch.nn.Parameter) and (target.is_floating_point() or target.is_complex()):
            target.lerp_(source.to(target), 1 - decay)  # type: ignore[arg-type]
        else:
            target.copy_(source)  # type: ignore[operator, arg-type]


def _parts(model: Module) -> dict[str, KeyedTable | Tensor]:
    tables = {id(each.weight): each for each in model.modules() if isinstance(each, KeyedTable)}
    parts = {name: tables.get(id(each), each) for name, each in (*model.named_parameters(), *model.named_buffers())}
    while parts and any(all(name.startswith(wrapper) for name in parts) for wrapper in _WRAPPERS):
        parts = {name.partition(".")[2]: part for name, part in parts.items()}
    return parts


def _values(part: KeyedTable | Tensor) -> Tensor:
    return part.weight if isinstance(part, KeyedTable) else part


def _is_16_bit(part: KeyedTable | Tensor) -> bool:
    return _values(part).dtype in (torch.float16, torch.bfloat16)


def _described(part: KeyedTable | Tensor | None) -> str:
    if isinstance(part, KeyedTable):
        rank, ranks = part.placement
        return f"a table of width {part.embedding_dim}, padding key {part.padding_key}, on rank {rank} of {ranks}"
    return "missing" if part is None else f"of shape {list(part.shape)}"


def _average_table(average: KeyedTable, table: KeyedTable, decay: float) -> None:
    """By slabs, so that a table that spills to files never has to fit in memory."""
    new, facts = table.store.journal.run(lambda: (Listing.of(table.store.tiers(lent=True)), facts_of(table.store)))
    old = average.store.journal.run(lambda: Listing.of(average.store.tiers(lent=True)))

    def blended(slab: slice) -> tuple[Tensor, Tensor]:
        keys = new.keys[slab].to(old.keys.device)
        rows = new.read("weight", slab).to(keys.device, average.store.rows.dtype)
        if len(old.keys):
            places = torch.searchsorted(old.keys, keys).clamp_(max=len(old.keys) - 1)
            is_known = old.keys[places] == keys
            rows[is_known] = old.read("weight", places[is_known]).lerp(rows[is_known], 1 - decay)
        return keys, rows

    slabs = [
        Slab("weight", partial(blended, each)) for each in slabs_of(len(new.keys), bytes_a_row(average.store.rows))
    ]
    if average.hot_keys is None:
        # Such a table is restored in place, over the rows that these read.
        slabs = [slab.held() for slab in slabs]
    state = facts | {"keys": new.keys, "counts": new.usage[:, COUNT], "last_used": new.usage[:, LAST_USED]}
    average.prepare_restore(state, (), slabs)()
