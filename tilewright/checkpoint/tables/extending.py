"""Adds to stored layers where it is known which keys may have changed. The work follows the number of those."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright.checkpoint.tables.increments import MOST_LAYERS, MOST_STORED, place_of
from tilewright.checkpoint.tables.rows import Layer, Rows, RowType, distinct, equal_rows, resolve, search

_ABSENT = -1


def changed(rows: Rows, is_likely: Tensor, gone: Tensor, layers: Sequence[Layer]) -> tuple[Rows, Tensor]:
    """Those of `rows` that `layers` lack, and those of the keys that are `gone` that they have.

    A row that `is_likely` to have changed is taken without a look at the stored one.
    """
    doubtful = (~is_likely).nonzero().view(-1)
    is_stored, stored = _stored(rows.row, rows.keys[doubtful], layers)
    doubtful = doubtful[is_stored]
    is_changed = torch.ones_like(is_likely).index_copy_(0, doubtful, ~equal_rows(rows.where(doubtful), stored))
    return rows.where(is_changed), gone[_stored(rows.row, gone, layers)[0]]


def compacted(row: RowType, length: int, layers: Sequence[Layer], earlier: Sequence[Layer]) -> list[Layer] | None:
    """`layers` add up to `length` keys. Of the stored ones, only those that `earlier` starts with may stay as they are.

    None if it is time to write the sheet whole.
    """
    pairs = enumerate(zip(layers, earlier, strict=False))
    count = next((n for n, (own, other) in pairs if place_of(own) != place_of(other)), min(len(layers), len(earlier)))
    if not count:
        return None
    kept = list(layers[:count])
    if count < len(layers):
        new = _merged(row, layers[count:])
        kept = [*(layer for layer in kept if not _is_replaced(layer, new)), new]
    if len(kept) > MOST_LAYERS:
        # Only layers of like size are merged, so a row is written again a few times, however long the chain grows.
        first = len(kept) - 2
        while first > 1 and _size(kept[first - 1 : first]) <= _size(kept[first:]):
            first -= 1
        kept[first:] = [_merged(row, kept[first:])]
    return kept if _size(kept) <= MOST_STORED * length else None


def _stored(row: RowType, keys: Tensor, layers: Sequence[Layer]) -> tuple[Tensor, Rows]:
    """Whether each of the ascending `keys` has a row in `layers`, and those rows. Their files are known to be sound."""
    origins, positions = torch.full_like(keys, _ABSENT), torch.zeros_like(keys)
    sought = torch.arange(len(keys), device="cpu")
    for number, layer in reversed(list(enumerate(layers))):
        if not len(sought):
            break
        is_here, places = search(layer.keys.read(verify=False), keys[sought])
        origins[sought[is_here]], positions[sought[is_here]] = number, places
        sought = sought[~is_here]
        if layer.removed.nbytes:
            sought = sought[~torch.isin(keys[sought], layer.removed.read(verify=False))]
    is_stored = origins != _ABSENT
    sources = {origin: layers[origin].rows.read(verify=False) for origin in distinct(origins[is_stored])}
    return is_stored, Rows(row, keys[is_stored], origins[is_stored], positions[is_stored], sources)


def _merged(row: RowType, layers: Sequence[Layer]) -> Layer:
    rows, removed = resolve(row, [layers]), torch.cat([layer.removed.read() for layer in layers]).unique()
    return rows.layer(removed[~rows.find(removed)[0]])


def _is_replaced(layer: Layer, new: Layer) -> bool:
    if layer.removed.nbytes or layer.keys.nbytes > new.keys.nbytes:
        return False
    keys, new_keys = layer.keys.read(verify=False), new.keys.read()
    # A few keys mostly settle it.
    return all(search(new_keys, each)[0].all() for each in (keys[:: len(keys) // 64 + 1].contiguous(), keys))


def _size(layers: Sequence[Layer]) -> int:
    return sum(layer.keys.shape[0] + layer.removed.shape[0] for layer in layers)
