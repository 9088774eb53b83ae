"""Fetches the rows of any number of sharded tables from their owners, in one meeting and two messages.

The keys of the next batch can go along, and their rows then travel while this batch computes. By the time they are
used, a step has changed some and a lookup may admit others. So the owners compare, and send those again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.kernels.shared.catalog import Slices, starts_of
from tilewright.kernels.tables.moves import Sources, rows_differ
from tilewright.tables.collectives import Part, start_swap, swap_parts
from tilewright.tables.directory import RESERVED_ROWS, UNKNOWN_ROW
from tilewright.tables.exchange import Exchange
from tilewright.tables.fetched import Fetched, with_gradients
from tilewright.tables.grouping import distinct_keys, end_to_end, repeated
from tilewright.tables.journal import run_together
from tilewright.tables.lookup import Request, find_together, locate_together
from tilewright.tables.notices import Notice, Purpose
from tilewright.tables.ownership import owner_of
from tilewright.tables.replay import is_recomputing
from tilewright.tables.shard import Shard
from tilewright.tables.shared_errors import failing_together
from tilewright.tables.wire import Layout, as_words, pack_rows, words_in_row

# The places of a notice's amounts. The last three are -1 from a rank that has no part in prefetching.
_KEYS, _STALE_WORDS, _NEXT_KEYS, _NEXT_DIGEST = range(4)
# Added to the kind of a row in an answer, if the row is in that answer too.
_INCLUDED = 4
_WORDS_ALIGNED = 8


class _Batch:
    """A copy of the keys of some features. `digest` is equal on ranks whose messages about it would fit."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.tables, self.shapes = [each.table for each in requests], [each.keys.shape for each in requests]
        self.shards: list[Any] = [table.shard for table in self.tables]
        self.keys = end_to_end([each.keys for each in requests])
        self.forms = [(table.store.rows.dtype, table.embedding_dim) for table in self.tables]
        self.widths = [words_in_row(table.store.rows) for table in self.tables]
        self.digest = abs(hash((*[shard.number for shard in self.shards], *self.widths)))

    def is_like(self, other: _Batch) -> bool:
        return (self.tables, self.forms, self.shapes, self.keys.device) == (
            *(other.tables, other.forms, other.shapes, other.keys.device),
        ) and torch.equal(self.keys, other.keys)

    def fits_tables(self) -> bool:
        """False if one has been cast or moved since."""
        present = [((rows := table.store.rows).dtype, rows.shape[1], rows.device) for table in self.tables]
        return present == [(*form, self.keys.device) for form in self.forms]

    def within_journals(self, work: Callable[..., Any], *arguments: Any) -> Any:
        return run_together([table.store.journal for table in self.tables], work, *arguments)

    def matrices(self) -> list[Tensor]:
        return [table.store.rows for table in self.tables]


class _Question:
    """What this rank asks for: the distinct keys of each feature. `which` has that of each given key."""

    def __init__(self, batch: _Batch, ranks: int) -> None:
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
        """`kinds` has for each distinct key its reserved row, or the number of those."""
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


class _Asked:
    """What the ranks ask of this one."""

    def __init__(self, batch: _Batch, counts: Tensor, keys: Tensor, occurrences: Tensor) -> None:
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
        return kinds + _INCLUDED * is_stale.to(torch.uint8), stale_rows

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


class _Prefetched(NamedTuple):
    question: _Question
    asked: _Asked
    sent: Tensor
    wait: Callable[[], Tensor]


class Prefetcher:
    """What is known of the next lookup of some tables. All ranks replace `fetched` together."""

    def __init__(self) -> None:
        self.announced: _Batch | None = None
        self.fetched: _Prefetched | None = None

    def announce(self, requests: Sequence[Request]) -> None:
        """Local."""
        self.announced = _Batch(requests)


_handed_over: ContextVar[tuple[Request, Tensor, Tensor] | None] = ContextVar("fetched_rows", default=None)


def with_fetched(request: Request, rows: Tensor, values: Tensor, call: Callable[[], Tensor]) -> Tensor:
    """Makes a call of a table, hooks and all, whose `fetch_alone` has been done for it."""
    # A context of its own leaves nothing to take back, which Ctrl-C could prevent.
    context = copy_context()
    context.run(_handed_over.set, (request, rows, values))
    return context.run(call)


def fetch_alone(request: Request) -> tuple[Tensor, Tensor]:
    if (handed := _handed_over.get()) is None or handed[0].table is not request.table:
        return fetch([request])[0]
    _handed_over.set(None)
    if not torch.equal(handed[0].keys, request.keys):
        raise RuntimeError("A global hook changed the keys of a sharded table, after its TableCollection had sent them")
    return handed[1:]


