"""Optimizer steps, on a few large tensors and on many small ones."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

import torch

import tilewright as tw
from tilewright.bench.case import COMPILE, EAGER, OURS, Call, Case, Contender, Setup, Workload

# The weights and biases of one transformer block of width 768, and of a deep, thin network.
MODELS: dict[str, list[tuple[int, ...]]] = {
    "large": [(2304, 768), (2304,), (768, 768), (768,), (3072, 768), (3072,), (768, 3072), (768,)],
    "many": [(64, 64), (64,)] * 50,
}
# Large enough that a missing update fails the check of results, in bfloat16 too.
LEARNING_RATE = 0.1


@dataclass(frozen=True)
class Rule:
    """`states` is the number of tensors that it keeps for each parameter."""

    class_name: str
    options: dict[str, float]
    states: int

    def build(self, shapes: list[tuple[int, ...]], setup: Setup) -> Workload:
        weights = [setup.randn(*shape) for shape in shapes]
        # Kept away from zero, where Adam's second moment underflows in float16.
        gradients = [each + each.sign() + (each == 0) for each in (setup.randn(*shape) for shape in shapes)]

        def prepare(name: str, **implementation: bool) -> Call:
            parameters = [torch.nn.Parameter(weight.clone()) for weight in weights]
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient.clone()
            optimizer_class = getattr(tw.optim if name == OURS else torch.optim, self.class_name)
            optimizer = optimizer_class(parameters, lr=LEARNING_RATE, **self.options, **implementation)
            # The first step creates the state, which is not the step that anyone wants compiled.
            optimizer.step()
            step = torch.compile(optimizer.step, dynamic=False) if name == COMPILE else optimizer.step

            def call() -> list[torch.nn.Parameter]:
                step()
                return parameters

            return call

        contenders = [
            Contender(OURS, partial(prepare, OURS)),
            Contender(EAGER, partial(prepare, EAGER, foreach=True), "foreach"),
            Contender(EAGER, partial(prepare, EAGER, fused=True), "fused"),
            Contender(COMPILE, partial(prepare, COMPILE)),
        ]
        # The gradient is read; the weight and each state are read and written.
        passes = 1 + 2 * (1 + self.states)
        return Workload(contenders, bytes_moved=passes * sum(weight.nbytes for weight in weights))


RULES = {
    "sgd": Rule("SGD", {"momentum": 0.9}, states=1),
    "adam": Rule("Adam", {}, states=2),
    "adamw": Rule("AdamW", {"weight_decay": 0.01}, states=2),
}

CASES = [
    Case(
        f"optim-{name}-{model}",
        f"{sum(map(math.prod, shapes)):,} parameters in {len(shapes)} tensors",
        partial(rule.build, shapes),
    )
    for name, rule in RULES.items()
    for model, shapes in MODELS.items()
]
