"""The two sides of a sharded lookup: what this rank asks of the owners, and what the ranks ask of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.kernels.shared.catalog import Slices, starts_of
from tilewright.kernels.tables.moves import Sources, rows_differ
from tilewright.tables.directory import RESERVED_ROWS, UNKNOWN_ROW
from tilewright.tables.grouping import distinct_keys, end_to_end, repeated
from tilewright.tables.journal import run_together
from tilewright.tables.lookup import Request, find_together, locate_together
from tilewright.tables.sharded.collectives import Part
from tilewright.tables.sharded.fetched import Fetched
from tilewright.tables.sharded.ownership import owner_of
from tilewright.tables.sharded.wire import Layout, as_words, pack_rows, words_in_row

# Added to the kind of a row in an answer, if the row is in that answer too.
INCLUDED = 4
_WORDS_ALIGNED = 8


class Batch:
    """A copy of the keys of some features. `digest` is equal on ranks whose messages about it would fit."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.tables, self.shapes = [each.table for each in requests], [each.keys.shape for each in requests]
        self.shards: list[Any] = [table.shard for table in self.tables]
        self.keys = end_to_end([each.keys for each in requests])
        self.forms = [(table.store.rows.dtype, table.embedding_dim) for table in self.tables]
        self.widths = [words_in_row(table.store.rows) for table in self.tables]
        self.digest = abs(hash((*[shard.number for shard in self.shards], *self.widths)))

    def is_like(self, other: Batch) -> bool:
        is_same_call = (self.tables, self.forms, self.shapes) == (other.tables, other.forms, other.shapes)
        return is_same_call and self.keys.device == other.keys.device and torch.equal(self.keys, other.keys)

    def fits_tables(self) -> bool:
        """False if one has been cast or moved since."""
        present = [((rows := table.store.rows).dtype, rows.shape[1], rows.device) for table in self.tables]
        return present == [(*form, self.keys.device) for form in self.forms]

    def within_journals(self, work: Callable[..., Any], *arguments: Any) -> Any:
        return run_together([table.store.journal for table in self.tables], work, *arguments)

    def matrices(self) -> list[Tensor]:
        return [table.store.rows for table in self.tables]


class Question:
    """What this rank asks for: the distinct keys of each feature. `which` has that of each given key."""

    def __init__(self, batch: Batch, ranks: int) -> None:
        self.batch, keys, features = batch, batch.keys, len(batch.tables)
        groups = repeated(range(0, features * ranks, ranks), [each.numel() for each in batch.shapes], keys)
        self.distinct, self.which = distinct_keys(keys, groups + owner_of(keys, ranks), features * ranks)
        counts = torch.tensor(self.distinct.starts, device="cpu").diff().view(features, ranks).t()
        self.layout = Layout(counts, batch.widths, keys.device)

    def parts(self, expected: list[int]) -> list[Part]:
        layout, (keys, occurrences, *_) = self.layout, self.distinct
        header = [len(self.batch.tables)] * len(expected)
        by_key = [Part(layout.sent(each), layout.by_rank, expected) for each in (keys, occurrences)]
        return [Part(layout.counts.flatten().to(keys.device), header, header), *by_key]

    def fetched(self, kinds: Tensor, words: Tensor, places: Tensor) -> list[Fetched]:
        """`kinds` has for each distinct key the reserved row that it reads, or `RESERVED_ROWS` if it has its own."""
        batch, layout = self.batch, self.layout
        sizes = [(RESERVED_ROWS + count) * width for count, width in zip(layout.by_entry, batch.widths, strict=True)]
        starts = starts_of([size + -size % _WORDS_ALIGNED for size in sizes])
        memory = words.new_zeros(starts[-1])
        after_reserved = [start + RESERVED_ROWS * width for start, width in zip(starts, batch.widths, strict=False)]
        layout.unpack(words, places, Slices(memory, after_reserved))
        firsts = repeated(layout.starts[:-1], layout.by_entry, kinds)
        own = torch.arange(RESERVED_ROWS, RESERVED_ROWS + len(kinds), device=kinds.device) - firsts
        rows = torch.where(kinds < RESERVED_ROWS, kinds, own)[self.which]
        by_feature = zip(
            rows.split_with_sizes([each.numel() for each in batch.shapes]), batch.shapes, starts, sizes, batch.forms,
            self.distinct.keys.split_with_sizes(layout.by_entry), batch.shards, strict=False,
        )  # fmt: skip
        return [
            Fetched(rows.view(shape), memory[at : at + size].view(dtype).view(-1, width), keys, shard.store.removals)
            for rows, shape, at, size, (dtype, width), keys, shard in by_feature
        ]


class Asked:
    """What the ranks ask of this one."""

    def __init__(self, batch: Batch, counts: Tensor, keys: Tensor, occurrences: Tensor) -> None:
        self.batch = batch
        self.layout = layout = Layout(counts.cpu().view(-1, len(batch.tables)), batch.widths, keys.device)
        by_feature = (layout.received(each).split_with_sizes(layout.by_entry) for each in (keys, occurrences))
        self.requests = [Request(*each) for each in zip(batch.tables, *by_feature, strict=True)]

    def answer(self, is_stale: Tensor | None, words: int) -> tuple[Tensor, Tensor]:
        """Counts and admits the keys. Returns the kinds of all rows, and the stale ones or else all."""
        layout, rows = self.layout, torch.cat([found.rows for found in locate_together(self.requests)])
        kinds = layout.sent(rows.clamp(max=RESERVED_ROWS).to(torch.uint8))
        if is_stale is None:
            return kinds, layout.pack(self.batch.matrices(), rows)
        kept = layout.received(is_stale).nonzero().view(-1)
        picks = Slices(rows[kept], torch.searchsorted(kept, kept.new_tensor(layout.starts)).tolist())
        stale_rows = pack_rows(self.batch.matrices(), picks, layout.places(is_stale)[kept], words)
        return kinds + INCLUDED * is_stale.to(torch.uint8), stale_rows

    def present_rows(self) -> Tensor:
        """Nothing is counted."""
        return self.layout.pack(self.batch.matrices(), torch.cat(find_together(self.requests)))

    def stale_among(self, sent: Tensor) -> Tensor:
        """In the order of the message, the rows that are not as they were sent, or that a lookup may yet give."""
        layout, rows = self.layout, torch.cat(find_together(self.requests))
        sources = Sources.of(as_words(self.batch.matrices()))
        return layout.sent(
            rows_differ(sources, Slices(rows, layout.starts), sent, layout.places()) | (rows == UNKNOWN_ROW)
        )
