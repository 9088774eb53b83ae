"""The CNN, trained on cross-entropy by SGD with momentum and judged by its accuracy."""

from __future__ import annotations

import torch

from tilewright.recipes.mnist.data import load_dataset
from tilewright.recipes.mnist.model import MnistCnn, sgd, summed_loss
from tilewright.recipes.mnist.settings import MnistSettings
from tilewright.recipes.recipe import Batch, Forward, Recipe


class MnistRecipe(Recipe):
    def __init__(self, settings: MnistSettings, device: torch.device) -> None:
        dataset = load_dataset(settings.data, settings.label_column)
        self.data_description = dataset.description
        self.train, self.test = dataset.train.to(device), dataset.test.to(device)
        self._image_size, self._classes = dataset.image_size, dataset.classes
        self._criterion = summed_loss(settings.engine)
        self._settings = settings
        self._device = device

    def model(self) -> torch.nn.Module:
        settings = self._settings
        return MnistCnn(settings.engine, settings.memory_format, self._image_size, self._classes).to(self._device)

    def optimizers(self, model: torch.nn.Module) -> list[torch.optim.Optimizer]:
        return [sgd(self._settings.engine, model.parameters(), self._settings.lr, self._settings.momentum)]

    def loss(self, forward: Forward, batch: Batch) -> torch.Tensor:
        images, labels = batch
        return self._criterion(forward(images), labels)

    def observe(self, forward: Forward, batch: Batch) -> torch.Tensor:
        images, labels = batch
        return forward(images).argmax(1) == labels

    def metrics(self, observations: torch.Tensor) -> dict[str, float]:
        return {"accuracy": int(observations.sum()) / len(observations)}
