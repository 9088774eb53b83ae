"""Chooses the rows that leave the device when others need room."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from tilewright.tables.directory import COUNT, LAST_USED, RESERVED_ROWS, Directory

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
    counts, last_used = directory.usage[:, COUNT], directory.usage[:, LAST_USED]
    may_leave = counts >= 0
    for rows in (batch_rows, *held_rows):
        may_leave[rows] = False
    candidates, lacking = may_leave.nonzero().view(-1), missing - len(directory.free)
    if len(candidates) < lacking:
        own = int((batch_rows.unique() >= RESERVED_ROWS).sum())
        raise _too_many(directory.capacity, own + missing, len(directory) - len(candidates) - own)
    count = max(lacking, int(directory.capacity * _SHARE_THAT_LEAVES))
    if count >= len(candidates):
        return candidates
    worth = ((counts + 1) / ((steps - last_used).clamp_(min=0) + _PATIENCE))[candidates]
    leaves = torch.zeros_like(candidates, dtype=torch.bool)
    leaves[worth.topk(count, largest=False, sorted=False).indices] = True
    return candidates[leaves]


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
