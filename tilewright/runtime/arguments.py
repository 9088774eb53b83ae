"""Sort a launch's arguments into what selects the compiled kernel and what is passed to it, by Triton's own rules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tilewright.runtime import frontend
from tilewright.runtime.errors import LaunchError

GPU_OPTIONS = frozenset({"num_warps", "num_stages", "num_ctas", "maxnreg", "debug", "sanitize_overflow"})
POINTER_TYPES = {
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float8_e4m3fn: "*fp8e4nv",
    torch.float8_e5m2: "*fp8e5",
    torch.bool: "*u1",
    torch.int8: "*i8",
    torch.int16: "*i16",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.uint8: "*u8",
    torch.uint16: "*u16",
    torch.uint32: "*u32",
    torch.uint64: "*u64",
}
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_MISSING = object()


class Binder:
    """Puts one kernel's arguments in the order of its parameters."""

    def __init__(self, kernel: frontend.Kernel) -> None:
        self.name = kernel.__name__
        self.parameters = frontend.parameters(kernel)
        self._defaults = [(p.name, p.default if p.has_default else _MISSING) for p in self.parameters]
        self._constant_positions = [i for i, p in enumerate(self.parameters) if p.is_constexpr]
        self._passed_positions = [i for i, p in enumerate(self.parameters) if not p.is_constexpr]

    def bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
        return [*args, *[keywords.get(name, default) for name, default in self._defaults[len(args) :]]]

    def check(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        if len(args) > len(self.parameters):
            raise LaunchError(f"{self.name} takes {len(self.parameters)} arguments, but was given {len(args)}")
        expected = dict(self._defaults[len(args) :])
        if unknown := sorted(keywords.keys() - expected.keys() - GPU_OPTIONS):
            raise LaunchError(f"{self.name} was given unknown or repeated arguments: {', '.join(unknown)}")
        if missing := [name for name, default in expected.items() if default is _MISSING and name not in keywords]:
            raise LaunchError(f"{self.name} is missing arguments: {', '.join(missing)}")

    def constants(self, values: Sequence[Any]) -> list[Any]:
        found = [values[position] for position in self._constant_positions]
        # 1, 1.0 and True are equal, but compile differently.
        return [*found, *map(type, found)]

    def passed(self, values: Sequence[Any]) -> list[Any]:
        return [values[position] for position in self._passed_positions]


def flatten(values: Sequence[Any], kinds: list[Any], slots: list[Any], tensors: list[torch.Tensor]) -> None:
    """Append a hashable kind for each value, and a slot for each that exists at run time. This runs in every launch."""
    for value in values:
        kind = type(value)
        if kind is int:
            kinds.append(1 if value == 1 else "i32" if -0x8000_0000 <= value <= 0x7FFF_FFFF else _wide_type(value))
            slots.append(value)
        elif kind in _PLAIN_TENSORS or isinstance(value, torch.Tensor):
            kinds.append(value.dtype)
            slots.append(_address(value))
            tensors.append(value)
        elif value is None:
            kinds.append(None)
        elif isinstance(value, tuple):
            kinds.append(kind)
            flatten(value, kinds, slots, tensors)
            kinds.append(")")
        elif isinstance(value, bool | float):
            kinds.append(kind)
            slots.append(value)
        elif value is not _MISSING:
            raise LaunchError(f"A kernel cannot take a {kind.__name__} at run time. Pass a tensor, number or tuple")


def _wide_type(value: int) -> str:
    if not -(2**63) <= value < 2**64:
        raise LaunchError(f"The kernel argument {value} does not fit in 64 bits")
    return "i64" if value < 2**63 else "u64"


def _address(tensor: torch.Tensor) -> int:
    try:
        # A wrapper without storage answers with its offset from address 0.
        address = tensor.data_ptr() if type(tensor) in _PLAIN_TENSORS or tensor.untyped_storage().data_ptr() else 0
    except RuntimeError:
        address = 0
    if not address and (tensor.numel() or tensor.layout != torch.strided):
        raise LaunchError(
            f"A kernel needs tensors with storage, but got a {type(tensor).__name__} on {tensor.device} "
            f"with layout {tensor.layout} that has none"
        )
    return address


@dataclass
class Specialization:
    """What Triton's front end needs, the `struct` format of the slots, and the slots that did not become constants."""

    signature: dict[str, Any] = field(default_factory=dict)
    constants: dict[tuple[int, ...], Any] = field(default_factory=dict)
    slot_codes: str = ""
    used_slots: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, binder: Binder, values: Sequence[Any]) -> Specialization:
        self = cls()
        for position, (parameter, value) in enumerate(zip(binder.parameters, values, strict=True)):
            self.signature[parameter.name] = self._describe(value, (position,), parameter)
        return self

    def _describe(self, value: Any, path: tuple[int, ...], parameter: frontend.Parameter) -> Any:
        if parameter.is_constexpr or value is None:
            self.constants[path] = value
            return "constexpr"
        if isinstance(value, tuple):
            parts = [self._describe(part, (*path, i), parameter) for i, part in enumerate(value)]
            return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
        if type(value) is int and value == 1 and parameter.specialized and not parameter.annotated_type:
            self.constants[path] = 1
            self.slot_codes += "q"
            return "constexpr"
        name = parameter.annotated_type or _type_name(value)
        self.used_slots.append(len(self.slot_codes))
        self.slot_codes += "d" if name[:2] in ("fp", "bf") else "Q" if name == "u64" else "q"
        return name

    def identity(self) -> str:
        return repr((self.signature, self.used_slots, {path: _stable(value) for path, value in self.constants.items()}))


def _type_name(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        if value.dtype not in POINTER_TYPES:
            raise LaunchError(f"Triton has no type for tensors of {value.dtype}")
        return POINTER_TYPES[value.dtype]
    if isinstance(value, bool | float):
        return "u1" if isinstance(value, bool) else "fp32"
    return "i32" if -(2**31) <= value < 2**31 else _wide_type(value)


def _stable(constant: Any) -> Any:
    """The constant, in a form whose repr is the same in every process and changes with a function's source."""
    if frontend.is_kernel(constant):
        return frontend.source_hash(constant)
    if isinstance(constant, tuple):
        return getattr(constant, "_fields", ()), [_stable(part) for part in constant]
    return constant
