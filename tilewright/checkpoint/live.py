"""The user's model, seen as keys and tensors."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from tilewright.checkpoint import interrupts
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.meta import derived_names
from tilewright.checkpoint.selection import Selection
from tilewright.checkpoint.tensors import identity
from tilewright.checkpoint.wrappers import KeyCleaner, refuse_fsdp1
from tilewright.tables.streaming import without_tables
from tilewright.tables.table import KeyedTable

Model = Module | Mapping[str, Any]
# A dict does not say which of its tensors are buffers. These are the ones of torch's norm layers.
_RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class LiveModel:
    """`entries` is the state dict, without wrappers in its keys. `raw_keys` leads back to the model's own spelling.

    A hash table is one entry, which is the module itself, under its path. Those entries are also in `tables`.
    `clean_key` takes the wrappers out of a key of the state dict, and `clean_path` out of a path through the modules.
    """

    def __init__(self, model: Model) -> None:
        self.module = model if isinstance(model, Module) else None
        self.entries: dict[str, Any] = {}
        self.raw_keys: dict[str, str] = {}
        if isinstance(model, Module):
            refuse_fsdp1(model)
            with interrupts.held():
                raw: Mapping[str, Any] = without_tables(lambda: model.state_dict(keep_vars=True))
            self.clean_path, self.clean_key = KeyCleaner(model).clean, KeyCleaner(model, of_state_dict=True).clean
        elif isinstance(model, Mapping):
            raw, self.clean_path, self.clean_key = model, _unchanged, _unchanged
        else:
            raise CheckpointError(f"The model must be a module or a dict of tensors, not a {type(model).__name__}")
        for raw_key, value in raw.items():
            if not isinstance(raw_key, str):
                raise CheckpointError(f"The model's keys must be strings, and {raw_key!r} is not")
            if self.module is None and not isinstance(value, Tensor):
                raise CheckpointError(f"{raw_key!r} in the model is a {type(value).__name__}, not a tensor")
            key = self.clean_key(raw_key)
            if key in self.entries:
                raise CheckpointError(f"{self.raw_keys[key]!r} and {raw_key!r} are one key without their wrappers")
            self.entries[key], self.raw_keys[key] = value, raw_key
        modules = prefixed_modules(self.module, remove_duplicate=False)
        self.tables = {self.clean_path(prefix)[:-1]: each for prefix, each in modules if isinstance(each, KeyedTable)}
        self.entries |= self.tables
        self._raw_metadata: Mapping[str, dict[str, Any]] = getattr(raw, "_metadata", {})

    @functools.cached_property
    def module_metadata(self) -> dict[str, dict[str, Any]]:
        """Each module's notes in `state_dict()`, such as its version. A wrapped module's replace its wrapper's."""
        if self.module is None:
            return dict(self._raw_metadata)
        prefixes = (prefix for prefix, _ in prefixed_modules(self.module, remove_duplicate=False))
        raw = self._raw_metadata
        return {self.clean_path(prefix)[:-1]: raw[prefix[:-1]] for prefix in prefixes if prefix[:-1] in raw}

    @functools.cached_property
    def made_by_hooks(self) -> set[str]:
        """Tensors of the state dict that are not the model's own memory, so only its code knows where they go."""
        own = {identity(tensor) for tensor in self.tensors().values()}
        return {key for key, value in self.entries.items() if is_plain_entry(key, value) and identity(value) not in own}

    @functools.cached_property
    def keys_by_object(self) -> dict[int, str]:
        return {id(value): key for key, value in self.entries.items()}

    def refuse_lazy(self, selection: Selection) -> None:
        for key, value in self.entries.items():
            if torch.nn.parameter.is_lazy(value) and key in selection:
                raise CheckpointError(f"{key!r} has no shape yet. Run the lazy module once first")

    def tensors(self) -> dict[str, Tensor]:
        """The model's own memory, with the buffers that a state dict leaves out."""
        if self.module is None:
            return self.entries
        named = itertools.chain(self.module.named_parameters(), self.module.named_buffers())
        return {self.clean_path(name): tensor for name, tensor in named}

    def rank_local_keys(self) -> set[str]:
        """Buffers and extra state, which each rank of a data-parallel run updates from its own batches."""
        if self.module is None:
            return {key for key in self.entries if key.rpartition(".")[2] in _RUNNING_STATISTICS}
        buffers = {self.clean_path(name) for name, _ in self.module.named_buffers(remove_duplicate=False)}
        own = {identity(buffer) for buffer in self.module.buffers()}
        return {
            key
            for key, value in self.entries.items()
            if key not in self.tables and (key in buffers or not is_plain_entry(key, value) or identity(value) in own)
        }

    def memory_of(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """The tensors that loading these keys fills. That of a table is its weight."""
        held = {key: self.tables[key].weight if key in self.tables else self.entries[key] for key in keys}
        return {key: value for key, value in held.items() if is_plain_entry(key, value)}

    def attributes(self) -> dict[str, Tensor]:
        """Tensors that modules keep without registering them, and do not compute anew."""
        return {
            self.clean_path(prefix + name): value
            for prefix, module in prefixed_modules(self.module)
            for name, value in vars(module).items()
            if isinstance(value, Tensor) and name not in derived_names(module)
        }

    def extra_state_owners(self) -> dict[str, Module]:
        return {
            self.clean_path(f"{prefix}_extra_state"): module
            for prefix, module in prefixed_modules(self.module)
            if type(module).set_extra_state is not Module.set_extra_state
        }

    @functools.cached_property
    def ties(self) -> dict[str, list[str]]:
        """For each key, all the keys of its tensor, in the model's order. Tied keys share one list."""
        by_identity: dict[object, list[str]] = {}
        ties = {}
        for key, value in self.entries.items():
            tie = identity(value) if is_plain_entry(key, value) else id(value) if key in self.tables else key
            ties[key] = by_identity.setdefault(tie, [])
            ties[key].append(key)
        return ties

    @functools.cached_property
    def _keys_by_identity(self) -> dict[object, list[str]]:
        keys: dict[object, list[str]] = {}
        for key, value in (self.entries | {key: table.weight for key, table in self.tables.items()}).items():
            if isinstance(value, Tensor):
                keys.setdefault(identity(value), []).append(key)
        return keys

    def parameter_keys(self, optimizer: Optimizer) -> list[list[list[str]]]:
        """The keys of each parameter of each group. A tied parameter has several."""
        keys = self._keys_by_identity
        for number, group in enumerate(optimizer.param_groups):
            for position, param in enumerate(group["params"]):
                if identity(param) not in keys:
                    raise CheckpointError(
                        f"Parameter {position} of group {number} of the {type(optimizer).__name__}, of shape "
                        f"{list(param.shape)}, is not in the model, so its state has no name. To include several "
                        "modules, put them in a torch.nn.ModuleDict"
                    )
        return [[keys[identity(param)] for param in group["params"]] for group in optimizer.param_groups]


def prefixed_modules(root: Module | None, remove_duplicate: bool = True) -> list[tuple[str, Module]]:
    """Each module with the prefix of its keys, which ends in a dot unless it is empty."""
    named = () if root is None else root.named_modules(remove_duplicate=remove_duplicate)
    return [(f"{name}." if name else "", module) for name, module in named]


def devices_of(model: object) -> Iterator[torch.device]:
    """Where a model's tensors lie. This takes anything, since ranks must meet even to report a wrong argument."""
    tensors: Iterable[object] = ()
    if isinstance(model, Module):
        tensors = itertools.chain(model.parameters(), model.buffers())
    elif isinstance(model, Mapping):
        tensors = model.values()
    return (tensor.device for tensor in tensors if isinstance(tensor, Tensor))


def is_plain_entry(key: str, value: object) -> bool:
    """A tensor of a fixed shape. A module's extra state may be anything, and change its shape."""
    return isinstance(value, Tensor) and key.rpartition(".")[2] != "_extra_state"


def _unchanged(key: str) -> str:
    return key
