"""Chooses the rows that leave the device when others need room."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from tilewright.tables.directory import RESERVED_ROWS, Directory

# Making room costs a pass over the whole tier, so this share of it leaves at once.
_SHARE_THAT_LEAVES = 0.25
# A key that has been idle for this many steps counts half.
_PATIENCE = 16


class HotTierFullError(RuntimeError):
    """More rows are needed on the device at once than `hot_keys` allows."""


def rows_to_demote(
    directory: Directory, steps: int, missing: int, batch_rows: Tensor, held_rows: Iterable[Tensor]
) -> Tensor:
    """Ascending, and enough to leave room for `missing` more keys. `directory` has its full capacity."""
    counts, last_used = directory.usage.unbind(1)
    # A row that must stay, or that has no key, is worth more than any other.
    worth = (counts + 1).float() / (steps + _PATIENCE - last_used).clamp_(min=_PATIENCE)
    for rows in (directory.free, torch.arange(RESERVED_ROWS, device=worth.device), batch_rows, *held_rows):
        worth.index_fill_(0, rows, torch.inf)
    movable, lacking = int((worth < torch.inf).count_nonzero()), missing - len(directory.free)
    if movable < lacking:
        own = int((batch_rows.unique() >= RESERVED_ROWS).sum())
        raise _too_many(directory.capacity, own + missing, len(directory) - movable - own)
    return _least(worth, min(max(lacking, int(directory.capacity * _SHARE_THAT_LEAVES)), movable))


def _least(values: Tensor, count: int) -> Tensor:
    """The ascending positions of the `count` least."""
    if values.is_cpu:
        # Several times faster than `topk`.
        return torch.from_numpy(np.sort(np.argpartition(values.numpy(), count - 1)[:count]))
    return values.topk(count, largest=False, sorted=False).indices.sort().values


def _too_many(hot_keys: int, distinct: int, held: int) -> HotTierFullError:
    if distinct > hot_keys:
        return HotTierFullError(
            f"A batch has {distinct:,} distinct keys, and this HashEmbedding keeps at most hot_keys={hot_keys:,} rows "
            "on its device. Raise hot_keys, or use smaller batches"
        )
    return HotTierFullError(
        f"A batch has {distinct:,} distinct keys, and {held:,} other rows must stay on the device for a gradient or "
        f"for lookups that await their backward pass. That is more than hot_keys={hot_keys:,}. Raise it, call "
        "zero_grad() before the next lookup, accumulate fewer batches, or evaluate under torch.no_grad()"
    )
