"""One replica of a recipe's model, and the step that trains it."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from tilewright.recipes.recipe import Batch, Recipe


class Trainer:
    """With more than one rank, the process group must be open. `scaler` is for float16."""

    def __init__(
        self,
        recipe: Recipe,
        model: torch.nn.Module,
        *,
        compiled: bool = False,
        ranks: int = 1,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        self.model = model
        self.scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
        self.optimizers = recipe.optimizers(model)
        self._full_rates = [[group["lr"] for group in each.param_groups] for each in self.optimizers]
        self._recipe = recipe
        self._ranks = ranks
        replica: Any = recipe.replicate(model) if ranks > 1 else model
        self._without_sync = replica.no_sync if ranks > 1 else contextlib.nullcontext

        def loss_of(batch: Batch) -> torch.Tensor:
            return recipe.loss(replica, batch)

        self._loss_of: Callable[[Batch], torch.Tensor] = loss_of
        if compiled:
            # DistributedDataParallel breaks the graph by design. A run has few batch sizes, so each gets its own code.
            self._loss_of = torch.compile(loss_of, fullgraph=ranks == 1 and recipe.compiles_whole, dynamic=False)

    def step(self, parts: Sequence[Batch], batch_size: int, lr_factor: float = 1.0) -> torch.Tensor:
        """Trains on the parts of this rank's share of a batch of `batch_size`, and returns their summed loss."""
        for optimizer, rates in zip(self.optimizers, self._full_rates, strict=True):
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * lr_factor
            optimizer.zero_grad()
        with self._without_sync():
            earlier = [self._add_gradients(part, batch_size) for part in parts[:-1]]
        loss = sum(earlier, self._add_gradients(parts[-1], batch_size))
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()
        return loss

    def _add_gradients(self, part: Batch, batch_size: int) -> torch.Tensor:
        loss = self._loss_of(part)
        # Gradients are averaged over the ranks, so this weight makes them those of the whole batch's mean.
        loss.backward(self.scaler.scale(torch.full_like(loss, self._ranks / batch_size)))
        return loss.detach()

    def warm_up(self, batches: Iterable[Sequence[Batch]]) -> None:
        """Compiles whatever steps on such batches need, and leaves no trace in the model or the optimizers."""
        # A learning rate of zero protects the parameters, but not running statistics and the like.
        entries = self.model.state_dict(keep_vars=True)
        others = copy.deepcopy({key: each for key, each in entries.items() if not isinstance(each, torch.nn.Parameter)})
        scaling = self.scaler.state_dict()
        for parts in batches:
            # Claiming a huge batch keeps the gradients small. An overflow would skip the optimizer's step.
            self.step(parts, batch_size=2**16, lr_factor=0.0)
        self.scaler.load_state_dict(scaling)
        self.model.load_state_dict(others, strict=False)
        self.optimizers = self._recipe.optimizers(self.model)
