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

from tilewright.tables.lookup import Request
from tilewright.tables.replay import is_recomputing
from tilewright.tables.sharded.collectives import Part, start_swap, swap_parts
from tilewright.tables.sharded.exchange import Exchange
from tilewright.tables.sharded.fetched import Fetched, with_gradients
from tilewright.tables.sharded.notices import Notice, Purpose
from tilewright.tables.sharded.questions import INCLUDED, Asked, Batch, Question
from tilewright.tables.sharded.shard import Shard
from tilewright.tables.sharded.shared_errors import failing_together

# The places of a notice's amounts. The last three are -1 from a rank that has no part in prefetching.
_KEYS, _STALE_WORDS, _NEXT_KEYS, _NEXT_DIGEST = range(4)


class _Prefetched(NamedTuple):
    question: Question
    asked: Asked
    sent: Tensor
    wait: Callable[[], Tensor]


class Prefetcher:
    """What is known of the next lookup of some tables. All ranks replace `fetched` together."""

    def __init__(self) -> None:
        self.announced: Batch | None = None
        self.fetched: _Prefetched | None = None

    def announce(self, requests: Sequence[Request]) -> None:
        """Local."""
        self.announced = Batch(requests)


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
    batch, announced, prefetcher.announced = Batch(requests), prefetcher.announced, None
    exchange: Exchange = batch.shards[0].exchange
    early = prefetcher.fetched if prefetcher.fetched and prefetcher.fetched.question.batch.is_like(batch) else None
    question = Question(batch, exchange.ranks) if early is None else early.question
    next_question = Question(announced, exchange.ranks) if announced and announced.fits_tables() else None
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
        is_included, earlier = kinds >= INCLUDED, early.wait()
        places = torch.where(
            question.layout.received(is_included),
            len(earlier) + question.layout.places(is_included),
            question.layout.places(),
        )
        kinds, words = kinds % INCLUDED, torch.cat([earlier, words])
    else:
        counts, keys, occurrences, *next_arrivals = swap_parts(
            [*question.parts(amounts[_KEYS]), *next_parts], exchange.group
        )
        asked, places = Asked(batch, counts, keys, occurrences), question.layout.places()
        answer = _answer(question, asked, None, asked.layout.words_by_rank, question.layout.words_by_rank)
        kinds, words = swap_parts(answer, exchange.group)
    if next_question is not None and next_arrivals:
        _send_ahead(prefetcher, next_question, Asked(next_question.batch, *next_arrivals), exchange.group)
    return question.fetched(question.layout.received(kinds).long(), words, places)


def _meet(
    shard: Shard, question: Question, stale_words: list[int] | None, next_question: Question | None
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
    question: Question, asked: Asked, is_stale: Tensor | None, sent: list[int], expected: list[int]
) -> list[Part]:
    answer, tables = partial(asked.batch.within_journals, asked.answer, is_stale, sum(sent)), asked.batch.tables
    kinds, words = failing_together(answer, [table.store for table in tables], tables[0].shard_group)
    return [Part(kinds, asked.layout.by_rank, question.layout.by_rank), Part(words, sent, expected)]


def _send_ahead(prefetcher: Prefetcher, question: Question, asked: Asked, group: Any) -> None:
    if prefetcher.fetched is not None:
        prefetcher.fetched.wait()
    rows = asked.batch.within_journals(asked.present_rows)
    wait = start_swap(Part(rows, asked.layout.words_by_rank, question.layout.words_by_rank), group)
    prefetcher.fetched = _Prefetched(question, asked, rows, wait)
