"""Rewrites a checkpoint by rules without a model, one tensor at a time."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from tilewright.checkpoint.contents import Contents, Entry, Group, OptimizerContents
from tilewright.checkpoint.exporting.weights_file import is_file_target, write_weights
from tilewright.checkpoint.planning.following import SavedOptimizer, differing_options
from tilewright.checkpoint.planning.pointwise import is_ambiguous
from tilewright.checkpoint.planning.rewriting import unwrapped
from tilewright.checkpoint.planning.transforms import Source, Step
from tilewright.checkpoint.planning.weights import plan_conversion
from tilewright.checkpoint.ranks import Ranks
from tilewright.checkpoint.rules.patterns import PatternSet
from tilewright.checkpoint.rules.rule import Rule
from tilewright.checkpoint.selection import idle_patterns
from tilewright.checkpoint.storage.writing import write_checkpoint
from tilewright.checkpoint.tables.entries import Table
from tilewright.checkpoint.values import Values


class Conversion:
    """Making one plans it. A target that ends in `.safetensors` takes only the weights."""

    def __init__(
        self, source: Contents, target: Path, rules: Sequence[Rule], reset: PatternSet | None, weights_only: bool
    ) -> None:
        # Rules may rename modules, and versions are kept by name.
        self._source = dataclasses.replace(source, module_metadata={}) if rules else source
        self._target, self._reset = target, reset or PatternSet(None, "--reset-state")
        self._is_file = is_file_target(target)
        self.weights_only = weights_only or self._is_file
        self._weights = plan_conversion(source.weights, rules)
        self.plan = self._weights.plan
        self.plan.problems += idle_patterns(self._reset, self._weights.values)
        self._entries = {key: unwrapped(value) for key, value in self._weights.values.items()}
        if reset is not None:
            self._untie([key for key in self._entries if reset.matches(key)])
        saved = [] if self.weights_only else source.optimizers()
        self._optimizers = [self._followed(SavedOptimizer(each, source.weights)) for each in saved]

    def write(self) -> None:
        self._weights.check("Nothing was converted")
        if self._is_file:
            write_weights(self._target, self._entries, self._source.files)
            return
        base = Contents("", {}) if self.weights_only else self._source
        steps = {key: value for key, value in self._weights.values.items() if isinstance(value, Step)}
        ambiguous = [key for key, step in steps.items() if is_ambiguous(step, self._source.ambiguous)]
        contents = dataclasses.replace(
            base, weights=self._entries, optimizers=lambda: self._optimizers, ambiguous=ambiguous
        )
        write_checkpoint(self._target, contents, Ranks())

    def _untie(self, fresh: Sequence[str]) -> None:
        """Keys that are stored as one share their state, so one that starts afresh needs a tensor of its own."""
        kept = {self._entries[key] for key in self._entries.keys() - set(fresh)}
        own: dict[Entry, Entry] = {}
        for key in fresh:
            if (entry := self._entries[key]) in kept and isinstance(entry, Values):
                self._entries[key] = own.setdefault(entry, Source(key, entry))
            elif entry in kept and isinstance(entry, Table):
                self._entries[key] = own.setdefault(entry, copy.copy(entry))

    def _followed(self, saved: SavedOptimizer) -> OptimizerContents:
        state: dict[str, dict[str, Entry]] = {}
        groups = {group: Group([], group.options) for group in saved.contents.groups}
        seen: set[Entry] = set()
        for key, step in self._weights.values.items():
            if self._entries[key] in seen or not saved.knows(step):
                continue
            seen.add(self._entries[key])
            origins = saved.groups_of(step)
            if origins:
                groups[origins[0]].keys.append(key)
            if self._reset.matches(key):
                self.plan.fresh.append(key)
                continue
            if origins and (difference := differing_options([saved.options(group) for group in origins])):
                self.plan.problems.append(f"{key!r} merges parameter groups with unequal options: {difference}")
            if followed := saved.follow(key, step, self.plan.problems, self._weights.deferred):
                state[key] = {name: each.entry for name, each in followed.items()}
                self.plan.state[key] = list(followed)
        return OptimizerContents(state, list(groups.values()), saved.contents.kind)
