"""The transformer, trained on the next byte's cross-entropy by AdamW and judged by its bits per byte."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.recipes.errors import TrainingError
from tilewright.recipes.recipe import Batch, Forward, Recipe, library_of
from tilewright.recipes.settings import Engine
from tilewright.recipes.transformer.data import load_split
from tilewright.recipes.transformer.model import ByteTransformer
from tilewright.recipes.transformer.settings import TransformerSettings


class TransformerRecipe(Recipe):
    def __init__(self, settings: TransformerSettings, device: torch.device) -> None:
        self.train, self.test, self.data_description = load_split(settings.data, settings.context, device)
        self.test_batch_size = -(-settings.batch_size // settings.accumulate)
        self._settings = settings
        self._device = device

    def model(self) -> torch.nn.Module:
        return ByteTransformer(self._settings, self._device)

    def optimizers(self, model: torch.nn.Module) -> list[torch.optim.Optimizer]:
        adamw = library_of(self._settings.engine).optim.AdamW
        return [adamw(model.parameters(), lr=self._settings.lr, betas=(0.9, 0.95))]

    def loss(self, forward: Forward, batch: Batch) -> torch.Tensor:
        return self.observe(forward, batch).sum()

    def observe(self, forward: Forward, batch: Batch) -> torch.Tensor:
        """Each sequence's mean loss for a byte, in nats."""
        text, following = batch
        cross_entropy = F.cross_entropy if self._settings.engine == Engine.TORCH else tw.ops.cross_entropy
        return cross_entropy(forward(text).flatten(0, 1), following.flatten(), reduction="none").view_as(text).mean(1)

    def metrics(self, observations: torch.Tensor) -> dict[str, float]:
        if not observations.isfinite().all():
            raise TrainingError(f"the model's test loss is not finite; try an --lr below {self._settings.lr:g}")
        return {"bits_per_byte": float(observations.double().mean()) / math.log(2)}
