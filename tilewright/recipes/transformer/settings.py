"""The options of `tilewright train transformer`. Free of torch, like those that all recipes share."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.recipes.settings import Requirement, Settings


@dataclass(frozen=True, kw_only=True)
class TransformerSettings(Settings):
    recipe_name = "transformer"
    # Weights would load under other heads or another mask, and then mean something else.
    binding_in_tests = frozenset(("dim", "layers", "heads", "window", "global_tokens"))

    batch_size: int = 8
    lr: float = 0.005
    context: int = 512
    window: int = 64
    global_tokens: int = 4
    dim: int = 64
    layers: int = 2
    heads: int = 2

    def requirements(self) -> Iterator[Requirement]:
        yield from super().requirements()
        for name in ("context", "window", "layers", "heads"):
            yield name, getattr(self, name) >= 1, "at least 1"
        yield "global_tokens", 0 <= self.global_tokens <= self.context, "from 0 to --context"
        # Rotary positions turn a head's features in pairs.
        yield "dim", self.dim >= 1 and self.dim % (2 * self.heads) == 0, "a positive multiple of twice --heads"
