"""Matrix factorisation with biases, on either engine."""

from __future__ import annotations

import torch
from torch import Tensor

from tilewright.nn import HashEmbedding
from tilewright.ops.checks import autocast, autocast_dtype
from tilewright.recipes.recsys.vocabulary import Vocabulary
from tilewright.recipes.settings import Engine

_INIT_STD = 0.01


class Factorisation(torch.nn.Module):
    """A row is a bias and then `dim` factors. Both engines start from the same rows.

    `known` has the users and the items of the training set.
    """

    def __init__(self, engine: Engine, dim: int, known: tuple[Tensor, Tensor]) -> None:
        super().__init__()
        tables = [HashEmbedding(1 + dim, init_std=_INIT_STD, device=keys.device) for keys in known]
        on_torch = engine == Engine.TORCH
        self.users = Vocabulary(tables[0], known[0]) if on_torch else tables[0]
        self.items = Vocabulary(tables[1], known[1]) if on_torch else tables[1]
        self.bias = torch.nn.Parameter(torch.zeros(1, device=known[0].device))

    def forward(self, users: Tensor, items: Tensor) -> tuple[Tensor, Tensor]:
        """Each sample's logit, and the sum of the squares of its factors."""
        of_users, of_items = self.users(users), self.items(items)
        tastes, traits = of_users[:, 1:], of_items[:, 1:]
        dtype = autocast_dtype(tastes)
        agreement = (autocast(tastes, dtype) * autocast(traits, dtype)).sum(1, dtype=tastes.dtype)
        logits = self.bias + of_users[:, 0] + of_items[:, 0] + agreement
        return logits, (tastes.square() + traits.square()).sum(1)
