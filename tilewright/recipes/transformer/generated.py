"""A text to train on when none is given. Each story returns to its names, so predicting it takes attention."""

from __future__ import annotations

import random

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


def generated_text(size: int = 200_000) -> bytes:
    choose, text = random.Random(0).choice, bytearray()
    while len(text) < size:
        text += (choose(_STORIES).format(**{role: choose(words) for role, words in _WORDS.items()}) + "\n").encode()
    return bytes(text[:size])
