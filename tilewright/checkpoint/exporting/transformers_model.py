"""A model of the transformers library, which is recognised without being imported, and carries its configuration."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch.nn import Module

from tilewright.checkpoint.exporting.exported import Exported, differ, is_buffer
from tilewright.checkpoint.exporting.original import CONFIG, Original
from tilewright.checkpoint.live import LiveModel
from tilewright.checkpoint.planning.transforms import Step, keeps_layout, sources_of
from tilewright.checkpoint.values import Values
from tilewright.checkpoint.wrappers import is_instance

GENERATION_CONFIG = "generation_config.json"
DTYPE_FIELDS = ("dtype", "torch_dtype")
# These say where a configuration comes from, and not what the model computes.
BOOKKEEPING = frozenset({*DTYPE_FIELDS, "architectures", "transformers_version", "_name_or_path", "_from_model_config"})


class Blueprint:
    """What `from_pretrained` would build from the model's configuration, and where it would look for each weight.

    `inner` is the transformers model, whose keys in `model` start with `prefix`.
    """

    def __init__(self, model: LiveModel, inner: Any, prefix: str, original: Original) -> None:
        self._model, self._inner, self._prefix, self._original = model, inner, prefix, original
        self._stored = original.contents.weights
        file = original.file(CONFIG)
        self._original_config = None if file is None else type(inner.config).from_json_file(file)
        self._build(inner.config)
        spellings = map(self._spellings, self._shapes)
        self._is_prefixed_otherwise = any(
            name not in self._stored and other in self._stored for name, other in spellings
        )

    @classmethod
    def of(
        cls, model: LiveModel, original: Original, keys: Collection[str], loaded: Mapping[str, Step]
    ) -> Blueprint | None:
        """None unless the original has the layout of the model's class. `loaded` are the `keys` that come from it."""
        found = [each for each in _transformers_models(model) if any(key.startswith(each[1]) for key in keys)]
        if len(found) != 1 or original.is_adapter:
            return None
        inner, prefix = found[0]
        if original.config is not None and original.config.get("model_type") != inner.config.model_type:
            return None
        if getattr(inner.config, "quantization_config", None):
            return None
        try:
            blueprint = cls(model, inner, prefix, original)
        except Exception:
            # A subclass may need more than a configuration, and may fail in any way without it.
            return None
        is_own_layout = all(blueprint._is_in_place(key, step) for key, step in loaded.items())
        return blueprint if original.config is not None or is_own_layout else None

    def name_of(self, key: str) -> str:
        """The loader takes a name with or without the base model's prefix, so this follows the original."""
        name, other = self._spellings(key)
        if name in self._stored:
            return name
        return other if other in self._stored or (self._is_prefixed_otherwise and self._is_of_base(name)) else name

    def twins_of(self, key: str) -> list[str]:
        return self._ties.get(key, self._model.ties[key])

    def copies(self, loaded: Mapping[str, Step]) -> set[str]:
        """Keys that began as copies of another, such as an untied head, and have a name of their own to go under."""
        taken = {self.name_of(key) for key, step in loaded.items() if self._is_in_place(key, step)}
        return {
            key
            for key, step in loaded.items()
            if key in self._shapes and keeps_layout(step) and not self._is_in_place(key, step)
            if sources_of(step)[0].key in taken
        }

    def shrunken(self, weights: Exported) -> list[tuple[str, str]]:
        """The keys, with their names, whose exported shape is wrong, although that in the model is right."""
        return [
            (key, name)
            for key, name, entry in self._placed(weights)
            if key in weights.givers.get(name, ())
            and entry.shape != self._shapes[key] == self._model.entries[key].shape
        ]

    def leftovers(self, weights: Exported) -> list[str]:
        """The original's names that neither the model nor its class has, if any weight is written under a new name.

        The loader also knows former names, such as "gamma", so it might take one of these in place of the new weight.
        """
        if not self._has_new_weights(weights):
            return []
        known = {*weights.givers, *map(self.name_of, self._shapes)}
        return [name for name in weights.entries if name not in known]

    def problems(self, weights: Exported) -> list[str]:
        """Why `from_pretrained` would not give the model back. Where the model has untied weights, this follows it."""
        problems = self._untie(weights)
        kind = self._class_name
        for key in weights.added:
            if key not in self._shapes and not is_buffer(self._model, key):
                problems.append(f"a {kind} made from the model's configuration has no {key!r}; {remedy_for_added(key)}")
        exported = weights.keys
        for key, name, entry in self._placed(weights):
            if entry.shape != self._shapes[key]:
                problems.append(
                    f"{name!r} would be {list(entry.shape)}, and the model's configuration makes it "
                    f"{list(self._shapes[key])}; bring model.config up to date, and do not skip that key"
                )
            elif key in exported and weights.givers.get(name, set()).isdisjoint(self._model.ties[key]):
                problems.append(
                    f"the rules put {key!r} under another name, and a {kind} would load other values from {name!r}; "
                    "use model.save_pretrained, or export model.state_dict() to keep the original's configuration"
                )
        if self._has_new_weights(weights):
            problems += [
                f"{key!r} is skipped, and the original has no values under that name; do not skip it"
                for key, twins in self._ties.items()
                if key in self._model.entries
                if not any(twin in exported or self.name_of(twin) in weights.entries for twin in twins)
            ]
        return problems + self._removed_parts(weights)

    def config(self, weights: Exported) -> dict[str, Any]:
        """The original's own wording wherever the model agrees with it, since older libraries can read that too."""
        written, own = self._original.config or {}, _fields(self._config)
        before = {} if self._original_config is None else _fields(self._original_config)
        config = copy.deepcopy(written)
        if _essence(own) != _essence(before):
            config = json.loads(self._config.to_json_string())
            agreed = [name for name in written if name in config and own.get(name) == before.get(name)]
            config |= {name: copy.deepcopy(written[name]) for name in agreed}
        # A base model goes back under the original's head, and a user's subclass means nothing to other programs.
        if self._has_new_weights(weights) or not written or self._is_stock_with_head:
            config["architectures"] = [self._class_name]
        elif "architectures" in written:
            config["architectures"] = written["architectures"]
        return config

    def generation_config(self) -> dict[str, Any] | None:
        """The original's, with the model's settings. One that was made from a configuration alone has only defaults."""
        if (own := getattr(self._inner, "generation_config", None)) is None:
            return None
        written = self._original.read_json(GENERATION_CONFIG)
        defaults = _fields(type(own).from_model_config(self._original_config or self._config))
        fields, before = _essence(_fields(own)), written or {}
        chosen = {name for name, value in fields.items() if value != defaults.get(name)}
        if any(fields[name] == before.get(name) for name in chosen):
            # It began as the original's, so a setting that is back at its default was put back on purpose.
            chosen |= fields.keys() & before.keys()
        settings = {name: value for name, value in fields.items() if name in chosen and value != before.get(name)}
        if written is None and not settings:
            return None
        return (json.loads(own.to_json_string()) if written is None else written) | settings

    def _has_new_weights(self, weights: Exported) -> bool:
        return any(key in self._shapes for key in weights.added)

    def _build(self, config: Any) -> None:
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            built = type(self._inner)(copy.deepcopy(config))
        self._config, self._class_name = config, type(built).__name__
        self._is_stock_with_head = type(built).__module__.startswith("transformers.") and built.base_model is not built
        tensors = {self._prefix + key: tensor for key, tensor in built.state_dict(keep_vars=True).items()}
        self._shapes = {key: tuple(tensor.shape) for key, tensor in tensors.items()}
        ties: dict[int, list[str]] = {}
        for key, tensor in tensors.items():
            ties.setdefault(id(tensor), []).append(key)
        self._ties = {key: tie for tie in ties.values() for key in tie}

    def _spellings(self, key: str) -> tuple[str, str]:
        """The key as the model's own class would save it, and with the base model's prefix taken off or put on."""
        name, base = key.removeprefix(self._prefix), f"{self._inner.base_model_prefix}."
        other = name.removeprefix(base) if name.startswith(base) else base + name
        return name, name if self._prefix + other in self._shapes else other

    def _is_of_base(self, name: str) -> bool:
        return self._inner.base_model is self._inner or name.startswith(f"{self._inner.base_model_prefix}.")

    def _is_in_place(self, key: str, step: Step) -> bool:
        return [source.key for source in sources_of(step)] == [self.name_of(key)]

    def _placed(self, weights: Exported) -> Iterator[tuple[str, str, Values]]:
        """Each key that the loader would find in the export, with its name and values there."""
        for key in self._shapes:
            if isinstance(entry := weights.entries.get(name := self.name_of(key)), Values):
                yield key, name, entry

    def _removed_parts(self, weights: Exported) -> list[str]:
        """The loader would bring them back with the original's values. A pooler only adds an output."""
        entries = self._model.entries
        present = {_layer_of(key) for key in self._shapes if key in entries or self.name_of(key) in weights.givers}
        # Rules may have merged a weight that the original has under a former name, which only the loader knows.
        is_rebuilt = not weights.keys <= self._shapes.keys()
        removed: dict[str, None] = {}
        for key, twins in self._ties.items():
            if key in entries or any(self.name_of(twin) in weights.givers for twin in twins):
                continue
            if (layer := _layer_of(key)) and layer not in present:
                removed[f"the layer {layer!r}"] = None
            elif "pooler" not in key.split(".") and (self.name_of(key) in weights.entries or not is_rebuilt):
                removed[repr(key)] = None
        return [
            f"the model's configuration has {part}, and the model does not; bring model.config up to date, "
            "or export to a .safetensors file"
            for part in removed
        ]

    def _parted(self, weights: Exported) -> list[str]:
        """Keys that the configuration ties, and whose exported values differ."""
        firsts: dict[str, Values] = {}
        return [
            key
            for key, _, entry in self._placed(weights)
            if (first := firsts.setdefault(self._ties[key][0], entry)) is not entry and differ(first, entry)
        ]

    def _untie(self, weights: Exported) -> list[str]:
        if not self._parted(weights):
            return []
        untied = copy.deepcopy(self._config)
        for each in (untied, untied.get_text_config()):
            each.tie_word_embeddings = False
        if type(untied).from_dict(untied.to_dict()).tie_word_embeddings:
            # Such a class, as T5's is, always asks for the tie, and its loader decides by the values.
            return []
        # In a model with an encoder, that one flag may also untie other weights, or change how the output is scaled.
        if not getattr(untied, "is_encoder_decoder", False):
            self._build(untied)
        return [
            f"the model's configuration ties {key!r} to other weights, whose values differ; "
            "tie them again, or bring model.config up to date"
            for key in self._parted(weights)
        ]


def _transformers_models(model: LiveModel) -> list[tuple[Any, str]]:
    """The outermost ones, each with the prefix of its keys."""

    def search(module: Module, path: str) -> Iterator[tuple[Module, str]]:
        if is_instance(module, "transformers.modeling_utils", "PreTrainedModel"):
            yield module, model.clean_path(path)
        else:
            for name, child in module.named_children():
                yield from search(child, f"{path}{name}.")

    return [] if model.module is None else list(search(model.module, ""))


def remedy_for_added(key: str) -> str:
    if re.search(r"\.(lora_\w+|base_layer|modules_to_save)\.", key):
        return "export model.merge_and_unload(), or give an adapter's folder as like="
    return "export to a .safetensors file, which has no configuration, or leave it out with skip=[...]"


def _layer_of(key: str) -> str:
    """The outermost numbered module that has this key, if there is one."""
    return match[1] if (match := re.match(r"(.*?\.[0-9]+)\.", key)) else ""


def _fields(config: Any) -> dict[str, Any]:
    return json.loads(config.to_json_string(use_diff=False))


def _essence(fields: Any) -> Any:
    if not isinstance(fields, dict):
        return fields
    return {name: _essence(value) for name, value in fields.items() if name not in BOOKKEEPING}
