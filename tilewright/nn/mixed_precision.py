"""16-bit arithmetic on float32 weights."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

import torch

from tilewright.nn.conversion import convert_products
from tilewright.ops.checks import NARROW_DTYPES
from tilewright.ops.masters import Master


class MixedPrecision(torch.nn.Module):
    """Runs `module` in `dtype`, while its parameters and their gradients are float32.

    The module is changed in place: its 16-bit parameters are widened, and its linear and conv layers become ours.
    State dicts have the module's own keys.
    """

    def __init__(self, module: torch.nn.Module, dtype: torch.dtype = torch.bfloat16) -> None:
        super().__init__()
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"MixedPrecision wraps a module, not a {type(module).__name__}")
        if dtype not in NARROW_DTYPES:
            raise ValueError(f"dtype must be torch.bfloat16 or torch.float16, not {dtype}")
        for name, param in module.named_parameters():
            if param.dtype == torch.float64:
                raise ValueError(f"{name!r} is float64, which autocast leaves alone. Call float() on the model first")
        self.module = convert_products(module._apply(lambda x: x.float() if x.dtype in NARROW_DTYPES else x))
        self.compute_dtype = dtype
        self._masters: list[Master] = []
        self.register_state_dict_post_hook(_drop_own_name)
        self.register_load_state_dict_pre_hook(_add_own_name)
        self.register_load_state_dict_post_hook(_report_without_own_name)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_masters": []}

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("__"):
                raise
            return getattr(self.module, name)

    def forward(self, *args: Any, **keywords: Any) -> Any:
        with self.autocast():
            return self.module(*args, **keywords)

    def autocast(self) -> torch.autocast:
        """The region that `forward` runs in, for other methods of the module, such as `generate`."""
        if not torch.compiler.is_compiling():
            self._enrol()
        is_cuda = any(param.is_cuda for param in self.module.parameters())
        # With torch's cache of casts, two uses of one weight would add their gradients in 16 bits.
        return torch.autocast("cuda" if is_cuda else "cpu", self.compute_dtype, cache_enabled=False)

    def refresh(self) -> None:
        """Call this after writing to a weight through `.data`. Optimizer steps and other writes are noticed."""
        for master in self._masters:
            master.forget_copy()

    def extra_repr(self) -> str:
        return f"dtype={self.compute_dtype}"

    def _enrol(self) -> None:
        """In each call, since parameters can be replaced. FSDP2 does so in every pass, and must keep no copies."""
        modules = list(self.modules())
        is_sharded = any(hasattr(type(module), "reshard") for module in modules)
        params = [] if is_sharded else [param for module in modules for param in module._parameters.values()]
        self._masters = [Master.of(param) for param in params if type(param) is torch.nn.Parameter]


def _renamed(state: dict[str, Any], old: str, new: str) -> None:
    """Keeps the order, in which the wrapper's entries are the latest."""
    moved = [(new + key.removeprefix(old), state.pop(key)) for key in list(state) if key.startswith(old)]
    state.update(moved)


def _copy_metadata(state: dict[str, Any], old: str, new: str) -> None:
    """It has modules' versions and tells which shard a table is. Torch looks it up by a module's real path."""
    metadata = getattr(state, "_metadata", {})
    paths = {f"{name}." if name else "": entry for name, entry in metadata.items()}
    metadata.update({(new + key.removeprefix(old))[:-1]: entry for key, entry in paths.items() if key.startswith(old)})


def _drop_own_name(_: MixedPrecision, state: OrderedDict[str, Any], prefix: str, __: Any) -> None:
    _renamed(state, prefix + "module.", prefix)
    _copy_metadata(state, prefix + "module.", prefix)


def _add_own_name(wrapper: MixedPrecision, state: dict[str, Any], prefix: str, *_: Any) -> None:
    _renamed(state, prefix, prefix + "module.")
    if prefix + "module" not in getattr(state, "_metadata", ()):
        _copy_metadata(state, prefix, prefix + "module.")
    wrapper._loading_prefix = prefix  # type: ignore[assignment]


def _report_without_own_name(wrapper: MixedPrecision, incompatible: Any) -> None:
    wrapper.refresh()
    prefix = vars(wrapper).pop("_loading_prefix", "")
    for keys in incompatible:
        keys[:] = [key.replace(prefix + "module.", prefix, 1) if key.startswith(prefix) else key for key in keys]
