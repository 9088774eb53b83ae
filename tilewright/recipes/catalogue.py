"""Leads from a run's settings, which need no torch, to its recipe."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tilewright.recipes.mnist.recipe import MnistRecipe
from tilewright.recipes.pointcloud.recipe import PointCloudRecipe
from tilewright.recipes.recipe import Recipe
from tilewright.recipes.recsys.click_log.recipe import ClickLogRecipe
from tilewright.recipes.recsys.recipe import RecsysRecipe
from tilewright.recipes.transformer.recipe import TransformerRecipe

# By `Settings.recipe_name`. Making a recipe reads its data.
RECIPES: dict[str, Callable[[Any, torch.device], Recipe]] = {
    "mnist": MnistRecipe,
    "recsys": RecsysRecipe,
    "dlrm": ClickLogRecipe,
    "transformer": TransformerRecipe,
    "pointcloud": PointCloudRecipe,
}
