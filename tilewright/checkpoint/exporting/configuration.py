"""The configuration that matches the exported weights."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from tilewright.checkpoint.errors import refusal
from tilewright.checkpoint.exporting.exported import Exported, is_buffer
from tilewright.checkpoint.exporting.original import Original
from tilewright.checkpoint.exporting.transformers_model import (
    BOOKKEEPING,
    DTYPE_FIELDS,
    GENERATION_CONFIG,
    Blueprint,
    remedy_for_added,
)
from tilewright.checkpoint.live import LiveModel
from tilewright.checkpoint.values import Values
from tilewright.common.dtypes import dtype_name

Config = dict[str, Any]

# With one of these, a configuration tells a loader which class to build, and so fixes the keys and their shapes.
_CLASS_FIELDS = ("model_type", "architectures", "architecture", "_class_name", "peft_type")
_ADAPTER_BOOKKEEPING = ("inference_mode", "peft_version", "auto_mapping", "base_model_name_or_path", "revision")
# The sizes that fine-tuning changes. Any other number may equal the length of an axis by chance.
_SIZE_FIELD = re.compile(r".*(vocab|position|_ctx|seq_len|block_size|classes|labels|embeddings|tokens).*|r")
_SIZE_REMEDY = "export a transformers model whose own config has the new size, or export to a .safetensors file"


def changed_configuration(
    model: LiveModel, original: Original, weights: Exported, blueprint: Blueprint | None, dtype: torch.dtype | None
) -> dict[str, bytes]:
    """The files that must differ from the original's, by name."""
    documents: dict[str, Config | None] = {}
    if blueprint:
        problems = blueprint.problems(weights)
        config = blueprint.config(weights)
        documents[GENERATION_CONFIG] = blueprint.generation_config()
    elif original.config is None:
        return {}
    else:
        config = copy.deepcopy(original.config)
        problems = _adapt(config, model, original, weights)
    problems += _requantized(model, original, weights)
    if problems:
        raise refusal(f"Nothing was exported, because {original.config_name} would not match the weights", problems)
    if not original.is_adapter:
        _state_dtype(config, original.config or {}, dtype, weights)
    config.pop("transformers_weights", None)  # This would name the original's file.
    documents[original.config_name] = config
    return {
        name: (json.dumps(document, indent=2) + "\n").encode()
        for name, document in documents.items()
        if document is not None and document != original.read_json(name)
    }


def _adapt(config: Config, model: LiveModel, original: Original, weights: Exported) -> list[str]:
    """Changes the original's configuration as far as the weights tell how, and lists what still does not match."""
    if original.is_adapter and (own := _adapter_settings(model, weights)):
        config |= {name: value for name, value in own.items() if name in config and not _same(value, config[name])}
        problems = []
    else:
        problems = _follow_sizes(config, original, weights) or _disagreements(config, model)
    if any(name in config for name in _CLASS_FIELDS):
        added = [key for key in weights.added if not is_buffer(model, key)]
        problems += [f"only the model has {key!r}; {remedy_for_added(key)}" for key in added]
    if "model_type" in config and config.get("tie_word_embeddings", True):
        problems += [
            f"{name!r} is tied in the original and not in the model; tie it again, or export to a .safetensors file"
            for name in weights.untied
        ]
    return problems


def _follow_sizes(config: Config, original: Original, weights: Exported) -> list[str]:
    """A size follows the weights if one field has it, and every axis of that length has changed alike."""
    outcomes: dict[int, dict[int, str]] = {}
    problems = []
    for name, before in original.contents.weights.items():
        after = weights.entries[name]
        if isinstance(before, Values) and isinstance(after, Values):
            if len(before.shape) != len(after.shape):
                problems.append(f"{name!r} was {list(before.shape)}, and is {list(after.shape)}; {_SIZE_REMEDY}")
            for old, new in zip(before.shape, after.shape, strict=False):
                outcomes.setdefault(old, {}).setdefault(new, name)
    values = [(each, field, each[field]) for each in _sections(config) for field in each if not field.endswith("_id")]
    for old, lengths in outcomes.items():
        if (new := next((length for length in lengths if length != old), old)) == old:
            continue
        places = [(section, field) for section, field, value in values if type(value) is int and value == old]
        fields = sorted({field for _, field in places})
        sizes = list(filter(_SIZE_FIELD.fullmatch, fields))
        labels = [field for _, field, value in values if "label" in field and _length(value) == old]
        if not fields and not any(name in config for name in _CLASS_FIELDS):
            continue
        if not sizes:
            cause = "no field is known to state that size"
        elif len(fields) > 1:
            cause = f"that could be any of {fields}"
        elif len(lengths) > 1:
            cause = f"{next(name for length, name in lengths.items() if length != new)!r} did not"
        elif labels:
            cause = f"{labels[0]!r} names the old rows"
        else:
            for section, field in places:
                section[field] = new
            continue
        problems.append(f"an axis of {lengths[new]!r} went from {old} to {new}, and {cause}; {_SIZE_REMEDY}")
    return problems


