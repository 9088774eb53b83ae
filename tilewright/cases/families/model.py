"""Training steps of other libraries' models, converted and as they come. The weights are random."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright import nn, optim
from tilewright.cases.declaration import benchmark
from tilewright.cases.maker import Maker
from tilewright.cases.workload import COMPILE, EAGER, IMAGE_LAYOUTS, OURS, Call, Contender, Workload

# Small enough that rounding does not make the contenders' losses drift apart before they are compared.
LEARNING_RATE = 1e-6
VOCABULARY = 50257


class Task(NamedTuple):
    """`loss` is given the model, and `samples` is how many of `unit` a step takes."""

    make_model: Callable[[], torch.nn.Module]
    loss: Callable[[Callable[..., Any]], Tensor]
    samples: int
    unit: str


def from_timm(
    make: Maker, name: str, batch: int, size: int, memory_format: torch.memory_format = torch.channels_last
) -> Task:
    images = make.randn(batch, 3, size, size).contiguous(memory_format=memory_format)
    labels = make.randint(1000, batch)

    def make_model() -> torch.nn.Module:
        # By default, the last scale of each of a ResNet's blocks is zero, and so are most gradients.
        options = {"zero_init_last": False} if name.startswith("resnet") else {}
        model = importlib.import_module("timm").create_model(name, **options)
        return model.to(memory_format=memory_format)

    return Task(make_model, lambda model: torch.nn.functional.cross_entropy(model(images), labels), batch, "images")


def distilgpt2(make: Maker, batch: int, length: int) -> Task:
    tokens = make.randint(VOCABULARY, batch, length)

    def make_model() -> torch.nn.Module:
        transformers = importlib.import_module("transformers")
        config = transformers.GPT2Config(n_layer=6, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False)
        model = transformers.GPT2LMHeadModel(config)
        model.loss_type = "ForCausalLM"
        return model

    return Task(make_model, lambda model: model(tokens, labels=tokens).loss, batch * length, "tokens")


def training_step(make: Maker, task: Task, *, ours: bool, compiled: bool = False, mixed: bool = False) -> Call:
    """With `mixed`, the weights are float32 and the arithmetic is in bfloat16."""
    torch.manual_seed(0)
    model = task.make_model().to(make.device, torch.float32 if mixed else make.dtype).train()
    if ours:
        model = nn.convert(model, pointwise=not compiled)
        model = nn.MixedPrecision(model, torch.bfloat16) if mixed else model
    make_optimizer: Any = optim.SGD if ours else partial(torch.optim.SGD, fused=True)
    optimizer = make_optimizer(model.parameters(), lr=LEARNING_RATE, momentum=0.9)
    forward = torch.compile(model, dynamic=False) if compiled else model

    def step() -> tuple[Tensor]:
        optimizer.zero_grad()
        with torch.autocast(make.device.type, torch.bfloat16, enabled=mixed):
            loss = task.loss(forward)
        loss.backward()
        optimizer.step()
        return (loss.detach(),)

    return step


def _eager(make: Maker, tasks: Mapping[str, Task], mixed: bool = False) -> Workload:
    contenders = [
        Contender(name, partial(training_step, make, task, ours=name == OURS, mixed=mixed), variant)
        for name in (OURS, EAGER)
        for variant, task in tasks.items()
    ]
    task = next(iter(tasks.values()))
    precision = torch.bfloat16 if mixed else None
    return Workload(contenders, counted=(task.samples, f"{task.unit}/s"), is_slow=mixed, precision=precision)


def _compiled(make: Maker, task: Task) -> Workload:
    """Cases of their own, because compiling a whole model takes minutes."""
    contenders = [
        Contender(name, partial(training_step, make, task, ours=name == OURS, compiled=name != EAGER), variant)
        for name, variant in ((OURS, "compile"), (EAGER, ""), (COMPILE, ""))
    ]
    return Workload(contenders, counted=(task.samples, f"{task.unit}/s"))


def _in_each_format(make: Maker, model: str, batch: int, size: int) -> dict[str, Task]:
    """Each draws from a new `Maker`, so that all get the same images."""
    return {
        name: from_timm(Maker(make.device, make.dtype), model, batch, size, each)
        for name, each in IMAGE_LAYOUTS.items()
    }


CASES = [
    benchmark(
        "model-resnet18-step",
        "timm's ResNet-18, converted: an SGD step on 16 images of 224x224",
        lambda make: _eager(make, _in_each_format(make, "resnet18", 16, 224)),
        needs="timm",
    ),
    benchmark(
        "model-resnet18-compiled",
        "the same channels-last, converted and compiled against compiled",
        lambda make: _compiled(make, from_timm(make, "resnet18", 16, 224)),
        needs="timm",
    ),
    benchmark(
        "model-resnet18-bf16",
        "MixedPrecision against autocast, on 4 images of 128x128",
        lambda make: _eager(make, _in_each_format(make, "resnet18", 4, 128), mixed=True),
        needs="timm",
    ),
    benchmark(
        "model-mobilenetv3-step",
        "timm's MobileNetV3-Large, converted: an SGD step on 16 images of 224x224",
        lambda make: _eager(make, _in_each_format(make, "mobilenetv3_large_100", 16, 224)),
        needs="timm",
    ),
    benchmark(
        "model-distilgpt2-step",
        "Hugging Face's distilgpt2, converted: an SGD step on 2x128 tokens",
        lambda make: _eager(make, {"": distilgpt2(make, 2, 128)}),
        needs="transformers",
    ),
    benchmark(
        "model-distilgpt2-compiled",
        "the same, converted and compiled against compiled",
        lambda make: _compiled(make, distilgpt2(make, 2, 128)),
        needs="transformers",
    ),
    benchmark(
        "model-distilgpt2-bf16",
        "MixedPrecision against autocast, on 1x32 tokens",
        lambda make: _eager(make, {"": distilgpt2(make, 1, 32)}, mixed=True),
        needs="transformers",
    ),
]
