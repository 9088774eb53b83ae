"""What the ranks of a sharded table tell each other when they meet. Whatever the purpose, a notice has one length."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

AMOUNTS = 4
_HEADER = 4


class Purpose(IntEnum):
    END_OF_BACKWARD = 1
    TRAINING_LOOKUP = 2
    EVAL_LOOKUP = 3
    OPTIMIZER_STEP = 4
    INSERT = 5
    EVICT = 6
    CLIPPING = 7


class Note(NamedTuple):
    """On one table."""

    amount: int = 0
    overflowed: bool = False


class Notice(NamedTuple):
    """`table` is the first that the call is about, and `digest` stands for the others.

    The notes of a rank that `has_gradients` are about those. Otherwise they are, like the amounts, the caller's.
    """

    purpose: int
    table: int
    digest: int
    has_gradients: int
    amounts: Sequence[int]
    notes: Sequence[int]

    @classmethod
    def of(cls, numbers: Sequence[int]) -> Notice:
        purpose, table, digest, has_gradients = numbers[:_HEADER]
        rest = numbers[_HEADER:]
        return cls(purpose, table, digest, has_gradients, rest[:AMOUNTS], rest[AMOUNTS:])

    @property
    def call(self) -> tuple[int, int, int]:
        return self.purpose, self.table, self.digest

    def numbers(self) -> list[int]:
        return [*self.call, self.has_gradients, *self.amounts, *[0] * (AMOUNTS - len(self.amounts)), *self.notes]

    def note_on(self, table: int) -> Note:
        amount, overflowed = divmod(self.notes[table], 2)
        return Note(amount, bool(overflowed))


def packed_notes(notes: Mapping[int, Note], tables: int) -> list[int]:
    packed = [0] * tables
    for table, note in notes.items():
        packed[table] = 2 * note.amount + note.overflowed
    return packed


def out_of_step(notices: Sequence[Notice]) -> str:
    doings = (
        f"rank {rank} is in {Purpose(each.purpose).name.lower().replace('_', ' ')} of table {each.table}"
        for rank, each in enumerate(notices)
    )
    differ_later = len({each.call[:2] for each in notices}) == 1
    return (
        f"The ranks of a sharded table are out of step: {', '.join(doings)}"
        f"{', but not with the same other tables or modes' if differ_later else ''}. "
        "Every rank must make the same calls in the same order and mode, with an empty tensor if it has no keys"
    )
