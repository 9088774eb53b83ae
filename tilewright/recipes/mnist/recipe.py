"""The CNN, trained on cross-entropy by SGD with momentum and judged by its accuracy."""

from __future__ import annotations

import torch

from tilewright.recipes.mnist.data import load_dataset
from tilewright.recipes.mnist.model import MnistCnn
from tilewright.recipes.mnist.settings import MnistSettings
from tilewright.recipes.recipe import Classifier, library_of


class MnistRecipe(Classifier):
    def __init__(self, settings: MnistSettings, device: torch.device) -> None:
        super().__init__(settings.engine)
        dataset = load_dataset(settings.data, settings.label_column)
        self.data_description = dataset.description
        self.train, self.test = dataset.train.to(device), dataset.test.to(device)
        self._image_size, self._classes = dataset.image_size, dataset.classes
        self._settings = settings
        self._device = device

    def model(self) -> torch.nn.Module:
        settings = self._settings
        return MnistCnn(settings.engine, settings.memory_format, self._image_size, self._classes).to(self._device)

    def optimizers(self, model: torch.nn.Module) -> list[torch.optim.Optimizer]:
        settings = self._settings
        return [library_of(settings.engine).optim.SGD(model.parameters(), lr=settings.lr, momentum=settings.momentum)]
