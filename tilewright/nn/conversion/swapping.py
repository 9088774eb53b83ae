"""Changes the class of each module. The objects stay, and so do their parameters, hooks and all references to them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from torch.nn import Module

from tilewright.nn.conversion import adapters, twins
from tilewright.nn.conversion.causal_loss import FusedLoss, causal_model_in
from tilewright.nn.conversion.derived import derive
from tilewright.nn.conversion.planning import Verdict, judge, lone_activations
from tilewright.nn.conversion.reverting import SWAPPED

Model = TypeVar("Model", bound=Module)


def convert(model: Model, *, pointwise: bool = True, fuse_loss: bool = False) -> Model:
    """Swaps our layers into `model`, in place, and returns it. `coverage` tells what was left alone, and why.

    `pointwise=False` leaves dropout, and the activations that no layer absorbs, for Inductor to fuse. With
    `fuse_loss=True`, a Hugging Face causal language model that is training with `labels=` returns no logits.
    """
    verdicts = judge(model)
    if fuse_loss and not isinstance(causal := causal_model_in(model), FusedLoss):
        verdicts[id(causal)] = Verdict(derive(type(causal).__name__, FusedLoss, type(causal)))
    lone = set() if pointwise else lone_activations(model, verdicts)
    return _swap(model, verdicts, lambda module, _: id(module) not in lone)


def convert_products(model: Model) -> Model:
    """Only the linear and conv layers, in place and with nothing fused."""
    return _swap(model, judge(model), lambda _, cls: issubclass(cls, (*twins.PRODUCTS, adapters.TransposedLinear)))


def _swap(model: Model, verdicts: dict[int, Verdict], is_wanted: Callable[[Module, type], bool]) -> Model:
    for module in model.modules():
        if (cls := verdicts[id(module)].becomes) and is_wanted(module, cls):
            module.__class__, vars(module)[SWAPPED] = cls, True
    return model
