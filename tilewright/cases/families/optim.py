"""Dense optimizers. A checked case's result is its parameters after two steps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright import optim
from tilewright.cases.case import ALL_DTYPES, BFLOAT16, FLOAT32, Case
from tilewright.cases.declaration import Operator, benchmark, tensors
from tilewright.cases.maker import Maker
from tilewright.cases.workload import COMPILE, EAGER, OURS, Call, Contender, Workload
from tilewright.kernels.tiling.sizes import accumulator_dtype

Shapes = Sequence[tuple[int, ...]]
# Large enough that a missing update fails the comparison, in bfloat16 too.
LEARNING_RATE = 0.1
# For each timed optimizer, its settings and the number of tensors that it keeps for a parameter.
_TIMED = {"SGD": ({"momentum": 0.9}, 1), "Adam": ({}, 2), "AdamW": ({"weight_decay": 0.01}, 2)}
# The weights and biases of one transformer block of width 768, and of a deep, thin network.
_MODELS: dict[str, Shapes] = {
    "large": [(2304, 768), (2304,), (768, 768), (768,), (3072, 768), (3072,), (768, 3072), (768,)],
    "many": [(64, 64), (64,)] * 50,
}


def _with_gradients(weights: Sequence[Tensor], gradients: Sequence[Tensor]) -> list[Tensor]:
    parameters: list[Tensor] = [torch.nn.Parameter(weight.clone()) for weight in weights]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient.clone()
    return parameters


def _weights_and_gradients(make: Maker, shapes: Shapes, crossed: bool = False) -> list[Tensor]:
    gradients = [make.randn(*shape[::-1]).t() if crossed else make.randn(*shape) for shape in shapes]
    return [*tensors(make, *shapes), *gradients]


def _step_twice(kind: Any, *inputs: Tensor, **settings: Any) -> Tensor:
    parameters = _with_gradients(inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :])
    # A CUDA graph can hold Adam's step only if its count lives on the GPU.
    capturable = {"capturable": inputs[0].is_cuda} if issubclass(kind, torch.optim.Adam) else {}
    optimizer = kind(parameters, lr=LEARNING_RATE, **settings, **capturable)
    optimizer.step()
    optimizer.step()
    return torch.cat([parameter.flatten() for parameter in parameters])


def _with_masters(kind: Any, *inputs: Tensor, **settings: Any) -> Tensor:
    """Torch's optimizers keep no master weights, so a float32 run, rounded at the end, stands for 16 bits."""
    return _step_twice(kind, *(x.to(accumulator_dtype(x.dtype)) for x in inputs), **settings).to(inputs[0].dtype)


def _optimizer(kind: str, **settings: Any) -> Operator:
    ours, theirs = partial(_step_twice, getattr(optim, kind)), partial(_with_masters, getattr(torch.optim, kind))
    return Operator(ours, theirs, _weights_and_gradients, derivatives=0, is_traceable=False).using(**settings)


def steps(kind: str, shapes: Shapes, make: Maker, host_bound: bool = False) -> Workload:
    """Where the host's time is what counts, the only peer is the fused optimizer."""
    (settings, states), weights = _TIMED[kind], tensors(make, *shapes)
    # Kept away from zero, where Adam's second moment underflows in float16.
    gradients = [each + each.sign() + (each == 0) for each in tensors(make, *shapes)]

    def prepare(name: str, **implementation: bool) -> Call:
        parameters, library = _with_gradients(weights, gradients), optim if name == OURS else torch.optim
        optimizer = getattr(library, kind)(parameters, lr=LEARNING_RATE, **settings, **implementation)
        # The first step creates the state, which is not the step that anyone wants compiled.
        optimizer.step()
        step = torch.compile(optimizer.step, dynamic=False) if name == COMPILE else optimizer.step

        def call() -> list[Tensor]:
            step()
            return parameters

        return call

    ours, compiled = (Contender(name, partial(prepare, name)) for name in (OURS, COMPILE))
    foreach, fused = (Contender(EAGER, partial(prepare, EAGER, **{way: True}), way) for way in ("foreach", "fused"))
    if host_bound:
        return Workload([ours, fused], host_bound=True)
    # The gradient is read; the weight and each state are read and written.
    passes = 1 + 2 * (1 + states)
    return Workload([ours, foreach, fused, compiled], bytes_moved=passes * sum(weight.nbytes for weight in weights))


def _timed(kind: str, name: str, shapes: Shapes, host_bound: bool = False) -> Case:
    summary = f"{sum(map(math.prod, shapes)):,} parameters in {len(shapes)} tensors"
    return benchmark(f"optim-{kind.lower()}-{name}", summary, partial(steps, kind, shapes, host_bound=host_bound))


_ODD, _LARGE = [(33, 7), (5,)], [(1024, 1024), (1024,)]

CASES = [
    _optimizer("SGD", momentum=0.9, nesterov=True, weight_decay=0.1).small("sgd-odd", _ODD),
    _optimizer("Adam", amsgrad=True, weight_decay=0.1, eps=1e-3).small("adam-odd", _ODD, dtypes=ALL_DTYPES),
    _optimizer("Adam", maximize=True).small("adam-odd-strides", [(33, 7)], True),
    _optimizer("SGD", momentum=0.9).aligned("sgd-large", _LARGE, dtypes=FLOAT32 + BFLOAT16),
    _optimizer("AdamW").aligned("adamw-large", _LARGE, dtypes=FLOAT32 + BFLOAT16),
    *(_timed(kind, name, shapes) for kind in _TIMED for name, shapes in _MODELS.items()),
    _timed("AdamW", "small", [(16, 16), (16,)] * 150, host_bound=True),
]
