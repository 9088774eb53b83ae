"""The benchmark's eight models train as they do in PyTorch, with `enable` and `convert`."""

import copy
from functools import partial

import pytest
import torch

import tilewright as tw
from tilewright.cases import models
from tilewright.cases.maker import Maker

pytestmark = pytest.mark.slow
pytest.importorskip("timm")
pytest.importorskip("transformers")

STEPS = 20
TASKS = {
    **{
        name: partial(models.from_timm, name=name, batch=8, size=64)
        for name in ("resnet18", "mobilenetv3_large_100", "efficientnet_b0", "convnext_atto", "vit_tiny_patch16_224")
    },
    **{
        task.__name__: partial(task, batch=2, length=32, layers=2)
        for task in (models.minilm, models.distilgpt2, models.smollm2)
    },
}


def losses(task, model):
    optimizer, found = torch.optim.SGD(model.parameters(), lr=1e-3), []
    for _ in range(STEPS):
        (loss := task.loss(model)).backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return torch.tensor(found)


@pytest.mark.parametrize("name", TASKS)
def test_twenty_losses(name):
    """Dropout is off, since the two sides draw other masks."""
    task = TASKS[name](Maker(torch.device("cpu"), torch.float32))
    stock = task.make_model().train()
    for layer in stock.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0
    ours = tw.nn.convert(copy.deepcopy(stock), fuse_loss=name == "smollm2")
    with tw.enable():
        found = losses(task, ours)
    expected = losses(task, stock)
    progress = expected[0] - expected[-1]
    assert progress > 0 and (found - expected).abs().max() <= 0.02 * progress
