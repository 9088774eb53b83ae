"""One replica of the model, and the step that trains it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable

import torch
from torch.nn.parallel import DistributedDataParallel

from tilewright.recipes.model import MnistCnn, sgd, summed_loss
from tilewright.recipes.settings import Settings


class Trainer:
    """With more than one rank, the process group must be open."""

    def __init__(self, model: MnistCnn, settings: Settings, ranks: int = 1) -> None:
        self.model = model
        self._settings = settings
        self._ranks = ranks
        self._optimizer = self._new_optimizer()
        replica = DistributedDataParallel(model) if ranks > 1 else model
        criterion = summed_loss(settings.engine)

        def loss_of(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
            return criterion(replica(images), labels)

        self._loss_of: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = loss_of
        if settings.compile:
            # DistributedDataParallel breaks the graph by design. A run has few batch sizes, so each gets its own code.
            self._loss_of = torch.compile(loss_of, fullgraph=ranks == 1, dynamic=False)

    def step(self, images: torch.Tensor, labels: torch.Tensor, batch_size: int, lr: float) -> torch.Tensor:
        """Trains on this rank's share of a batch of `batch_size`, and returns that share's summed loss."""
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.zero_grad()
        loss = self._loss_of(images, labels)
        # Gradients are averaged over the ranks, so this weight makes them those of the whole batch's mean.
        loss.backward(torch.full_like(loss, self._ranks / batch_size))
        self._optimizer.step()
        return loss.detach()

    def warm_up(self, batches: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Compiles whatever steps on such batches need, and leaves no trace in the weights or the momentum."""
        for images, labels in batches:
            self.step(images, labels, batch_size=1, lr=0.0)
        self._optimizer = self._new_optimizer()

    def weights_digest(self) -> str:
        digest = hashlib.sha256()
        for parameter in self.model.parameters():
            digest.update(parameter.detach().cpu().flatten().view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()

    def _new_optimizer(self) -> torch.optim.Optimizer:
        return sgd(self._settings.engine, self.model.parameters(), self._settings.lr, self._settings.momentum)
