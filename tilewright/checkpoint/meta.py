"""Gives memory to tensors on the meta device. Each stays the same object, which keeps ties and optimizers intact."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from torch.nn import Module, RNNBase

from tilewright.checkpoint.errors import CheckpointError
from tilewright.runtime.torch_private import init_flat_weights, set_flat_weight_refs


def with_memory(empty: Tensor, device: torch.device | None) -> Tensor:
    """A tensor to swap into `empty`."""
    filled = torch.empty_like(empty, device=device, requires_grad=False)
    if isinstance(empty, torch.nn.Parameter):
        filled = torch.nn.Parameter(filled, empty.requires_grad)
    filled.__class__ = type(empty)
    vars(filled).update(vars(empty))
    return filled


def check_swappable(model: Module | None, empty: Mapping[str, Tensor]) -> None:
    """Torch swaps no tensor that something else refers to, and tells only when it is tried."""
    with _released(model if empty else None):
        for key, tensor in empty.items():
            stand_in = with_memory(tensor, None)
            try:
                torch.utils.swap_tensors(tensor, stand_in)
            except RuntimeError as error:
                raise CheckpointError(
                    f"{key!r} cannot leave the meta device while a view, an autograd graph or a weak reference holds "
                    "it. Drop that, or call to_empty() on the model first"
                ) from error
            torch.utils.swap_tensors(tensor, stand_in)


def swap_in(model: Module | None, homes: Mapping[Tensor, Tensor]) -> None:
    with _released(model if homes else None):
        for empty, filled in homes.items():
            torch.utils.swap_tensors(empty, filled)


def derived_names(module: Module) -> list[str]:
    """The attributes that weight_norm, spectral_norm and pruning compute anew before each forward."""
    stems = (name.rpartition("_") for name in module._parameters)
    return [stem for stem, _, end in stems if end in ("v", "orig") and isinstance(vars(module).get(stem), Tensor)]


@contextlib.contextmanager
def _released(model: Module | None) -> Iterator[None]:
    """Without the references that torch's own modules keep to their parameters."""
    modules = [] if model is None else list(model.modules())
    for module in modules:
        for name in derived_names(module):
            if vars(module)[name].is_meta:
                vars(module)[name] = vars(module)[name].detach()
    recurrent = [module for module in modules if isinstance(module, RNNBase)]
    for module in recurrent:
        set_flat_weight_refs(module, [])
    try:
        yield
    finally:
        for module in recurrent:
            init_flat_weights(module)
