"""One key's climb from its present tile to a faster one. It can be paused after any candidate."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilewright.bench.tuning.contest import Contest
from tilewright.bench.tuning.trials import Problem, Trial
from tilewright.cases.case import Case
from tilewright.kernels.tiling import tuned
from tilewright.kernels.tiling.choice import TUNABLE_CHOICES, reload_tuned_tiles
from tilewright.kernels.tiling.space import Fields, Space
from tilewright.runtime.targets import Target


@dataclass
class Search:
    """`cases` names the variant of each that consults the key. A `best` of None is the default tile."""

    path: Path
    target: Target
    key: tuned.Key
    space: Space
    default: Fields
    stored_before: Fields | None
    best: Fields | None
    cases: dict[Case, str] = field(default_factory=dict)
    speedup: float = 1.0
    tried: list[Fields] = field(default_factory=list)
    skipped: list[tuple[Fields, str]] = field(default_factory=list)
    failure: str | None = None
    is_needed: bool = True

    @classmethod
    def of(cls, path: Path, target: Target, key: tuned.Key, problem: Problem) -> Search:
        choice, stored = TUNABLE_CHOICES[key.choice], tuned.tiles_of(target).get(key)
        assert choice.space is not None
        default = choice.space.fields_of(target, choice.default(target, *problem))
        return cls(path, target, key, choice.space, default, stored, stored)

    @property
    def start(self) -> Fields:
        return self.stored_before or self.default

    @property
    def tile(self) -> Fields:
        return self.best or self.default

    @property
    def is_finished(self) -> bool:
        return self.failure is not None or not self.is_needed or not self._candidates()

    def trial(self, fields: Fields | None) -> Trial:
        return Trial(self.target, self.key, fields)

    def _candidates(self) -> list[Fields]:
        # A tuned tile may since have fallen behind the default.
        tiles = [self.default, *self.space.neighbours(self.target, self.tile, dict(self.key.problem))]
        return [tile for tile in tiles if tile != self.start and tile not in self.tried]

    def drop_faulty_tile(self, contest: Contest) -> None:
        if self.best is not None and (fault := contest.fault(self.trial(self.best))):
            self.skipped.append((self.best, fault))
            self.tried += [self.best, self.default]
            self._adopt(None, 1.0)

    def try_next(self, contest: Contest) -> None:
        fields = self._candidates()[0]
        contestant = None if fields == self.default else fields
        candidate = self.trial(contestant)
        if fault := contest.fault(candidate):
            self.skipped.append((fields, fault))
        elif gain := contest.gain(self.trial(self.best), candidate):
            self._adopt(contestant, self.speedup * gain)
        self.tried.append(fields)

    def _adopt(self, fields: Fields | None, speedup: float) -> None:
        """Stored at once, so that no kind of ending loses it."""
        tuned.store(self.path, self.target, self.key, fields)
        self.best, self.speedup = fields, speedup
        reload_tuned_tiles()

    def as_json(self) -> dict[str, Any]:
        return {
            "choice": self.key.choice,
            "problem": self.key.problem_as_json(),
            "cases": [case.name for case in self.cases],
            "default": self.default,
            "before": self.start,
            "tile": self.tile,
            "speedup": self.speedup,
            "candidates": len(self.tried),
            "skipped": [{"tile": tile, "reason": reason} for tile, reason in self.skipped],
            "finished": self.is_finished,
            "failure": self.failure,
        }
