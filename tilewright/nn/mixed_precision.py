"""16-bit arithmetic on float32 weights."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, SupportsIndex

import torch

from tilewright.nn import widening
from tilewright.nn.conversion import convert_products
from tilewright.nn.conversion.reverting import original_class
from tilewright.ops.checks import NARROW_DTYPES
from tilewright.ops.library import between_graphs

_FOUND_BY_CLASS = ("transformers.modeling_utils.PreTrainedModel", "peft.peft_model.PeftModel")


class MixedPrecision(torch.nn.Module):
    """Runs `module` in `dtype`, while the parameters that train and their gradients are float32.

    The module is changed in place: its 16-bit parameters are widened unless they are frozen, and its linear and conv
    layers become ours. State dicts have the module's own keys.
    """

    _left_narrow: Sequence[widening.Place] = ()
    _loading_prefix: str

    def __new__(cls, module: Any = None, *args: Any, **keywords: Any) -> Any:
        is_hugging_faces = any(f"{each.__module__}.{each.__name__}" in _FOUND_BY_CLASS for each in type(module).__mro__)
        if cls is MixedPrecision and is_hugging_faces:
            own: Any = original_class(type(module.module if isinstance(module, _Alias) else module))
            return object.__new__(_alias_class(own))
        return super().__new__(cls)

    def __init__(self, module: torch.nn.Module, dtype: torch.dtype = torch.bfloat16) -> None:
        super().__init__()
        self.module, self.compute_dtype = _prepared(module, dtype), dtype
        self._left_narrow = widening.left_narrow(module)
        self.register_state_dict_pre_hook(_widen_before_saving)
        self.register_state_dict_post_hook(_drop_own_name)
        self.register_load_state_dict_pre_hook(_add_own_name)
        self.register_load_state_dict_post_hook(_report_without_own_name)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("__"):
                raise
            return getattr(self.module, name)

    def forward(self, *args: Any, **keywords: Any) -> Any:
        return self._run(self.module, *args, **keywords)

    def _run(self, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        with self.autocast():
            try:
                return function(*args, **keywords)
            except RuntimeError as error:
                widening.explain_mixed_dtypes(error, self._left_narrow, self.compute_dtype)
                raise

    def autocast(self) -> torch.autocast:
        """The region that `forward` runs in, for other methods of the module, such as `generate`."""
        self._widen_unfrozen()
        widening.refuse_unfrozen_shards(self._left_narrow)
        is_cuda = any(param.is_cuda for param in self.module.parameters())
        # With torch's cache of casts, two uses of one weight would add their gradients in 16 bits.
        return torch.autocast("cuda" if is_cuda else "cpu", self.compute_dtype, cache_enabled=False)

    def named_modules(self, *args: Any, **keywords: Any) -> Iterator[tuple[str, torch.nn.Module]]:
        """DDP, FSDP and optimizers find the parameters through this, and must not bind to ones about to be widened."""
        self._widen_unfrozen()
        return super().named_modules(*args, **keywords)

    def extra_repr(self) -> str:
        return f"dtype={self.compute_dtype}"

    def _widen_unfrozen(self) -> None:
        """Parameters can be unfrozen or added at any time, and nothing announces it."""
        if layers := widening.layers_to_widen(self.module):
            _widen(self, layers)


def _prepared(module: torch.nn.Module, dtype: torch.dtype) -> torch.nn.Module:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"MixedPrecision wraps a module, not a {type(module).__name__}")
    if dtype not in NARROW_DTYPES:
        raise ValueError(f"dtype must be torch.bfloat16 or torch.float16, not {dtype}")
    for name, param in module.named_parameters():
        if param.dtype == torch.float64:
            raise ValueError(f"{name!r} is float64, which autocast leaves alone. Call float() on the model first")
    widening.widen(module, list(module.modules()))
    widening.adapt_frozen_norms(module)
    return convert_products(module)


class _Alias(MixedPrecision):
    """Trainer and peft recognise a model by its class, and find its layers by their paths.

    So this wrapper is an instance of the model's class, and shares the model's attributes in place of holding it.
    """

    __slots__ = ("_left_narrow", "compute_dtype", "module")

    def __init__(self, module: torch.nn.Module, dtype: torch.dtype = torch.bfloat16) -> None:
        module = _prepared(module.module if isinstance(module, _Alias) else module, dtype)
        own = {"__dict__": vars(module), "module": module, "compute_dtype": dtype}
        for name, value in (own | {"_left_narrow": widening.left_narrow(module)}).items():
            object.__setattr__(self, name, value)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return MixedPrecision, (self.module, self.compute_dtype)

    def generate(self, *args: Any, **keywords: Any) -> Any:
        return self._run(super().generate, *args, **keywords)  # type: ignore[misc]

    def state_dict(self, *args: Any, **keywords: Any) -> Any:
        self._widen_unfrozen()
        return super().state_dict(*args, **keywords)

    def load_state_dict(self, *args: Any, **keywords: Any) -> Any:
        self._widen_unfrozen()
        return super().load_state_dict(*args, **keywords)


@functools.cache
def _alias_class(cls: Any) -> type:
    # Trainer and `generate` read the signature, and transformers reads the source of the class's module.
    @functools.wraps(cls.forward)
    def forward(self: _Alias, *args: Any, **keywords: Any) -> Any:
        return self._run(type(self.module).forward, self, *args, **keywords)

    members = {
        "forward": forward,
        "from_pretrained": cls.from_pretrained,
        "__module__": cls.__module__,
        "__slots__": (),
    }
    return type(cls.__name__, (_Alias, cls), members)


@between_graphs
def _widen(wrapper: MixedPrecision, layers: list[torch.nn.Module]) -> None:
    widening.widen(wrapper.module, layers)
    wrapper._left_narrow = widening.left_narrow(wrapper.module)


def _renamed(state: dict[str, Any], old: str, new: str) -> None:
    """Keeps the order, in which the wrapper's entries are the latest."""
    moved = [(new + key.removeprefix(old), state.pop(key)) for key in list(state) if key.startswith(old)]
    state.update(moved)


def _copy_metadata(state: dict[str, Any], old: str, new: str) -> None:
    """It has modules' versions. Torch looks it up by a module's real path."""
    metadata = getattr(state, "_metadata", {})
    paths = {f"{name}." if name else "": entry for name, entry in metadata.items()}
    metadata.update({(new + key.removeprefix(old))[:-1]: entry for key, entry in paths.items() if key.startswith(old)})


def _widen_before_saving(wrapper: MixedPrecision, *_: Any) -> None:
    wrapper._widen_unfrozen()


def _drop_own_name(_: MixedPrecision, state: OrderedDict[str, Any], prefix: str, __: Any) -> None:
    _renamed(state, prefix + "module.", prefix)
    _copy_metadata(state, prefix + "module.", prefix)


def _add_own_name(wrapper: MixedPrecision, state: dict[str, Any], prefix: str, *_: Any) -> None:
    wrapper._widen_unfrozen()
    _renamed(state, prefix, prefix + "module.")
    if prefix + "module" not in getattr(state, "_metadata", ()):
        _copy_metadata(state, prefix, prefix + "module.")
    wrapper._loading_prefix = prefix


def _report_without_own_name(wrapper: MixedPrecision, incompatible: Any) -> None:
    prefix = vars(wrapper).pop("_loading_prefix", "")
    for keys in incompatible:
        keys[:] = [key.replace(prefix + "module.", prefix, 1) if key.startswith(prefix) else key for key in keys]
