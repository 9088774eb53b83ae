"""Whole training steps: forward, loss, backward and update."""

from __future__ import annotations

from functools import partial

import torch

from tilewright.cases.declaration import benchmark
from tilewright.cases.maker import Maker
from tilewright.cases.workload import COMPILE, EAGER, OURS, Call, Contender, Workload
from tilewright.recipes.mnist.data import load_dataset
from tilewright.recipes.mnist.recipe import MnistRecipe
from tilewright.recipes.mnist.settings import MemoryFormat, MnistSettings
from tilewright.recipes.settings import Engine
from tilewright.recipes.trainer import Trainer

BATCH_SIZE = 64
# Hundreds of steps on one batch at the recipe's rate would learn it by heart, and leave gradients so small that a CPU
# slows down on subnormal numbers.
LEARNING_RATE = 1e-3
# Forward, input gradient and weight gradient of each layer. The first layer needs no input gradient.
FLOPS_PER_IMAGE = 2 * (2 * 26 * 26 * 16 * 9 + 3 * 24 * 24 * 32 * 16 * 9 + 3 * 24 * 24 * 32 * 10)
FORMATS = {"NHWC": MemoryFormat.CHANNELS_LAST, "NCHW": MemoryFormat.CONTIGUOUS}


def mnist_step(make: Maker) -> Workload:
    images, labels = load_dataset().train.batch(torch.arange(BATCH_SIZE))
    images, labels = images.to(make.device, make.dtype), labels.to(make.device)

    def prepare(name: str, memory_format: MemoryFormat) -> Call:
        engine = Engine.TILEWRIGHT if name == OURS else Engine.TORCH
        recipe = MnistRecipe(MnistSettings(engine=engine, memory_format=memory_format, lr=LEARNING_RATE), make.device)
        torch.manual_seed(0)
        model = recipe.model().to(make.dtype)
        trainer = Trainer(recipe, model, compiled=name == COMPILE)
        parameters = list(model.parameters())
        return lambda: (trainer.step([(images, labels)], BATCH_SIZE), *parameters)

    contenders = [
        Contender(name, partial(prepare, name, memory_format), variant)
        for name in (OURS, EAGER, COMPILE)
        for variant, memory_format in FORMATS.items()
    ]
    return Workload(contenders, flops=BATCH_SIZE * FLOPS_PER_IMAGE)


CASES = [benchmark("train-mnist", f"the MNIST CNN's step: batch {BATCH_SIZE}, SGD with momentum", mnist_step)]
