"""The sparse ResNet, trained on cross-entropy by AdamW and judged by its accuracy."""

from __future__ import annotations

import torch

from tilewright.recipes.pointcloud.data import load_clouds
from tilewright.recipes.pointcloud.model import SparseResNet
from tilewright.recipes.pointcloud.settings import PointCloudSettings
from tilewright.recipes.recipe import Classifier, library_of


class PointCloudRecipe(Classifier):
    compiles_whole = False

    def __init__(self, settings: PointCloudSettings, device: torch.device) -> None:
        super().__init__(settings.engine)
        self.train, self.test, self._classes, self.data_description = load_clouds(settings, device)
        # Clouds can be large, and this many are known to fit.
        self.test_batch_size = settings.batch_size
        self._settings = settings
        self._device = device

    def model(self) -> torch.nn.Module:
        return SparseResNet(self._settings.engine, self._settings.resolution, self._classes).to(self._device)

    def optimizers(self, model: torch.nn.Module) -> list[torch.optim.Optimizer]:
        return [library_of(self._settings.engine).optim.AdamW(model.parameters(), lr=self._settings.lr)]
