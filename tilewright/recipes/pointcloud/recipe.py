"""The sparse ResNet, trained on cross-entropy by AdamW and judged by its accuracy."""

from __future__ import annotations

import torch

from tilewright import optim
from tilewright.recipes.mnist.model import summed_loss
from tilewright.recipes.pointcloud.data import load_clouds
from tilewright.recipes.pointcloud.model import SparseResNet
from tilewright.recipes.pointcloud.settings import PointCloudSettings
from tilewright.recipes.recipe import Batch, Forward, Recipe
from tilewright.recipes.settings import Engine


class PointCloudRecipe(Recipe):
    compiles_whole = False

    def __init__(self, settings: PointCloudSettings, device: torch.device) -> None:
        self.train, self.test, self._classes, self.data_description = load_clouds(settings, device)
        # Clouds can be large, and this many are known to fit.
        self.test_batch_size = settings.batch_size
        self._criterion = summed_loss(settings.engine)
        self._settings = settings
        self._device = device

    def model(self) -> torch.nn.Module:
        return SparseResNet(self._settings.engine, self._settings.resolution, self._classes).to(self._device)

    def optimizers(self, model: torch.nn.Module) -> list[torch.optim.Optimizer]:
        kind = torch.optim.AdamW if self._settings.engine == Engine.TORCH else optim.AdamW
        return [kind(model.parameters(), lr=self._settings.lr)]

    def loss(self, forward: Forward, batch: Batch) -> torch.Tensor:
        voxels, labels = batch
        return self._criterion(forward(voxels), labels)

    def observe(self, forward: Forward, batch: Batch) -> torch.Tensor:
        voxels, labels = batch
        return forward(voxels).argmax(1) == labels

    def metrics(self, observations: torch.Tensor) -> dict[str, float]:
        return {"accuracy": int(observations.sum()) / len(observations)}
