"""A running average of a model that has hash tables."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.common.state_names import TABLE_STATE
from tilewright.runtime.torch_private import disable_dynamo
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
    state = {name: tensor for name, tensor in table.state().items() if name not in TABLE_STATE}
    old_keys, old_rows = average.export()
    keys, rows = state["keys"].to(old_keys.device), state["weight"].to(old_rows)
    is_known = torch.isin(keys, old_keys)
    rows[is_known] = old_rows[torch.searchsorted(old_keys, keys[is_known])].lerp(rows[is_known], 1 - decay)
    average.restore(state | {"weight": rows})
