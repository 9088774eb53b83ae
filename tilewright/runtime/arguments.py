"""Sort a launch's arguments into what selects the compiled kernel and what is passed to it, by Triton's own rules."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewright.common.errors import LaunchError
from tilewright.compiler import frontend
from tilewright.runtime.spec import Scalar, Spec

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
_TENSORS = (Spec, torch.Tensor)
_MISSING = object()
# A tensor without storage answers with its offset from address 0. Memory is seldom mapped this low.
SUSPECT_ADDRESSES = 2**40
# Each fills a slot of 8 bytes, and `struct` refuses a value that is out of its type's range.
_INTEGER_CODES = {"i8": "b7x", "i16": "h6x", "i32": "i4x", "i64": "q", "u1": "?7x", "i1": "?7x"}
_INTEGER_CODES |= {"u8": "B7x", "u16": "H6x", "u32": "I4x", "u64": "Q"}


class Binder:
    """Puts one kernel's arguments in the order of its parameters."""

    def __init__(self, kernel: frontend.Kernel) -> None:
        self.kernel = kernel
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
        return [
            value if type(value := values[position]) is int else _exact(value) for position in self._constant_positions
        ]

    def passed(self, values: Sequence[Any]) -> list[Any]:
        return [values[position] for position in self._passed_positions]


def _exact(constant: Any) -> Any:
    """A key that keeps 1, 1.0 and True apart, and 0.0 from -0.0, and that makes NaN equal to itself."""
    kind = type(constant)
    if kind is float:
        return kind, constant.hex()
    if kind is tl.constexpr:
        return _exact(constant.value)
    if isinstance(constant, tuple):
        return kind, *map(_exact, constant)
    if kind.__hash__ is None:
        raise LaunchError(
            f"A kernel cannot take a {kind.__name__} as a constant. Pass a hashable value, such as a tuple"
        )
    return kind, constant


def _is_constant(value: Any) -> bool:
    """Whether Triton compiles it in, even for a parameter that is not a constexpr."""
    return isinstance(value, tl.constexpr) or frontend.is_kernel(value)


def rebuilt(value: Any, change: Callable[[Any], Any]) -> Any:
    """The same nest of tuples and lists, with each leaf changed."""
    if not isinstance(value, (tuple, list)):
        return change(value)
    parts = [rebuilt(part, change) for part in value]
    return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)


def flatten(values: Sequence[Any], kinds: list[Any], slots: list[Any]) -> None:
    """Append a hashable kind for each value, and to `slots` each value that exists at run time."""
    for value in values:
        kind = type(value)
        if kind is int:
            kinds.append(1 if value == 1 else "i32" if 0 <= value < 2**31 else _type_name(value))
            slots.append(value)
        elif isinstance(value, _TENSORS):
            kinds.append(value.dtype)
            slots.append(value)
        elif kind is Scalar:
            kinds.append(value.kind)
            slots.append(value)
        elif value is None:
            kinds.append(None)
        elif isinstance(value, tuple):
            kinds.append(kind)
            flatten(value, kinds, slots)
            kinds.append(")")
        elif isinstance(value, bool | float):
            kinds.append(kind)
            slots.append(value)
        elif isinstance(value, TensorDescriptor):
            kinds.append((kind, *value.block_shape))
            flatten(descriptor_parts(value), kinds, slots)
        elif _is_constant(value):
            kinds.append(_exact(value))
        elif value is not _MISSING:
            name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
            raise LaunchError(f"A kernel cannot take a {name}. Pass a tensor, a Python number, a tuple or None")


def descriptor_parts(descriptor: TensorDescriptor) -> list[Any]:
    """What the kernel receives once its descriptors are rewritten as pointers."""
    flags = [descriptor.padding == "nan"]
    if hasattr(descriptor, "round_f32_to_tf32"):
        flags.append(descriptor.round_f32_to_tf32)
    extents = [*descriptor.shape, *descriptor.strides]
    return [descriptor.base, *extents, *flags, *extents]


