"""The ways in which a checkpoint's keys may be meant."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

from tilewright.checkpoint.hooks.walking import overrides_load_state_dict
from tilewright.checkpoint.live import LiveModel
from tilewright.checkpoint.wrappers import WRAPPER_NAMES


class Reading(NamedTuple):
    """`unwrap` is when wrappers' names leave the keys, relative to the rules.

    With `by_override`, the keys go through the model's own `load_state_dict` method.
    """

    unwrap: Literal["after", "before", "never"]
    by_override: bool


def readings(keys: Collection[str], model: LiveModel, has_rules: bool) -> Iterator[Reading]:
    """The usual one first. The others count only if they fit better."""
    can_override = model.module is not None and "" not in model.tables and overrides_load_state_dict(model.module)
    must_override = can_override and bool(model.made_by_hooks)
    yield Reading("after", must_override)
    if any(not WRAPPER_NAMES.isdisjoint(key.split(".")) for key in keys):
        if has_rules:
            yield Reading("before", must_override)
        # A hook may know `module` as the former name of a child.
        yield Reading("never", must_override)
    if can_override and not must_override:
        yield Reading("after", True)
