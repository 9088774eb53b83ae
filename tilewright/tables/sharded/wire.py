"""How the rows of many tables lie in one message: by rank, and for each rank by entry, which is a table or a feature.

Elsewhere they are in the order of the entries, and for each entry by rank. Rows of any dtype travel as 16-bit words.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright.kernels.shared.catalog import Slices, sizes_of, starts_of
from tilewright.kernels.tables.moves import Sources, move_rows

WORD = torch.int16


def words_in_row(matrix: Tensor) -> int:
    return matrix.shape[1] * matrix.itemsize // WORD.itemsize


def as_words(matrices: Sequence[Tensor]) -> list[Tensor]:
    """The matrices are contiguous."""
    return [each.view(WORD) for each in matrices]


class Layout:
    """`counts`, on the CPU, has the rows of each rank and entry. `slots` has the number of each row in the message."""

    def __init__(self, counts: Tensor, widths: Sequence[int], device: torch.device) -> None:
        self.counts, self.widths = counts, widths
        self.by_rank, self.by_entry = counts.sum(1).tolist(), counts.sum(0).tolist()
        self.starts, total = starts_of(self.by_entry), sum(self.by_rank)
        sizes = counts.new_tensor(widths).expand_as(counts)
        self.words_by_rank = (counts * sizes).sum(1).tolist()
        in_message, in_entries = counts.flatten(), counts.t().flatten()
        shifts = _starts(in_message).view(counts.shape).t().flatten() - _starts(in_entries)
        self.slots = _spread(shifts, in_entries, total, device).add_(torch.arange(total, device=device))
        self._sizes = _spread(sizes.flatten(), in_message, total, device)

    def sent(self, values: Tensor) -> Tensor:
        """One number for each row, in the order of the message."""
        return torch.empty_like(values).index_copy_(0, self.slots, values)

    def received(self, values: Tensor) -> Tensor:
        return values.index_select(0, self.slots)

    def places(self, is_included: Tensor | None = None) -> Tensor:
        """The first word of each row, in a message of all rows, or of those that are flagged in its order."""
        return self.received(_starts(self._sizes if is_included is None else self._sizes * is_included))

    def words_of(self, is_included: Tensor) -> list[int]:
        """For each rank."""
        ends = torch.cat([self._sizes.new_zeros(1), (self._sizes * is_included).cumsum(0)])
        return ends[ends.new_tensor(starts_of(self.by_rank))].diff().tolist()

    def pack(self, matrices: Sequence[Tensor], picks: Tensor) -> Tensor:
        """The message in which each entry has these rows of its matrix."""
        return pack_rows(matrices, Slices(picks, self.starts), self.places(), sum(self.words_by_rank))

    def unpack(self, message: Tensor, places: Tensor, out: Slices | Sequence[Tensor]) -> None:
        sources = Sources.within(message, self.widths)
        move_rows(sources, self.by_entry, out, message.device, picks=Slices(places, self.starts))


def pack_rows(matrices: Sequence[Tensor], picks: Slices, places: Tensor, words: int) -> Tensor:
    """A message of so many words, with each picked row at its place."""
    message, starts = places.new_empty(words, dtype=WORD), picks.starts
    counts = sizes_of(starts)
    sources = Sources.of(as_words(matrices))
    move_rows(sources, counts, message, message.device, picks=picks, places=Slices(places, starts))
    return message


def _starts(sizes: Tensor) -> Tensor:
    return sizes.cumsum(0) - sizes


def _spread(values: Tensor, counts: Tensor, total: int, device: torch.device) -> Tensor:
    return values.to(device).repeat_interleave(counts.to(device), output_size=total)
