"""Keeps the parameters that train in float32, and leaves frozen ones in 16 bits."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.ops.checks import NARROW_DTYPES
from tilewright.runtime.torch_private import NormBase, forward_pre_hooks, is_managed_by_fsdp

# Autocast does not make the operands of these alike, and PyTorch refuses most mixtures.
_NORMS = (torch.nn.LayerNorm, torch.nn.GroupNorm, NormBase)
# A parameter, by its layer and its name there.
Place = tuple[Module, str]


def layers_to_widen(model: Module) -> list[Module]:
    """Those that train a 16-bit parameter. FSDP's are left out: it lends a layer 16-bit copies for each pass."""
    return [layer for layer in model.modules() if _trains_in_16_bits(layer) and not is_managed_by_fsdp(layer)]


def left_narrow(model: Module) -> list[Place]:
    return [
        (layer, name)
        for layer in model.modules()
        for name, param in layer.named_parameters(recurse=False)
        if param.dtype in NARROW_DTYPES and not param.requires_grad
    ]


def refuse_unfrozen_shards(places: Sequence[Place]) -> None:
    """FSDP has fixed the dtype of its shards, so it is too late to widen one."""
    for layer, name in places:
        param = layer._parameters.get(name)
        if is_managed_by_fsdp(layer) and param is not None and param.requires_grad and param.dtype in NARROW_DTYPES:
            raise RuntimeError(
                f"The {name} of a {type(layer).__name__} was sharded in 16 bits and now trains, so its gradients "
                "would be summed in 16 bits. Unfreeze it, or call float() on it, before MixedPrecision and fully_shard"
            )


def explain_mixed_dtypes(error: RuntimeError, places: Sequence[Place], compute_dtype: torch.dtype) -> None:
    """Autocast leaves some functions to fail on a frozen weight, and their errors do not say what to change."""
    dtypes = {param.dtype for layer, name in places if (param := layer._parameters.get(name)) is not None}
    if not (narrow := dtypes.intersection(NARROW_DTYPES)) or not re.search("dtype|scalar ?type", str(error), re.I):
        return
    remedy = "call float() on the layer that failed, or on the whole model, before wrapping it"
    if others := narrow - {compute_dtype}:
        remedy = f"give it dtype={others.pop()}, or {remedy}"
    error.add_note(f"MixedPrecision leaves frozen parameters in 16 bits. If one of them is the cause, {remedy}")


def widen(model: Module, layers: list[Module]) -> None:
    """Widens what these layers of `model` train, and their buffers. Parameters stay the same objects."""
    chosen = {id(tensor): tensor for layer in layers for tensor in _tensors_to_widen(layer)}
    if chosen:
        with torch.inference_mode(False):
            model._apply(lambda tensor: tensor.float() if id(tensor) in chosen else tensor)


def adapt_frozen_norms(model: Module) -> None:
    """A frozen norm is given its input in its own dtype, although a trained layer before it may give float32."""
    for layer in model.modules():
        if isinstance(layer, _NORMS) and _is_frozen_in_16_bits(layer):
            if _cast_input not in forward_pre_hooks(layer).values():
                layer.register_forward_pre_hook(_cast_input)


def _trains_in_16_bits(layer: Module) -> bool:
    return any(param.requires_grad for param in _narrow_parameters(layer))


def _is_frozen_in_16_bits(layer: Module) -> bool:
    return any(not param.requires_grad for param in _narrow_parameters(layer))


def _narrow_parameters(layer: Module) -> list[Tensor]:
    """`functional_call` puts plain tensors in the parameters' places, and those are the caller's."""
    params = layer._parameters.values()
    return [param for param in params if isinstance(param, torch.nn.Parameter) and param.dtype in NARROW_DTYPES]


def _tensors_to_widen(layer: Module) -> Iterator[Tensor]:
    is_whole = not _is_frozen_in_16_bits(layer) or (isinstance(layer, _NORMS) and _trains(layer))
    for param in _narrow_parameters(layer):
        if param.requires_grad or is_whole:
            yield from (param,) if param.grad is None else (param, param.grad)
    if is_whole:
        yield from (buffer for buffer in layer.buffers(recurse=False) if buffer.dtype in NARROW_DTYPES)


def _trains(layer: Module) -> bool:
    return any(param.requires_grad for param in layer.parameters(recurse=False))


def _cast_input(layer: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if args and isinstance(args[0], Tensor) and layer.weight.dtype in NARROW_DTYPES:
        return args[0].to(layer.weight.dtype), *args[1:]
    return None
