"""Tools find batch norms by torch's class, which a fused or sparse one lacks. They may adjust it, but not swap it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from tilewright.runtime.torch_private import BatchNormBase, NormBase

_HANDLE = "statistics"
_TENSORS = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
_SHARED = (*_TENSORS, "num_features", "eps", "momentum", "affine", "track_running_stats", "training")


class Handle(BatchNormBase):
    """A child with no keys of its own, whose attributes are its parent's.

    Without it, `update_bn` and `convert_sync_batchnorm` would pass over the parent and say nothing.
    """

    def __init__(self, layer: Module) -> None:
        Module.__init__(self)
        del vars(self)["training"]
        vars(self)["_layer"] = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name) if name in _SHARED else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SHARED:
            setattr(self._layer, name, value)
        else:
            super().__setattr__(name, value)

    def parameters(self, recurse: bool = True) -> Iterator[torch.nn.Parameter]:
        """Code that freezes a norm gets them. Code that visits each owner, with `recurse=False`, does not."""
        return self._layer.parameters() if recurse else iter(())

    def extra_repr(self) -> str:
        return ""

    _load_from_state_dict = Module._load_from_state_dict


class NormWithHandle(NormBase):
    """Has the state of torch's batch norm, and is not an instance of it."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if _HANDLE not in self._modules:
            self._modules[_HANDLE] = Handle(self)

    def __setattr__(self, name: str, value: Any) -> None:
        self._refuse_replacement(name, value)
        super().__setattr__(name, value)

    def add_module(self, name: str, module: Module | None) -> None:
        self._refuse_replacement(name, module)
        super().add_module(name, module)

    def __repr__(self) -> str:
        if list(self._modules) != [_HANDLE]:
            return super().__repr__()
        return f"{type(self).__name__}({self.extra_repr()})"

    def _lost_in_torchs_layer(self) -> str:
        return f"has no activation={self.activation!r}"

    def _refuse_replacement(self, name: str, value: Any) -> None:
        if name == _HANDLE and not isinstance(value, Handle):
            raise TypeError(
                f"This {type(self).__name__} cannot be replaced by a {type(value).__name__}, which "
                f"{self._lost_in_torchs_layer()}. Use tw.nn.sparse.SyncBatchNorm.convert_sync_batchnorm for "
                "statistics over several ranks; it converts dense layers too. Otherwise, build the model with a "
                "plain batch norm and the activation after it"
            )
