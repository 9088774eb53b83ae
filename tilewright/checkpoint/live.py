"""The user's model and optimizers, seen as keys and tensors."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from tilewright.checkpoint.boxes import Box
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.meta import derived_names
from tilewright.tables.streaming import tables_left_out

if TYPE_CHECKING:
    from tilewright.tables.table import KeyedTable

Model = Module | Mapping[str, Any]
Optimizers = Optimizer | Sequence[Optimizer] | None

_MIXED_PRECISION = ("tilewright.nn.mixed_precision", "MixedPrecision")
# A wrapper's module and class, and the attribute that holds what it wraps. One that was never imported cannot be in
# use, and some are slow to import.
_WRAPPERS = (
    (*_MIXED_PRECISION, "module"),
    ("tilewright.nn.parallel", "BareReplica", "module"),
    ("torch.nn.parallel.distributed", "DistributedDataParallel", "module"),
    ("torch.nn.parallel.data_parallel", "DataParallel", "module"),
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    ("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "ActivationWrapper", "_checkpoint_wrapped_module"),
)


class LiveModel:
    """`entries` is the state dict, without wrappers in its keys. `raw_keys` leads back to the model's own spelling.

    A hash table is one entry, which is the module itself, under its path. Those entries are also in `tables`.
    """

    def __init__(self, model: Model) -> None:
        self.module = model if isinstance(model, Module) else None
        self.entries: dict[str, Any] = {}
        self.raw_keys: dict[str, str] = {}
        if isinstance(model, Module):
            _refuse_fsdp1(model)
            with tables_left_out():
                raw: Mapping[str, Any] = model.state_dict(keep_vars=True)
            self._clean, clean_key = _KeyCleaner(model).clean, _KeyCleaner(model, of_state_dict=True).clean
        elif isinstance(model, Mapping):
            raw, self._clean, clean_key = model, _unchanged, _unchanged
        else:
            raise CheckpointError(f"The model must be a module or a dict of tensors, not a {type(model).__name__}")
        for raw_key, value in raw.items():
            _check_entry(raw_key, value, tensors_only=self.module is None)
            key = clean_key(raw_key)
            if key in self.entries:
                raise CheckpointError(f"{self.raw_keys[key]!r} and {raw_key!r} are one key without their wrappers")
            self.entries[key], self.raw_keys[key] = value, raw_key
        named = () if self.module is None else self.module.named_modules(remove_duplicate=False)
        self.tables: dict[str, KeyedTable] = {
            self._clean(name and f"{name}.")[:-1]: module for name, module in named if is_table(module)
        }
        self.entries |= self.tables

    def tensors(self) -> dict[str, Tensor]:
        """The model's own memory, with the buffers that a state dict leaves out."""
        if self.module is None:
            return self.entries
        named = itertools.chain(self.module.named_parameters(), self.module.named_buffers())
        return {self._clean(name): tensor for name, tensor in named}

    def memory_of(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """The tensors that loading these keys fills. That of a table is its weight."""
        held = {key: self.tables[key].weight if key in self.tables else self.entries[key] for key in keys}
        return {key: value for key, value in held.items() if is_plain_entry(key, value)}

    def attributes(self) -> dict[str, Tensor]:
        """Tensors that modules keep without registering them, and do not compute anew."""
        return {
            self._clean(prefix + name): value
            for prefix, module in self._modules()
            for name, value in vars(module).items()
            if isinstance(value, Tensor) and name not in derived_names(module)
        }

    def extra_state_owners(self) -> dict[str, Module]:
        return {
            self._clean(f"{prefix}_extra_state"): module
            for prefix, module in self._modules()
            if type(module).set_extra_state is not Module.set_extra_state
        }

    def _modules(self) -> list[tuple[str, Module]]:
        """Each with the prefix of its keys."""
        named = () if self.module is None else self.module.named_modules()
        return [(name and f"{name}.", module) for name, module in named]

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


def optimizer_list(optimizers: Optimizers) -> list[Optimizer]:
    listed = [] if optimizers is None else list(optimizers) if isinstance(optimizers, list | tuple) else [optimizers]
    checked = []
    for each in listed:
        if not isinstance(each, Optimizer):
            raise CheckpointError(f"Expected an optimizer, not a {type(each).__name__}. Other objects go in `state`")
        if _is_instance(each, "torch.distributed.optim.zero_redundancy_optimizer", "ZeroRedundancyOptimizer"):
            raise CheckpointError("ZeroRedundancyOptimizer hides its state. Shard it with FSDP2's fully_shard instead")
        checked.append(each)
    return checked


def stateful_objects(state: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if state is not None and not isinstance(state, Mapping):
        raise CheckpointError(f"`state` must map names to objects, and is a {type(state).__name__}")
    for name, each in (state or {}).items():
        if not isinstance(name, str):
            raise CheckpointError(f"The names in `state` must be strings, and {name!r} is not")
        if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
            raise CheckpointError(
                f"state[{name!r}] is a {type(each).__name__}, which lacks state_dict() or load_state_dict(). "
                "Plain values go in `extra`"
            )
    return state or {}


def is_plain_entry(key: str, value: object) -> bool:
    """A tensor of a fixed shape. A module's extra state may be anything, and change its shape."""
    return isinstance(value, Tensor) and key.rpartition(".")[2] != "_extra_state"


def is_table(value: object) -> TypeGuard[KeyedTable]:
    return _is_instance(value, "tilewright.tables.table", "KeyedTable")


def check_dense(tensor: Tensor, name: str) -> None:
    local = local_tensor(tensor)
    if local.layout != torch.strided or local.is_quantized or local.is_nested or hasattr(local, "__tensor_flatten__"):
        raise CheckpointError(
            f"{name!r} is sparse, nested, quantized or a wrapper of other tensors, not a dense tensor"
        )


def identity(tensor: Tensor) -> object:
    """Equal for tied tensors, even after `state_dict()` has detached them."""
    if hasattr(tensor, "__tensor_flatten__") or tensor.layout != torch.strided or tensor.is_nested:
        return id(tensor)
    if tensor.is_meta or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj()


def is_distributed(tensor: object) -> bool:
    return _is_instance(tensor, "torch.distributed.tensor", "DTensor")


def local_tensor(tensor: Any) -> Tensor:
    """This rank's part of `tensor`, sharing its memory."""
    return tensor.detach().to_local() if is_distributed(tensor) else tensor.detach()


def local_box(tensor: Any, name: str) -> Box:
    """Where `local_tensor` lies in the whole."""
    if not is_distributed(tensor):
        return Box.whole(tensor.shape)
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    if any(placement.is_partial() for placement in tensor.placements):
        raise CheckpointError(f"{name!r} is a partial sum over ranks. Redistribute it first")
    if tensor.device_mesh.get_coordinate() is None:
        raise CheckpointError(f"This rank is outside the device mesh of {name!r}")
    size, start = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    local = local_tensor(tensor)
    if tuple(size) != local.shape and (local.numel() or all(size)):
        raise CheckpointError(f"This rank's shard of {name!r} is {list(local.shape)}; its placements say {list(size)}")
    return Box(tuple(start), tuple(size))


class _KeyCleaner:
    """Follows a key through the modules, so a child that merely has a wrapper's attribute as its name keeps it."""

    def __init__(self, root: Module, of_state_dict: bool = False) -> None:
        self._of_state_dict = of_state_dict
        self._reached: dict[str, tuple[Module | None, str]] = {"": (root, "")}
        self._wrappers = [(kind, inner) for module, name, inner in _WRAPPERS if (kind := _class_of(module, name))]

    def clean(self, key: str) -> str:
        cut = key.rfind(".") + 1
        return self._walk(key[:cut])[1] + key[cut:]

    def _walk(self, prefix: str) -> tuple[Module | None, str]:
        """The module at a prefix that ends in a dot, and the prefix without wrappers."""
        if prefix not in self._reached:
            cut = prefix.rfind(".", 0, -1) + 1
            self._reached[prefix] = self._step(*self._walk(prefix[:cut]), prefix[cut:-1])
        return self._reached[prefix]

    def _step(self, module: Module | None, cleaned: str, name: str) -> tuple[Module | None, str]:
        while inner := next((inner for kind, inner in self._wrappers if isinstance(module, kind)), None):
            # Some wrappers take their own name out of the state dict.
            is_hidden = self._of_state_dict and _is_instance(module, *_MIXED_PRECISION)
            module = getattr(module, inner)
            if name == inner and not is_hidden:
                return module, cleaned
        return None if module is None else module._modules.get(name), f"{cleaned}{name}."


def _unchanged(key: str) -> str:
    return key


def _check_entry(key: object, value: Any, tensors_only: bool) -> None:
    if not isinstance(key, str):
        raise CheckpointError(f"The model's keys must be strings, and {key!r} is not")
    if tensors_only and not isinstance(value, Tensor):
        raise CheckpointError(f"{key!r} in the model is a {type(value).__name__}, not a tensor")
    if torch.nn.parameter.is_lazy(value):
        raise CheckpointError(f"{key!r} has no shape yet. Run the lazy module once first")


def _refuse_fsdp1(model: Module) -> None:
    kind = _class_of("torch.distributed.fsdp", "FullyShardedDataParallel")
    if kind and any(isinstance(module, kind) for module in model.modules()):
        raise CheckpointError("FullyShardedDataParallel flattens its parameters. Use FSDP2's fully_shard instead")


def _class_of(module: str, name: str) -> type | None:
    return getattr(sys.modules.get(module), name, None)


def _is_instance(value: object, module: str, name: str) -> bool:
    kind = _class_of(module, name)
    return kind is not None and isinstance(value, kind)
