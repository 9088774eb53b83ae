"""Finds the formula that a module computes, by running its own forward pass on a small stand-in with random weights."""

from __future__ import annotations

import copy
import inspect
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from tilewright.nn.conversion import formulas
from tilewright.nn.conversion.formulas import Formula

_LIBRARIES = ("transformers.", "transformers_modules.", "timm.")
_PROJECTED = 8
# Small inputs show a norm's epsilon, and large ones a clamp.
_SCALES = (1e-3, 1.0, 300.0)


def is_from_a_known_library(cls: type) -> bool:
    return cls.__module__.startswith(_LIBRARIES)


def candidates(module: Module) -> list[type[Formula]]:
    """The formulas that have this module's parts. Nothing is run."""
    own, children = set(dict(module.named_parameters(recurse=False))), set(module._modules)
    is_norm = (
        "weight" in own and own <= {"weight", "bias"} and all(each.dim() == 1 for each in module.parameters(False))
    )
    parameters = list(inspect.signature(type(module).forward).parameters.values())
    if len(parameters) != 2 or parameters[1].kind != inspect.Parameter.POSITIONAL_OR_KEYWORD:
        return []
    fitting = formulas.NORMS if is_norm else () if own else formulas.GATED
    return [each for each in fitting if children in each._children]


def matching(module: Module, choices: list[type[Formula]]) -> type[Formula] | None:
    with quiet_trial():
        return next((each for each in choices if _computes(module, each)), None)


@contextmanager
def quiet_trial() -> Iterator[None]:
    """In plain float32 on a CPU, with gradients, and with no trace left in torch's generator."""
    with (
        torch.random.fork_rng([]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def _computes(module: Module, formula: type[Formula]) -> bool:
    try:
        for training in (True, False):
            for shape in _shapes(module, formula):
                found, expected = (
                    _results(function, module, training, shape)
                    for function in (type(module).forward, formula._expected)
                )
                if not all(map(are_close, found, expected)):
                    return False
    except Exception:
        # The module lacks an attribute that the formula reads, or its forward pass wants other inputs.
        return False
    return True


def are_close(found: Tensor, expected: Tensor) -> bool:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    tolerance = max(1e-4, 8 * torch.finfo(found.dtype).eps) if found.is_floating_point() else 0
    return bool((found - expected).double().norm() <= tolerance * expected.double().norm())


def _shapes(module: Any, formula: type[Formula]) -> list[tuple[int, ...]]:
    if formula in formulas.GATED:
        return [(3, 2, _PROJECTED)]
    width = len(module.weight)
    if formula in (formulas.Channels, formulas.Groups, formulas.BatchesThenActivation):
        return [(3, width, 2, 5)]
    return [(3, 2, width), (3, 2, 5, width)]


def _results(
    function: Callable[[Any, Tensor], Tensor], module: Module, training: bool, shape: tuple[int, ...]
) -> list[Tensor]:
    """The output and the input's gradient at each scale, the parameters' gradients, and the buffers afterwards."""
    torch.default_generator.manual_seed(0)
    layer, found = _stand_in(module).train(training), []
    for scale in _SCALES:
        x = ((torch.randn(shape, dtype=torch.float32) + 0.5) * scale).requires_grad_()
        y = function(layer, x)
        found += [y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], torch.randn_like(y))]
    return [*found, *layer.buffers()]


def _stand_in(module: Module, name: str = "") -> Any:
    """A copy without hooks, whose tensors are random and whose projections are small."""
    if name.endswith("_proj") or name in ("wi_0", "wi_1", "wo"):
        return torch.nn.Linear(_PROJECTED, _PROJECTED * (2 if name == "gate_up_proj" else 1), dtype=torch.float32)
    layer = copy.copy(module)
    vars(layer).update(vars(Module()))
    layer._modules = OrderedDict((key, _stand_in(child, key)) for key, child in module._modules.items() if child)
    for key, tensor in module._parameters.items():
        layer._parameters[key] = None if tensor is None else Parameter(torch.randn(tensor.shape, dtype=torch.float32))
    for key, buffer in module._buffers.items():
        if buffer is None or not buffer.is_floating_point():
            layer._buffers[key] = None if buffer is None else torch.zeros(buffer.shape, dtype=buffer.dtype)
        else:
            layer._buffers[key] = torch.rand(buffer.shape, dtype=torch.float32) + 0.5
    return layer