def _disagreements(config: Config, model: LiveModel) -> list[str]:
    """A model of another kind has a configuration in its own terms, of which only the shared fields can be compared."""
    own = _outermost(model, "config")
    problems = []
    for name, written in config.items():
        value = own.get(name) if isinstance(own, Mapping) else getattr(own, name, None)
        is_setting = name not in (*BOOKKEEPING, *_CLASS_FIELDS, "use_cache") and not name.startswith("_")
        if is_setting and all(isinstance(each, int | float | str) for each in (value, written)) and value != written:
            problems.append(
                f"{name!r} is {value!r} in the model's config, and {written!r} in the original's; make them agree, "
                "or export model.state_dict() to keep the original's"
            )
    return problems


def _adapter_settings(model: LiveModel, weights: Exported) -> Config | None:
    """PEFT keeps a configuration for each adapter, whose name is a segment of its keys."""
    configs = _outermost(model, "peft_config") or {}
    segments = {segment for key in weights.keys for segment in key.split(".")}
    exported = [config for name, config in configs.items() if name in segments]
    if len(exported) != 1:
        return None
    settings = json.loads(json.dumps(exported[0].to_dict(), default=sorted))
    return {name: value for name, value in settings.items() if name not in _ADAPTER_BOOKKEEPING}


def _outermost(model: LiveModel, attribute: str) -> Any:
    """The model's attribute, from inside any wrappers."""
    module = model.module
    while module is not None and not hasattr(module, attribute):
        children = list(module.children())
        module = children[0] if len(children) == 1 else None
    return getattr(module, attribute, None)


def _requantized(model: LiveModel, original: Original, weights: Exported) -> list[str]:
    if not (original.config or {}).get("quantization_config"):
        return []
    return [
        f"{name!r} is quantized in the original, and not in the model; give an original that is not quantized as like="
        for name, keys in weights.givers.items()
        if isinstance(stored := original.contents.weights.get(name), Values) and stored.dtype.itemsize == 1
        if any(model.entries[key].dtype.itemsize > 1 for key in keys)
    ]


def _state_dtype(config: Config, written: Config, dtype: torch.dtype | None, weights: Exported) -> None:
    """Loaders round the weights to the configuration's dtype, so it is that of the file, and not that of the model."""
    if dtype is None and config == written:
        return

    def state(section: Config, before: Any, default: str) -> None:
        before = before if isinstance(before, dict) and dtype is None else {}
        stated = next(filter(None, map(before.get, DTYPE_FIELDS)), default)
        section |= {field: stated for field in DTYPE_FIELDS if section.get(field)}
        for name, inner in section.items():
            if isinstance(inner, dict) and "model_type" in inner:
                state(inner, before.get(name), stated)

    state(config, written, dtype_name(dtype) if dtype else _main_dtype(weights))
    if dtype and "model_type" in config and not any(map(config.get, DTYPE_FIELDS)):
        config["dtype"] = dtype_name(dtype)


def _main_dtype(weights: Exported) -> str:
    floating = [each for each in weights.entries.values() if isinstance(each, Values) and each.dtype.is_floating_point]
    return dtype_name(max(floating, key=lambda each: each.nbytes).dtype) if floating else "float32"


def _sections(config: Config) -> Iterator[Config]:
    yield config
    for value in config.values():
        if isinstance(value, dict):
            yield from _sections(value)


def _length(value: object) -> int | None:
    return len(value) if isinstance(value, list | dict) else None


def _same(first: Any, second: Any) -> bool:
    """PEFT writes its sets as lists in any order."""
    if isinstance(first, list) and isinstance(second, list):
        return sorted(map(repr, first)) == sorted(map(repr, second))
    return first == second
