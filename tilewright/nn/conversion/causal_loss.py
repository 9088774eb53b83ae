"""Fuses the head of a Hugging Face causal language model with its loss, so that training never holds the logits."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from tilewright.nn.conversion import fusion
from tilewright.nn.conversion.obstacles import lacking_tensor
from tilewright.nn.conversion.probing import are_close
from tilewright.nn.deferring import is_foreign
from tilewright.nn.linear import Linear
from tilewright.ops.linear_cross_entropy import linear_cross_entropy

_NO_HEAD = torch.nn.Identity()
# Only a causal model takes the last of these.
_NEEDED = {"input_ids", "labels", "logits_to_keep"}
# A call that sets one of these needs the logits, or adds to the loss.
_UNFUSABLE = ("logits_to_keep", "output_router_logits")
_CAUSAL_LOSSES = (None, "ForCausalLM", "ForConditionalGeneration")


class FusedLoss(Module):
    """The model's own forward pass runs without labels and without its head, which gives the hidden states."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if FusedLoss in cls.__bases__:
            original: Any = cls.__bases__[-1]

            # Trainer and `generate` read the signature.
            @functools.wraps(original.forward)
            def forward(self: Module, *args: Any, **keywords: Any) -> Any:
                return _forward(self, original.forward, args, keywords)

            # Transformers takes a class from any other module for custom code.
            cls.forward, cls.__module__ = forward, original.__module__


def _forward(model: Any, own: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    head, labels = model.get_output_embeddings(), keywords.get("labels")
    if not model.training or labels is None or not _can_fuse(model, head, labels, keywords):
        return own(model, *args, **keywords)
    output = own(_with_head(model, _NO_HEAD), *args, **(keywords | {"labels": None}))
    return dataclasses.replace(output, loss=_loss(output.logits, head, labels, keywords), logits=None)


def _with_head(model: Any, replacement: Module) -> Any:
    """A shallow copy, so that other threads never see the change."""
    head, copied = model.get_output_embeddings(), object.__new__(type(model))
    children = {name: replacement if child is head else child for name, child in model._modules.items()}
    copied.__dict__.update(model.__dict__ | {"_modules": children})
    return copied


def _can_fuse(model: Any, head: Any, labels: Tensor, keywords: dict[str, Any]) -> bool:
    if type(head) not in (torch.nn.Linear, Linear) or fusion.is_watched(head) or is_foreign(head, labels, of_ids=True):
        return False
    if any(torch.is_tensor(keywords.get(name)) or keywords.get(name) for name in _UNFUSABLE):
        return False
    has_own_loss = "_loss_function" in vars(model) or vars(model).get("loss_type") not in _CAUSAL_LOSSES
    has_own_loss = has_own_loss or getattr(model.config, "output_router_logits", False)
    return not has_own_loss and keywords.get("return_dict") is not False and model.config.return_dict


def _loss(hidden: Tensor, head: Any, labels: Tensor, keywords: dict[str, Any]) -> Tensor:
    ignored, count = keywords.get("ignore_index", -100), keywords.get("num_items_in_batch")
    if (targets := keywords.get("shift_labels")) is None:
        targets = F.pad(labels, (0, 1), value=ignored)[..., 1:]
    # Some models widen what they take for the logits.
    hidden = hidden if torch.is_autocast_enabled(hidden.device.type) else hidden.to(head.weight.dtype)
    # Autocast makes the loss of a 16-bit model float32, as its own is.
    is_narrow = hidden.dtype.itemsize == 2 and not torch.is_autocast_enabled(hidden.device.type)
    with torch.autocast(hidden.device.type, hidden.dtype) if is_narrow else contextlib.nullcontext():
        loss = linear_cross_entropy(
            hidden.flatten(0, -2), head.weight, targets.flatten().to(hidden.device),
            linear_bias=head.bias, ignore_index=ignored, reduction="mean" if count is None else "sum",
        ).float()  # fmt: skip
    return loss if count is None else loss / (count.to(loss.device) if torch.is_tensor(count) else count)


def causal_model_in(model: Module) -> Module:
    """The model itself, or the one that peft has wrapped. Raises unless its loss is the one that we would fuse."""
    for module in model.modules():
        if hasattr(type(module), "get_output_embeddings") and _NEEDED <= set(
            inspect.signature(module.forward).parameters
        ):
            if reason := None if isinstance(module, FusedLoss) else _obstacle(module):
                raise ValueError(f"fuse_loss=True cannot fuse the loss of this {type(module).__name__}: {reason}")
            return module
    raise ValueError("fuse_loss=True needs a Hugging Face causal language model, whose forward takes logits_to_keep")


def _obstacle(model: Any) -> str | None:
    head = model.get_output_embeddings()
    if head not in model.children() or type(head) not in (torch.nn.Linear, Linear):
        return "its head is not a plain linear layer of its own"
    if "forward" in vars(model) or any(cls.__name__ == "MixedPrecision" for cls in type(model).__mro__):
        return "its forward has been wrapped. Convert first"
    if reason := lacking_tensor(head):
        return f"of its head, {reason}"
    if head.weight.is_meta:
        return "it cannot be checked on the meta device. Load its weights first"
    return None if _has_the_usual_loss(model, head) else "it changes its logits, or has another loss"


class _Loud(Module):
    """A head whose logits are large enough to show a cap, and have an offset that shows a scale."""

    def __init__(self, head: Any) -> None:
        super().__init__()
        self.weight = head.weight

    def forward(self, hidden: Tensor) -> Tensor:
        return 100 * F.linear(hidden.to(self.weight.dtype), self.weight) + 10


def _has_the_usual_loss(model: Any, head: Any) -> bool:
    """On a few tokens with padding, as Trainer would call it. Only the model itself is in training mode."""
    modes, loud = [(each, each.training) for each in model.modules()], _Loud(head)
    tokens = torch.arange(1, 9, device=head.weight.device).view(2, 4) % head.out_features
    inputs = {"input_ids": tokens, "attention_mask": (tokens < 8).long(), "use_cache": False}
    try:
        model.eval().training = True
        with torch.no_grad():
            logits = loud(_with_head(model, _NO_HEAD).forward(**inputs).logits).float()
            total = F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten(), reduction="sum")
            for count, keywords in ((6, {}), (11, {"num_items_in_batch": 11})):
                output = _with_head(model, loud).forward(**inputs, labels=tokens, **keywords)
                if not (are_close(output.logits.float(), logits) and are_close(output.loss.float(), total / count)):
                    return False
    except (RuntimeError, AttributeError):
        # Its forward does more with the head than call it.
        return False
    finally:
        for each, training in modes:
            each.training = training
    return True
