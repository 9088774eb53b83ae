"""Training steps of whole models, with `enable` and `convert` and as they come."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tilewright import nn, optim, serving
from tilewright.cases import models
from tilewright.cases.case import Case
from tilewright.cases.declaration import benchmark
from tilewright.cases.maker import Maker
from tilewright.cases.models import Task
from tilewright.cases.workload import COMPILE, EAGER, IMAGE_LAYOUTS, OURS, Call, Contender, Workload

# Small enough that rounding does not make the contenders' losses drift apart before they are compared.
LEARNING_RATE = 1e-6


class Way(NamedTuple):
    """With `mixed`, the weights are float32 and autocast computes in bfloat16."""

    enables: bool = False
    converts: bool = False
    fuses_loss: bool = False
    compiles: bool = False
    mixed: bool = False


def training_step(make: Maker, task: Task, way: Way) -> Call:
    torch.manual_seed(0)
    model = task.make_model().to(make.device, torch.float32 if way.mixed else make.dtype).train()
    if way.converts:
        nn.convert(model, fuse_loss=way.fuses_loss)
    make_optimizer: Any = optim.SGD if way.converts else partial(torch.optim.SGD, fused=True)
    optimizer = make_optimizer(model.parameters(), lr=LEARNING_RATE, momentum=0.9)
    forward = torch.compile(model, dynamic=False) if way.compiles else model
    switch = serving.enable if way.enables else nullcontext
    region = partial(torch.autocast, make.device.type, torch.bfloat16, enabled=way.mixed)
    drops = any(isinstance(each, torch.nn.Dropout) and each.p for each in model.modules())

    def comparable(loss: Tensor) -> Iterator[Tensor]:
        """Each contender draws its own masks, so a model that drops is compared in evaluation."""
        if drops:
            with switch(), region(), torch.no_grad():
                loss = task.loss(model.eval())
            model.train()
        yield loss

    def step() -> Iterator[Tensor]:
        with switch():
            with region():
                loss = task.loss(forward)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return comparable(loss.detach())

    return step


def _product_flops(make: Maker, task: Task) -> int:
    """Of a step in PyTorch, whose counter sees attention only when that is made of products."""
    model = task.make_model().to(make.device, make.dtype)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        task.loss(model).backward()
    return int(counter.get_total_flops())


def _workload(make: Maker, tasks: Mapping[str, Task], ours: Way, is_transformer: bool = False) -> Workload:
    peer, stock = COMPILE if ours.compiles else EAGER, Way(compiles=ours.compiles, mixed=ours.mixed)
    ways = {OURS: ours, EAGER: stock._replace(compiles=False), peer: stock}
    contenders = [
        Contender(name, partial(training_step, make, task, way), variant)
        for name, way in ways.items()
        for variant, task in tasks.items()
    ]
    task = next(iter(tasks.values()))
    return Workload(
        contenders,
        flops=_product_flops(make, task) if is_transformer else 0,
        counted=None if is_transformer else (task.samples, f"{task.unit}/s"),
        precision=torch.bfloat16 if ours.mixed else None,
        measures_memory=True,
    )


def _in_each_format(name: str, make: Maker) -> dict[str, Task]:
    """Each draws from a new `Maker`, so that all get the same images."""
    return {
        label: models.from_timm(Maker(make.device, make.dtype), name, 8, 224, each)
        for label, each in IMAGE_LAYOUTS.items()
    }


class _Model(NamedTuple):
    summary: str
    tasks: Callable[[Maker], dict[str, Task]]
    needs: str = "timm"
    is_transformer: bool = False

    def case(self, name: str, how: str, ours: Way) -> Case:
        def workload(make: Maker) -> Workload:
            # Compiling a model takes minutes, so that is done for the first format alone.
            tasks = dict(list(self.tasks(make).items())[: 1 if ours.compiles else None])
            return _workload(make, tasks, ours, self.is_transformer)

        return benchmark(f"model-{name}", f"an SGD step of {self.summary}: {how}", workload, needs=self.needs)


def _of_images(title: str, name: str) -> _Model:
    return _Model(f"{title} on 8 images of 224x224", partial(_in_each_format, name))


def _of_tokens(title: str, task: Callable[..., Task], batch: int, length: int) -> _Model:
    return _Model(
        f"{title} on {batch}x{length} tokens", lambda make: {"": task(make, batch, length)}, "transformers", True
    )


_MODELS = {
    "resnet18": _of_images("ResNet-18", "resnet18"),
    "mobilenetv3": _of_images("MobileNetV3-Large", "mobilenetv3_large_100"),
    "efficientnet": _of_images("EfficientNet-B0", "efficientnet_b0"),
    "convnext": _of_images("ConvNeXt-atto", "convnext_atto"),
    "vit": _of_images("ViT-tiny", "vit_tiny_patch16_224")._replace(is_transformer=True),
    "minilm": _of_tokens("MiniLM", models.minilm, 16, 128),
    "distilgpt2": _of_tokens("distilgpt2", models.distilgpt2, 2, 256),
    "smollm2": _of_tokens("SmolLM2-135M", models.smollm2, 1, 512),
}
_BOTH = Way(enables=True, converts=True)
_WAYS = {
    "step": ("enable and convert", _BOTH),
    "bf16": ("enable and convert, under autocast", _BOTH._replace(mixed=True)),
    "enabled": ("enable alone", Way(enables=True)),
    "compiled": ("enable, under torch.compile", Way(enables=True, compiles=True)),
}

CASES = [
    *(model.case(f"{name}-{suffix}", *way) for name, model in _MODELS.items() for suffix, way in _WAYS.items()),
    _MODELS["smollm2"].case(
        "smollm2-fused-loss", "enable, and convert with fuse_loss", _BOTH._replace(fuses_loss=True)
    ),
]
