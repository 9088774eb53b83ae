"""Fuses a layer with the activation after it. Only a `Sequential` proves that nothing else reads the layer's result."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import Module

from tilewright.kernels.shared.activations import ACTIVATIONS, SOFTPLUS_THRESHOLD
from tilewright.nn import activation
from tilewright.nn.conversion import adapters, twins
from tilewright.nn.conversion.derived import Derived
from tilewright.nn.deferring import is_foreign
from tilewright.runtime.torch_private import has_any_global_hook, has_call_hooks

_LAYERS = (*twins.FUSING, adapters.TransposedLinear)
_OUR_CLASSES = (*twins.FUSING, *twins.ACTIVATIONS)
# A fused activation has its default settings.
_SETTINGS = {
    "leaky_relu": {"negative_slope": ACTIVATIONS["leaky_relu"].parameter},
    "elu": {"alpha": ACTIVATIONS["elu"].parameter},
    "softplus": {"beta": 1, "threshold": SOFTPLUS_THRESHOLD.value},
}
_GELU_FORMS = {"none": "gelu", "tanh": "gelu_tanh"}
_NAMES = (
    (activation.ReLU, "relu"),
    (activation.ReLU6, "relu6"),
    (activation.LeakyReLU, "leaky_relu"),
    (activation.SiLU, "silu"),
    (activation.Sigmoid, "sigmoid"),
    (activation.Tanh, "tanh"),
    (activation.ELU, "elu"),
    (activation.Hardsigmoid, "hardsigmoid"),
    (activation.Hardswish, "hardswish"),
    (activation.Mish, "mish"),
    (activation.Softplus, "softplus"),
    (activation.QuickGELU, "quick_gelu"),
    *((adapter, adapter._name) for adapter in adapters.ACTIVATIONS),
)


class Sequential(torch.nn.Sequential):
    """Decides in each call what to fuse. Its children keep no trace of that, so they can be shared, moved or hooked."""

    def forward(self, input: Any) -> Any:
        modules, index = list(self), 0
        while index < len(modules):
            name = fused_activation(modules[index], modules[index + 1]) if index + 1 < len(modules) else None
            layer: Any = modules[index]
            name = None if name is None or is_foreign(layer, input) else name
            input = layer(input) if name is None else layer.activated(input, name)
            index += 1 if name is None else 2
        return input


def fused_activation(layer: Module, follower: Module) -> str | None:
    """The name of the follower's activation, if nobody could tell that the two modules were not called."""
    if not (is_ours(layer) and is_ours(follower)):
        return None
    name = pair_name(layer, type(layer), follower, type(follower))
    return None if name is None or is_watched(layer) or is_watched(follower) or has_any_global_hook() else name


def absorbed_activation(module: Module) -> str | None:
    """Its name, if nobody could tell that the module was not called."""
    if not is_ours(module) or is_watched(module) or has_any_global_hook():
        return None
    return activation_name(module, type(module))


def is_unwatched_identity(module: Module) -> bool:
    return type(module) is torch.nn.Identity and not is_watched(module)


def is_ours(module: Module) -> bool:
    """Not for a user's subclass of ours, which may have a forward pass of its own."""
    cls = type(module)
    if "parametrizations" in module._modules:
        cls = cls.__bases__[0]
    return cls in _OUR_CLASSES or cls.__bases__[0] is Derived


def pair_name(layer: Module, layer_class: type, follower: Module, follower_class: type) -> str | None:
    """What could be fused once the modules have these classes."""
    if not issubclass(layer_class, _LAYERS) or getattr(layer, "activation", None) is not None:
        return None
    return activation_name(follower, follower_class)


def activation_name(follower: Module, follower_class: type) -> str | None:
    if issubclass(follower_class, activation.GELU):
        return _GELU_FORMS.get(follower.approximate)  # type: ignore[call-overload]
    for cls, name in _NAMES:
        if issubclass(follower_class, cls):
            is_default = all(getattr(follower, key) == value for key, value in _SETTINGS.get(name, {}).items())
            # On a GPU, autocast gives softplus a wider result than the layer's.
            return name if is_default and not (name == "softplus" and torch.is_autocast_enabled("cuda")) else None
    return None


def is_watched(module: Module) -> bool:
    return has_call_hooks(module) or "forward" in module.__dict__ or "_conv_forward" in module.__dict__