def fetch(requests: Sequence[Request], prefetcher: Prefetcher | None = None) -> list[tuple[Tensor, Tensor]]:
    """Collective, for tables of one group and device. For each request, a small table and its keys' rows in that."""
    shards: list[Any] = [request.table.shard for request in requests]
    if not is_recomputing():
        found = shards[0].exchange.converse(_fetch, requests, prefetcher or Prefetcher())
        for shard, request, each in zip(shards, requests, found, strict=True):
            shard.recent.remember(request.keys, each)
    elif None in (found := [shard.recent.recall(each.keys) for shard, each in zip(shards, requests, strict=True)]):
        raise RuntimeError(
            "In a backward pass, a sharded table can only repeat a checkpointed lookup: "
            "one since the optimizer's step, with the same keys"
        )
    return [(each.rows, values) for each, values in zip(found, with_gradients(shards, found), strict=True)]


@torch.no_grad()
def _fetch(requests: Sequence[Request], prefetcher: Prefetcher) -> list[Fetched]:
    batch, announced, prefetcher.announced = _Batch(requests), prefetcher.announced, None
    exchange: Exchange = batch.shards[0].exchange
    early = prefetcher.fetched if prefetcher.fetched and prefetcher.fetched.question.batch.is_like(batch) else None
    question = _Question(batch, exchange.ranks) if early is None else early.question
    next_question = _Question(announced, exchange.ranks) if announced and announced.fits_tables() else None
    is_stale = None if early is None else batch.within_journals(early.asked.stale_among, early.sent)
    stale_words = None if early is None or is_stale is None else early.asked.layout.words_of(is_stale)
    amounts = _meet(batch.shards[0], question, stale_words, next_question)

    next_parts = []
    if next_question is not None and min(amounts[_NEXT_KEYS]) >= 0 and len(set(amounts[_NEXT_DIGEST])) == 1:
        next_parts = next_question.parts(amounts[_NEXT_KEYS])
    if early is not None and stale_words is not None and min(amounts[_STALE_WORDS]) >= 0:
        prefetcher.fetched, asked = None, early.asked
        answer = _answer(question, asked, is_stale, stale_words, amounts[_STALE_WORDS])
        kinds, words, *next_arrivals = swap_parts([*answer, *next_parts], exchange.group)
        is_included, earlier = kinds >= _INCLUDED, early.wait()
        places = torch.where(
            question.layout.received(is_included),
            len(earlier) + question.layout.places(is_included),
            question.layout.places(),
        )
        kinds, words = kinds % _INCLUDED, torch.cat([earlier, words])
    else:
        counts, keys, occurrences, *next_arrivals = swap_parts(
            [*question.parts(amounts[_KEYS]), *next_parts], exchange.group
        )
        asked, places = _Asked(batch, counts, keys, occurrences), question.layout.places()
        answer = _answer(question, asked, None, asked.layout.words_by_rank, question.layout.words_by_rank)
        kinds, words = swap_parts(answer, exchange.group)
    if next_question is not None and next_arrivals:
        _send_ahead(prefetcher, next_question, _Asked(next_question.batch, *next_arrivals), exchange.group)
    return question.fetched(question.layout.received(kinds).long(), words, places)


def _meet(
    shard: Shard, question: _Question, stale_words: list[int] | None, next_question: _Question | None
) -> list[list[int]]:
    """For each place among the amounts, that of each rank."""
    absent = [-1] * shard.exchange.ranks
    amounts = [question.layout.by_rank, stale_words or absent, absent, absent]
    if next_question is not None:
        amounts[_NEXT_KEYS:] = next_question.layout.by_rank, [next_question.batch.digest] * len(absent)
    modes = [table.training for table in question.batch.tables]
    purpose = Purpose.TRAINING_LOOKUP if any(modes) else Purpose.EVAL_LOOKUP
    notices: list[Notice] = shard.meet(purpose, amounts, digest=hash((question.batch.digest, *modes)))
    return [list(each) for each in zip(*(notice.amounts for notice in notices), strict=True)]


def _answer(
    question: _Question, asked: _Asked, is_stale: Tensor | None, sent: list[int], expected: list[int]
) -> list[Part]:
    answer, tables = partial(asked.batch.within_journals, asked.answer, is_stale, sum(sent)), asked.batch.tables
    kinds, words = failing_together(answer, [table.store for table in tables], tables[0].shard_group)
    return [Part(kinds, asked.layout.by_rank, question.layout.by_rank), Part(words, sent, expected)]


def _send_ahead(prefetcher: Prefetcher, question: _Question, asked: _Asked, group: Any) -> None:
    if prefetcher.fetched is not None:
        prefetcher.fetched.wait()
    rows = asked.batch.within_journals(asked.present_rows)
    wait = start_swap(Part(rows, asked.layout.words_by_rank, question.layout.words_by_rank), group)
    prefetcher.fetched = _Prefetched(question, asked, rows, wait)
