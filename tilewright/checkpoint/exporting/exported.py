"""The weights of an export, with the keys of the model that each came from."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

import torch

from tilewright.checkpoint.contents import Entry
from tilewright.checkpoint.live import LiveModel
from tilewright.checkpoint.values import Values, same_bits, slabs


@dataclass
class Exported:
    """A *name* is a key of the file, and a *key* is one of the model.

    `givers` has the keys whose values went into each name. `added` are the keys that the original has no place for.
    `untied` are the names that were one tensor in the original, and now differ.
    """

    entries: dict[str, Entry]
    givers: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    added: list[str] = field(default_factory=list)
    untied: list[str] = field(default_factory=list)

    @property
    def keys(self) -> set[str]:
        """The model's keys whose values are in the file."""
        return set().union(*self.givers.values())


def is_buffer(model: LiveModel, key: str) -> bool:
    """A dict of tensors does not tell, so all of its tensors count as parameters."""
    return model.module is not None and not isinstance(model.entries[key], torch.nn.Parameter)


def differ(first: Entry, second: Entry) -> bool:
    assert isinstance(first, Values) and isinstance(second, Values)
    return first.shape != second.shape or not all(same_bits(first.read(box), second.read(box)) for box in slabs(first))
