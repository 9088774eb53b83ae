"""Modules that wrap a model, such as DDP. They are recognised without being imported, and kept out of its keys."""

from __future__ import annotations

import sys

from torch.nn import Module

from tilewright.checkpoint.errors import CheckpointError
from tilewright.runtime.torch_private import ACTIVATION_WRAPPER, COMPILED_WRAPPER

_MIXED_PRECISION = ("tilewright.nn.mixed_precision", "MixedPrecision")
# A wrapper's module and class, and the attribute that holds what it wraps. One that was never imported cannot be in
# use, and some are slow to import.
_WRAPPERS = (
    (*_MIXED_PRECISION, "module"),
    ("tilewright.nn.parallel", "BareReplica", "module"),
    ("torch.nn.parallel.distributed", "DistributedDataParallel", "module"),
    ("torch.nn.parallel.data_parallel", "DataParallel", "module"),
    (*COMPILED_WRAPPER, "_orig_mod"),
    (*ACTIVATION_WRAPPER, "_checkpoint_wrapped_module"),
)
WRAPPER_NAMES = frozenset(inner for _, _, inner in _WRAPPERS)


class KeyCleaner:
    """Follows a key through the modules, so a child that merely has a wrapper's attribute as its name keeps it."""

    def __init__(self, root: Module, of_state_dict: bool = False) -> None:
        self._of_state_dict = of_state_dict
        self._reached: dict[str, tuple[Module | None, str]] = {"": (root, "")}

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
        while inner := _wrapped_name(module):
            # Some wrappers take their own name out of the state dict.
            is_hidden = self._of_state_dict and is_instance(module, *_MIXED_PRECISION)
            module = getattr(module, inner)
            if name == inner and not is_hidden:
                return module, cleaned
        return module._modules[name] if module is not None and name in module._modules else None, f"{cleaned}{name}."


def spelled(module: Module | None, key: str) -> str:
    """`key` as the state dict of `module` would have it, with the names of its wrappers."""
    spelling = []
    for name in key.split("."):
        while module is not None and (inner := _wrapped_name(module)):
            spelling += [] if hides_its_name(module) else [inner]
            module = getattr(module, inner)
        spelling.append(name)
        module = module._modules[name] if module is not None and name in module._modules else None
    return ".".join(spelling)


def hides_its_name(module: Module) -> bool:
    """Whether this is a wrapper whose state dict has the keys of what it wraps."""
    return is_instance(module, *_MIXED_PRECISION) or is_instance(module, *ACTIVATION_WRAPPER)


def is_wrappers_hook(hook: object) -> bool:
    """Whether this load hook only does the bookkeeping of a wrapper, of FSDP2 or of a table."""
    homes = ("torch.distributed.", "tilewright.tables.", _MIXED_PRECISION[0])
    return (getattr(hook, "__module__", None) or "").startswith(homes)


def _wrapped_name(module: Module | None) -> str | None:
    return next((inner for home, name, inner in _WRAPPERS if is_instance(module, home, name)), None)


def refuse_fsdp1(model: Module) -> None:
    if any(is_instance(module, "torch.distributed.fsdp", "FullyShardedDataParallel") for module in model.modules()):
        raise CheckpointError("FullyShardedDataParallel flattens its parameters. Use FSDP2's fully_shard instead")


def is_instance(value: object, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)
