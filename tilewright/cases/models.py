"""Other libraries' models with a batch and a loss. The weights are random, so nothing is downloaded."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.cases.maker import Maker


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
        options: dict[str, Any] = {"zero_init_last": False} if name.startswith("resnet") else {}
        options |= {"img_size": size} if name.startswith("vit") else {}
        model = importlib.import_module("timm").create_model(name, **options)
        return model.to(memory_format=memory_format)

    return Task(make_model, lambda model: F.cross_entropy(model(images), labels), batch, "images")


def _from_transformers(architecture: str, tokens: Tensor, labels: Tensor, **settings: Any) -> Task:
    def make_model() -> torch.nn.Module:
        cls = getattr(importlib.import_module("transformers"), architecture)
        model = cls(cls.config_class(use_cache=False, **settings))
        if architecture == "GPT2LMHeadModel":
            model.loss_type = "ForCausalLM"
        return model

    return Task(make_model, lambda model: model(tokens, labels=labels).loss, tokens.numel(), "tokens")


def minilm(make: Maker, batch: int, length: int, layers: int = 6) -> Task:
    """all-MiniLM-L6-v2, with a head for two classes."""
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 12, "num_hidden_layers": layers}
    tokens = make.randint(30522, batch, length)
    return _from_transformers("BertForSequenceClassification", tokens, make.randint(2, batch), **sizes)


def distilgpt2(make: Maker, batch: int, length: int, layers: int = 6) -> Task:
    tokens = make.randint(50257, batch, length)
    return _from_transformers("GPT2LMHeadModel", tokens, tokens, n_layer=layers)


def smollm2(make: Maker, batch: int, length: int, layers: int = 30) -> Task:
    """SmolLM2-135M."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    tokens = make.randint(49152, batch, length)
    return _from_transformers(
        "LlamaForCausalLM", tokens, tokens,
        vocab_size=49152, num_hidden_layers=layers, tie_word_embeddings=True, rms_norm_eps=1e-5, **sizes,
    )  # fmt: skip
