"""The DLRM, trained on the logistic loss and judged by its AUC and log loss."""

from __future__ import annotations

import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from tilewright import nn
from tilewright.recipes.recipe import Batch, Forward, Recipe, library_of
from tilewright.recipes.recsys.click_log.data import ClickLog, StreamedSamples, split
from tilewright.recipes.recsys.click_log.layout import Layout
from tilewright.recipes.recsys.click_log.model import Dlrm
from tilewright.recipes.recsys.click_log.optimizers import table_optimizer
from tilewright.recipes.recsys.click_log.settings import ClickLogSettings
from tilewright.recipes.recsys.recipe import auc, require_finite
from tilewright.recipes.settings import Engine


class ClickLogRecipe(Recipe):
    train: StreamedSamples
    test_batch_size = 8192
    compiles_whole = False

    def __init__(self, settings: ClickLogSettings, device: torch.device) -> None:
        log = ClickLog(settings)
        self.train, self.test = split(log, settings, device)
        self.data_description, self.shuffle_window = log.description, settings.shuffle_window()
        self._layout, self._settings, self._device = log.layout, settings, device

    def model(self) -> torch.nn.Module:
        known = self.train.distinct_keys() if self._settings.engine == Engine.TORCH else None
        return Dlrm(self._settings, len(self._layout.dense), _table_names(self._layout), known, self._device)

    def optimizers(self, model: torch.nn.Module) -> list[torch.optim.Optimizer]:
        # The model may be inside a wrapper for its dtype.
        dlrm = next(each for each in model.modules() if isinstance(each, Dlrm))
        layers = [*dlrm.bottom.parameters(), *dlrm.top.parameters()]
        adam = library_of(self._settings.engine).optim.AdamW(layers, lr=self._settings.lr, weight_decay=0.0)
        return [adam, table_optimizer(self._settings, dlrm.tables.parameters())]

    def replicate(self, model: torch.nn.Module) -> Forward:
        return nn.data_parallel(model)

    def loss(self, forward: Forward, batch: Batch) -> torch.Tensor:
        amounts, keys, labels = batch
        return binary_cross_entropy_with_logits(forward(amounts, keys), labels, reduction="sum")

    def observe(self, forward: Forward, batch: Batch) -> torch.Tensor:
        amounts, keys, labels = batch
        return torch.stack([forward(amounts, keys), labels], 1)

    def metrics(self, observations: torch.Tensor) -> dict[str, float]:
        require_finite(observations, self._settings.lr)
        logits, labels = observations.double().unbind(1)
        return {"auc": auc(logits, labels), "log_loss": float(binary_cross_entropy_with_logits(logits, labels))}


def _table_names(layout: Layout) -> list[str]:
    """A table is called after its column, if a module may be: `keys` and `a.b` may not."""
    names, collection = layout.preview.names or [""] * layout.preview.width, torch.nn.ModuleDict()

    def is_usable(name: str) -> bool:
        is_taken = names.count(name) > 1 or hasattr(collection, name) or name.startswith(("_", "column_"))
        return name.isidentifier() and not is_taken

    return [names[column] if is_usable(names[column]) else f"column_{column + 1}" for column in layout.categorical]
