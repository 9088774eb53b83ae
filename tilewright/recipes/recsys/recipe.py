"""The factorisation, trained on the logistic loss by sparse Adam and judged by its AUC."""

from __future__ import annotations

import torch

from tilewright import nn, optim
from tilewright.recipes.errors import TrainingError
from tilewright.recipes.recipe import Batch, Forward, Recipe
from tilewright.recipes.recsys.data import load_split
from tilewright.recipes.recsys.model import Factorisation
from tilewright.recipes.recsys.settings import RecsysSettings
from tilewright.recipes.settings import Engine

_FACTOR_PENALTY = 0.03


class RecsysRecipe(Recipe):
    test_batch_size = 8192
    compiles_whole = False

    def __init__(self, settings: RecsysSettings, device: torch.device) -> None:
        train, self.test, self.data_description = load_split(settings, device)
        self.train, self._known = train, (train.users, train.items)
        self._settings = settings

    def model(self) -> torch.nn.Module:
        return Factorisation(self._settings.engine, self._settings.dim, self._known)

    def optimizers(self, model: torch.nn.Module) -> list[torch.optim.Optimizer]:
        lr = self._settings.lr
        # Torch's SparseAdam refuses to start at zero.
        first_lr = lr or 1.0
        optimizers: list[torch.optim.Optimizer]
        if self._settings.engine == Engine.TILEWRIGHT:
            optimizers = [optim.SparseAdam(model.parameters(), lr=first_lr)]
        else:
            bias, *tables = model.parameters()
            optimizers = [torch.optim.SparseAdam(tables, lr=first_lr), torch.optim.Adam([bias], lr=first_lr)]
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = lr
        return optimizers

    def replicate(self, model: torch.nn.Module) -> Forward:
        return nn.data_parallel(model)

    def loss(self, forward: Forward, batch: Batch) -> torch.Tensor:
        users, items, labels = batch
        logits, squares = forward(users, items)
        errors = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum")
        return errors + _FACTOR_PENALTY * squares.sum()

    def observe(self, forward: Forward, batch: Batch) -> torch.Tensor:
        users, items, labels = batch
        return torch.stack([forward(users, items)[0], labels], 1)

    def metrics(self, observations: torch.Tensor) -> dict[str, float]:
        require_finite(observations, self._settings.lr)
        return {"auc": auc(*observations.unbind(1))}


def require_finite(scores: torch.Tensor, lr: float) -> None:
    if not scores.isfinite().all():
        raise TrainingError(f"the model's scores are not finite; try an --lr below {lr:g}")


def auc(scores: torch.Tensor, labels: torch.Tensor) -> float:
    """The chance that a positive outscores a negative, with a tie counted as half. Both kinds must be there."""
    distinct, which = scores.unique(return_inverse=True)
    is_positive = labels.bool()
    positives, negatives = (which[each].bincount(minlength=len(distinct)) for each in (is_positive, ~is_positive))
    twice_the_wins = (positives * (2 * negatives.cumsum(0) - negatives)).sum()
    return int(twice_the_wins) / (2 * int(positives.sum()) * int(negatives.sum()))
