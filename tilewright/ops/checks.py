"""Argument checks and casts that the public functions share. Dynamo traces through all of them."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch

from tilewright.kernels.shared.activations import ACTIVATIONS

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
NARROW_DTYPES = (torch.bfloat16, torch.float16)
ACTIVATION_NAMES = tuple(ACTIVATIONS)


def check_floats(function: str, **tensors: torch.Tensor | None) -> None:
    """The tensors are dense, of one float dtype and on one device. Only `bias`, `residual` and `weight` may be None."""
    first_name = ""
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            if tensor is None and first_name and name in ("bias", "residual", "weight"):
                continue
            raise TypeError(f"{function}: {name} must be a Tensor, not {type(tensor).__name__}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise NotImplementedError(f"{function}: {name} must be a dense tensor, not a sparse or nested one")
        if not first_name:
            first_name, first, dtype, device = name, tensor, tensor.dtype, tensor.device
            if dtype not in FLOAT_DTYPES:
                raise NotImplementedError(
                    f"{function}: {name} must be float32, bfloat16, float16 or float64, not {dtype}"
                )
        elif tensor.dtype != dtype:
            raise RuntimeError(
                f"{function}: {first_name} and {name} must have the same dtype, not {dtype} and {tensor.dtype}"
            )
        elif tensor.device != device:
            raise device_mismatch(function, first_name, first, name, tensor)


def check_beside(function: str, name: str, tensor: Any, first_name: str, first: torch.Tensor) -> None:
    """`tensor` is a float tensor on the device of `first`. Their dtypes may differ."""
    check_floats(function, **{name: tensor})
    if tensor.device != first.device:
        raise device_mismatch(function, first_name, first, name, tensor)


def device_mismatch(function: str, first_name: str, first: torch.Tensor, name: str, tensor: torch.Tensor) -> Exception:
    return RuntimeError(
        f"{function}: expected all tensors to be on the same device, "
        f"but {first_name} is on {first.device} and {name} is on {tensor.device}"
    )


def check_activation(function: str, activation: str | None) -> None:
    if activation is not None and activation not in ACTIVATION_NAMES:
        raise ValueError(f"{function}: unknown activation {activation!r}. Use one of: {', '.join(ACTIVATION_NAMES)}")


def is_integer(value: Any) -> bool:
    # In this order, because Dynamo in torch 2.11 cannot trace `hasattr` on a symbolic number.
    return isinstance(value, int) or hasattr(value, "__index__")


def as_int(value: Any) -> Any:
    """A NumPy integer could overflow in our arithmetic. A symbolic one stays symbolic."""
    return value if isinstance(value, int | torch.SymInt) else operator.index(value)


def as_float(function: str, name: str, value: Any) -> float:
    if isinstance(value, float):
        return value
    if not isinstance(value, Real | torch.SymFloat | torch.SymInt | torch.Tensor):
        raise TypeError(f"{function}: {name} must be a float, not {type(value).__name__}")
    return float(value)


def for_each_axis(function: str, name: str, value: int | Sequence[int], axes: int) -> list[int]:
    """From one number for all the axes of an image or a volume, or one for each."""
    values = list(value) if isinstance(value, Sequence) else [value]
    are_integers = all(is_integer(each) for each in values)
    if not are_integers or len(values) not in (1, axes):
        wanted = ("one int", "an int or a pair of ints", "an int or three ints")[axes - 1]
        raise (RuntimeError if are_integers else TypeError)(f"{function}: {name} must be {wanted}, but got {value!r}")
    return [as_int(each) for each in values] * (axes // len(values))


def pair(function: str, name: str, value: int | Sequence[int]) -> list[int]:
    return for_each_axis(function, name, value, 2)


def autocast_dtype(tensor: Any) -> torch.dtype | None:
    """The dtype of the autocast region that covers this tensor's device, if any."""
    if not isinstance(tensor, torch.Tensor):
        return None
    device = "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) and not tensor.is_meta else None


def autocast(tensor: Any, dtype: torch.dtype | None) -> Any:
    """Cast as autocast does, which leaves float64 and anything that is not a float tensor alone."""
    if dtype is None or not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point():
        return tensor
    return tensor if tensor.dtype == torch.float64 else tensor.to(dtype)


def widened_on_gpu(tensor: torch.Tensor) -> torch.Tensor:
    """For an operator that autocast runs in float32 on a GPU, and leaves alone on a CPU."""
    return autocast(tensor, torch.float32) if tensor.is_cuda and autocast_dtype(tensor) is not None else tensor
