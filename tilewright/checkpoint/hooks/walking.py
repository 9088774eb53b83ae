"""Takes a state dict through modules as `load_state_dict` does, with a say in what happens to each tensor."""

from __future__ import annotations

import contextlib
import inspect
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.checkpoint.live import prefixed_modules
from tilewright.checkpoint.wrappers import hides_its_name, is_wrappers_hook
from tilewright.runtime.torch_private import load_post_hooks, load_pre_hooks, non_persistent_names, set_load_pre_hooks
from tilewright.tables.streaming import without_tables
from tilewright.tables.table import KeyedTable

State = dict[str, Any]


class _Incompatible(NamedTuple):
    """What torch gives a load post-hook."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def has_loading_code(module: Module) -> bool:
    """Whether anything runs before its tensors are copied."""
    return _loader(module) is not Module._load_from_state_dict or bool(_own(load_pre_hooks(module)))


def is_plain_batch_norm(module: Module) -> bool:
    """All that its code does is to make up for a missing `num_batches_tracked`."""
    is_batch_norm = _loader(module) is torch.nn.BatchNorm1d._load_from_state_dict
    return is_batch_norm and not _own(load_pre_hooks(module))


def has_post_hooks(module: Module) -> bool:
    return bool(_own(load_post_hooks(module)))


def overrides_load_state_dict(module: Module) -> bool:
    """Only an override that can be told to tolerate missing keys counts."""
    if type(module).load_state_dict is Module.load_state_dict:
        return False
    try:
        inspect.signature(module.load_state_dict).bind({}, strict=False)
    except TypeError:
        return False
    return True


def children(module: Module, prefix: str) -> Iterator[tuple[str, Module]]:
    """Each with the prefix of its keys in a state dict. Hash tables are loaded apart."""
    is_hidden = hides_its_name(module)
    for name, child in list(module._modules.items()):
        if child is not None and not isinstance(child, KeyedTable):
            yield prefix if is_hidden else f"{prefix}{name}.", child


def descendants(module: Module, prefix: str) -> Iterator[tuple[str, Module]]:
    yield prefix, module
    for child_prefix, child in children(module, prefix):
        yield from descendants(child, child_prefix)


def own_tensors(module: Module) -> dict[str, Tensor]:
    """The module's parameters and persistent buffers, which torch copies into."""
    buffers = ((name, each) for name, each in module._buffers.items() if name not in non_persistent_names(module))
    return {name: each for name, each in (*module._parameters.items(), *buffers) if each is not None}


def run_post_hooks(model: Module, missing: list[str], unexpected: list[str]) -> None:
    for module in reversed(list(model.modules())):
        for hook in list(load_post_hooks(module).values()):
            hook(module, _Incompatible(missing, unexpected))


def mute_wrappers_post_hooks(model: Module) -> None:
    """For a sandbox. FSDP2 would keep what it sees of the parameters."""
    for module in model.modules():
        hooks = load_post_hooks(module)
        for number in [number for number, hook in hooks.items() if is_wrappers_hook(hook)]:
            del hooks[number]


@dataclass
class Walk:
    """`before_copy` is called for each module after its own code, just before torch copies the tensors of `state`."""

    metadata_of: Callable[[str, Module], dict[str, Any]]
    before_copy: Callable[[Module, State, str], None]
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    def through(self, module: Module, prefix: str, state: State) -> None:
        """Runs no post-hooks. Torch's own walk would, and takes time quadratic in the children of a module."""
        with _copying_in_place():
            self._visit(module, prefix, state)

    def through_override(self, model: Module, state: State) -> None:
        """By way of the model's own `load_state_dict`, post-hooks included."""
        with _copying_in_place(), contextlib.ExitStack() as stack:
            for module in model.modules():
                stack.enter_context(self._watching(module))
            state = OrderedDict(state)
            modules = prefixed_modules(model, remove_duplicate=False)
            state._metadata = {prefix[:-1]: self.metadata_of(prefix, each) for prefix, each in modules}  # type: ignore[attr-defined]
            without_tables(lambda: model.load_state_dict(state, strict=False))

    def _visit(self, module: Module, prefix: str, state: State) -> None:
        arguments = state, prefix, self.metadata_of(prefix, module), True, self.missing, self.unexpected, self.errors
        if hides_its_name(module):
            for hook in _own(load_pre_hooks(module)):
                hook(*arguments)
        else:
            with self._watching(module):
                module._load_from_state_dict(*arguments)
        by_child: defaultdict[str, State] = defaultdict(dict)
        for key, value in state.items():
            by_child[key[: key.find(".", len(prefix)) + 1]][key] = value
        for child_prefix, child in children(module, prefix):
            self._visit(child, child_prefix, state if child_prefix == prefix else by_child[child_prefix])

    @contextlib.contextmanager
    def _watching(self, module: Module) -> Iterator[None]:
        """Pre-hooks run after whatever a subclass does first, so the last of them sees what torch will copy."""
        hooks = load_pre_hooks(module)

        def run_all(state: State, prefix: str, *rest: Any) -> None:
            for hook in list(hooks.values()):
                hook(state, prefix, *rest)
            self.missing, self.unexpected = rest[2:4]
            self.before_copy(module, state, prefix)

        set_load_pre_hooks(module, {0: run_all})
        try:
            yield
        finally:
            set_load_pre_hooks(module, hooks)


def _loader(module: Module) -> object:
    return vars(module).get("_load_from_state_dict", type(module)._load_from_state_dict)


def _own(hooks: dict[int, Callable[..., Any]]) -> Iterable[Callable[..., Any]]:
    return [hook for hook in hooks.values() if not is_wrappers_hook(hook)]


@contextlib.contextmanager
def _copying_in_place() -> Iterator[None]:
    swaps = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(False)
    try:
        yield
    finally:
        torch.__future__.set_swap_module_params_on_conversion(swaps)
