"""The bytes of a file or of generated stories, cut into sequences."""

from __future__ import annotations

import os
import random
from dataclasses import dataclass
from pathlib import Path

import torch

from tilewright.recipes.errors import DataError
from tilewright.recipes.recipe import TensorSamples

_TEST_SHARE = 0.1
_WORDS = {
    "one": "Ada Boris Chidi Dara Emil Farah Goran Hana".split(),
    "other": "Ines Jonas Kiri Lars Mina Noor Otto Priya".split(),
    "colour": "red blue green white black yellow grey brown".split(),
    "thing": "tile lamp kettle basket ladder hammer blanket clock barrel mirror".split(),
    "place": "mill harbour market kiln orchard bridge cellar tower".split(),
    "day": "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split(),
}
_STORIES = (
    "{one} took a {colour} {thing} to the {place}. The {thing} was heavy, so {one} rested.",
    "On {day}, {one} met {other} at the {place}. {other} gave {one} a {thing}.",
    "{other} lost a {thing} near the {place}. {one} found the {thing} and told {other}.",
    '"Is the {thing} {colour}?" asked {one}. "Yes, the {thing} is {colour}," said {other}.',
    "The {place} was shut on {day}, so {one} left the {place} with a {colour} {thing}.",
)


@dataclass(frozen=True)
class Sequences(TensorSamples):
    """A row of `text` is uint8, and has one byte more than the context."""

    text: torch.Tensor

    def batch(self, indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Bytes, and the byte after each."""
        rows = self.text[indices].long()
        return rows[:, :-1].contiguous(), rows[:, 1:].contiguous()


def load_split(path: Path | None, context: int, device: torch.device) -> tuple[Sequences, Sequences, str]:
    """Sequences to train on, those from the end of the text to test on, and the data in words."""
    text, source = (generated_text(), "generated stories") if path is None else (_read(path), str(path))
    if len(text) <= 2 * context:
        raise DataError(
            f"the text is too short: {len(text):,} bytes in {source}, and a sequence to train on and one to test on "
            f"take {2 * context + 1:,}; give more text or a smaller --context"
        )
    rows = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(device).unfold(0, context + 1, context)
    held_out = max(1, int(len(rows) * _TEST_SHARE))
    description = f"{source}: {len(text):,} bytes"
    if path is not None and (unused := (len(text) - 1) % context):
        description += f"; left out at the end, as too few for a sequence: {unused:,}"
    return Sequences(rows[:-held_out]), Sequences(rows[-held_out:]), description


def _read(path: Path) -> bytes:
    try:
        text = Path(os.path.expanduser(path)).read_bytes()
    except IsADirectoryError:
        raise DataError(f"{path} is a folder; name a text file in it") from None
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror or error}") from None
    if not text:
        raise DataError(f"{path} is empty")
    return text


def generated_text(size: int = 200_000) -> bytes:
    """Each story returns to its names, so predicting it takes attention."""
    choose, text = random.Random(0).choice, bytearray()
    while len(text) < size:
        text += (choose(_STORIES).format(**{role: choose(words) for role, words in _WORDS.items()}) + "\n").encode()
    return bytes(text[:size])
