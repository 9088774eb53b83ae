"""A launch, kept without its tensors, in a form that another process can compile."""

from __future__ import annotations

import copy
import importlib
import io
import pickle
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewright.compiler import frontend
from tilewright.runtime.gpu import TensorStandIn
from tilewright.runtime.reach import reach_of

_ALIGNMENT = 16
# On AMD, Triton specialises for tensors that 32-bit offsets can cover.
_SMALL_STORAGE = 2**31 - 1


@dataclass(frozen=True)
class Record:
    kernel: frontend.Kernel
    grid: tuple[int, ...]
    arguments: dict[str, Any]
    options: dict[str, Any]

    @classmethod
    def of(
        cls, kernel: frontend.Kernel, grid: tuple[int, ...], args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Record:
        names = kernel.arg_names
        arguments = dict(zip(names, args, strict=False)) | {name: keywords[name] for name in names if name in keywords}
        options = {name: value for name, value in keywords.items() if name not in names}
        return cls(kernel, grid, {name: _without_tensors(value) for name, value in arguments.items()}, options)

    @property
    def name(self) -> str:
        return self.kernel.__name__

    @property
    def tile(self) -> str:
        """The constants named BLOCK..., then warps and stages."""
        blocks = "x".join(str(value) for name, value in self.arguments.items() if name.startswith("BLOCK"))
        stages = f" s{self.options['num_stages']}" if "num_stages" in self.options else ""
        return f"{blocks} w{self.options.get('num_warps', 4)}{stages}".strip()

    def has_dot(self) -> bool:
        return any(value is tl.dot for value in frontend.globals_named_by(self.kernel))

    def leaves(self) -> list[Any]:
        return _leaves(tuple(self.arguments.values()))

    def tensors(self) -> list[TensorStandIn]:
        bases = (leaf.base if isinstance(leaf, TensorDescriptor) else leaf for leaf in self.leaves())
        return [base for base in bases if isinstance(base, TensorStandIn)]

    def specialization(self) -> str:
        """Equal for launches that share a compiled kernel."""
        constant = {parameter.name for parameter in frontend.parameters(self.kernel) if parameter.is_constexpr}
        kinds = [value if name in constant else _kind(value) for name, value in self.arguments.items()]
        return repr((self.kernel, kinds, self.options))


def _leaves(value: Any) -> list[Any]:
    return [leaf for part in value for leaf in _leaves(part)] if isinstance(value, tuple) else [value]


def _kind(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_kind(part) for part in value]
    if isinstance(value, TensorDescriptor):
        return value.base.dtype, value.block_shape
    if isinstance(value, TensorStandIn):
        return value.dtype, value.address == 0, value.storage_bytes <= _SMALL_STORAGE
    if type(value) is int:
        return value == 1, value % _ALIGNMENT == 0, -(2**31) <= value < 2**31
    return type(value) if isinstance(value, bool | float) else value


def _without_tensors(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        largest = max(each.untyped_storage().nbytes() for each in (value, *reach_of(value)))
        return TensorStandIn(value.dtype, value.data_ptr() % _ALIGNMENT, largest)
    if isinstance(value, TensorDescriptor):
        value = copy.copy(value)
        value.base = _without_tensors(value.base)
    elif isinstance(value, tuple):
        parts = [_without_tensors(part) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    return value


def _find_kernel(module: str, name: str) -> frontend.Kernel:
    return getattr(importlib.import_module(module), name)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return (_find_kernel, (value.fn.__module__, value.__name__)) if frontend.is_kernel(value) else NotImplemented


def dumps(value: Any) -> bytes:
    """Pickle, with kernels stored by name."""
    _Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()