def address_of(tensor: torch.Tensor) -> int:
    try:
        address = tensor.data_ptr()
        if address < SUSPECT_ADDRESSES and not tensor.untyped_storage().data_ptr():
            address = 0
    except RuntimeError:
        address = 0
    if not address and (tensor.numel() or tensor.layout != torch.strided):
        raise LaunchError(
            f"A kernel needs tensors with storage, but got a {type(tensor).__name__} on {tensor.device} "
            f"with layout {tensor.layout} that has none"
        )
    return address


@dataclass(frozen=True)
class Slot:
    parameter: str
    type: str

    @functools.cached_property
    def code(self) -> str:
        """Its `struct` format."""
        return "d" if self.type[:2] in ("fp", "bf") else _INTEGER_CODES.get(self.type, "Q")

    def refusal(self, value: Any) -> LaunchError:
        given = "a tensor" if isinstance(value, _TENSORS) else repr(value)
        return LaunchError(f"The kernel parameter {self.parameter} is declared as {self.type}, but was given {given}")


@dataclass
class Specialization:
    """What Triton's front end needs, how to pack the slots, and the slots that did not become constants."""

    signature: dict[str, Any] = field(default_factory=dict)
    constants: dict[tuple[int, ...], Any] = field(default_factory=dict)
    slots: list[Slot] = field(default_factory=list)
    used_slots: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, binder: Binder, values: Sequence[Any]) -> Specialization:
        self = cls()
        for position, (parameter, value) in enumerate(zip(binder.parameters, values, strict=True)):
            self.signature[parameter.name] = self._describe(value, (position,), parameter)
        return self

    def _describe(self, value: Any, path: tuple[int, ...], parameter: frontend.Parameter) -> Any:
        if parameter.is_constexpr or value is None or _is_constant(value):
            self.constants[path] = value.value if isinstance(value, tl.constexpr) else value
            return "constexpr"
        if isinstance(value, tuple):
            parts = [self._describe(part, (*path, i), parameter) for i, part in enumerate(value)]
            return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
        if isinstance(value, TensorDescriptor):
            for part in descriptor_parts(value):
                self.used_slots.append(len(self.slots))
                self.slots.append(Slot(parameter.name, "i64" if type(part) is int else _type_name(part)))
            return f"tensordesc<{_type_name(value.base)[1:]}{list(value.block_shape)}>"
        if type(value) is int and value == 1 and parameter.specialized and not parameter.annotated_type:
            self.constants[path] = 1
            self.slots.append(Slot(parameter.name, "i32"))
            return "constexpr"
        if isinstance(value, Scalar) and not parameter.annotated_type:
            raise LaunchError(f"The kernel parameter {parameter.name} is given a Scalar, and so must declare its type")
        slot = Slot(parameter.name, parameter.annotated_type or _type_name(value))
        if isinstance(value, _TENSORS) and not slot.type.startswith("*"):
            raise slot.refusal(value)
        self.used_slots.append(len(self.slots))
        self.slots.append(slot)
        return slot.type

    def identity(self) -> str:
        constants = {path: frontend.fingerprint(value) for path, value in self.constants.items()}
        return repr((self.signature, self.used_slots, constants))


def _type_name(value: Any) -> str:
    if isinstance(value, _TENSORS):
        if value.dtype not in POINTER_TYPES:
            raise LaunchError(f"Triton has no type for tensors of {value.dtype}")
        return POINTER_TYPES[value.dtype]
    if isinstance(value, bool | float):
        return "u1" if isinstance(value, bool) else "fp32"
    if not -(2**63) <= value < 2**64:
        raise LaunchError(f"The kernel argument {value} does not fit in 64 bits")
    return "i32" if -(2**31) <= value < 2**31 else "i64" if value < 2**63 else "u64"
