"""Why a module that has a stand-in must be left alone."""

from __future__ import annotations

import torch
from torch.nn import Module, functional
from torch.nn.modules.lazy import LazyModuleMixin

from tilewright.common.dtypes import dtype_name
from tilewright.nn.conversion import adapters
from tilewright.ops.checks import FLOAT_DTYPES
from tilewright.ops.interpolate import MODES

_CALLED = ("forward", "_conv_forward", "__call__", "_call_impl")
_DEVICES = ("cpu", "cuda", "meta")


def own_code(module: Module, base: type) -> str | None:
    """Code of the module's that runs in place of that of `base`."""
    for name in _CALLED:
        if getattr(type(module), name, None) is not getattr(base, name, None):
            return f"its class has its own {name}"
        if name in vars(module):
            return f"its {name} was replaced on the instance"
    return None


def obstacle(module: Module, original: type, stand_in: type) -> str | None:
    if isinstance(module, LazyModuleMixin):
        return "it is lazy: run the model once, then convert"
    if reason := own_code(module, original):
        return reason
    if issubclass(original, torch.nn.Sequential):
        return None
    if taken := [name for name in _added_names(original, stand_in) if hasattr(module, name)]:
        return f"its attribute {taken[0]!r} would clash with ours"
    return _lacking_option(module, stand_in) or lacking_tensor(module)


def _added_names(original: type, stand_in: type) -> list[str]:
    defined = {name for cls in stand_in.__mro__ if cls not in original.__mro__ for name in vars(cls)}
    return sorted(name for name in defined if not name.startswith("__") and not hasattr(original, name))


def _lacking_option(module: Module, stand_in: type) -> str | None:
    if isinstance(module, torch.nn.ReLU6) and (module.min_val, module.max_val) != (0, 6):
        return "its limits are not 0 and 6"
    if isinstance(module, torch.nn.Upsample) and module.mode not in MODES:
        return f"Tilewright has no {module.mode} interpolation"
    if stand_in in adapters.ACTIVATIONS and hasattr(module, "act") and not _is_stock_gelu(module, module.act):
        return "its act was replaced"
    return None


def _is_stock_gelu(module: Module, act: object) -> bool:
    """Hugging Face keeps the function in an attribute: torch's, a partial of it, or a method of the module's."""
    return getattr(act, "func", act) is functional.gelu or getattr(act, "__self__", None) is module


def lacking_tensor(module: Module) -> str | None:
    for name, tensor in _weights(module):
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return f"its {name} is a {type(tensor).__name__}, not a plain tensor"
        if tensor.layout != torch.strided:
            return f"its {name} is sparse"
        if tensor.dtype not in FLOAT_DTYPES:
            return f"its {name} is {dtype_name(tensor.dtype)}"
        if tensor.device.type not in _DEVICES:
            return f"its {name} is on {tensor.device.type}"
    return None


def _weights(module: Module) -> list[tuple[str, torch.Tensor]]:
    """Reading a parametrized weight would run code, so its originals stand for it."""
    found: list[tuple[str, torch.Tensor]] = []
    for name in ("weight", "bias", "running_mean", "running_var"):
        if torch.nn.utils.parametrize.is_parametrized(module, name):
            originals = module.get_submodule(f"parametrizations.{name}").parameters(recurse=False)
            found += [(name, each) for each in originals]
        elif isinstance(tensor := getattr(module, name, None), torch.Tensor):
            found.append((name, tensor))
    return found
