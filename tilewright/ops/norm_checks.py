"""The dtypes and arguments that layer, RMS and group norms accept."""

from __future__ import annotations

from numbers import Real
from typing import Any

import torch

from tilewright.ops.checks import NARROW_DTYPES, autocast_dtype, check_floats, device_mismatch

# Autocast widens norms on a GPU, and leaves them alone on a CPU. Older versions have no rule for `rms_norm`.
_WIDENED = tuple(
    name
    for name in ("layer_norm", "rms_norm", "group_norm")
    if getattr(torch.ops.aten, name).default.has_kernel_for_dispatch_key(torch.DispatchKey.AutocastCUDA)
)


def is_widened(function: str, input: torch.Tensor) -> bool:
    return input.is_cuda and function in _WIDENED and autocast_dtype(input) is not None


def check_companion(function: str, name: str, tensor: Any, input: torch.Tensor) -> None:
    """A float tensor on the input's device, whose dtype may be another."""
    check_floats(function, **{name: tensor})
    if tensor.device != input.device:
        raise device_mismatch(function, "input", input, name, tensor)


def result_dtype(
    function: str, input: torch.Tensor, dtype: torch.dtype, weight: torch.Tensor | None, bias: torch.Tensor | None
) -> torch.dtype:
    """Check the parameters against `dtype`, that of the values to normalise. The kernels widen as they load."""
    widened = is_widened(function, input)
    if widened and dtype in NARROW_DTYPES:
        dtype = torch.float32
    dtypes = []
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            check_companion(function, name, parameter, input)
            dtypes.append(torch.float32 if widened and parameter.dtype in NARROW_DTYPES else parameter.dtype)
    # torch's `rms_norm` takes a weight of any dtype.
    if dtypes and function != "rms_norm":
        if dtypes[0] != dtypes[-1]:
            raise RuntimeError(f"{function}: weight and bias must have the same dtype, not {dtypes[0]} and {dtypes[1]}")
        if dtypes[0] != dtype and not (dtype in NARROW_DTYPES and dtypes[0] == torch.float32):
            raise RuntimeError(
                f"{function}: weight and bias must have the input's dtype, or float32 for a 16-bit input, "
                f"but they are {dtypes[0]} and the input is {dtype}"
            )
    return dtype


def checked_eps(function: str, eps: Any) -> float:
    if isinstance(eps, float):
        return eps
    if not isinstance(eps, Real | torch.SymFloat | torch.Tensor):
        raise TypeError(f"{function}: eps must be a float, not {type(eps).__name__}")
    return float(eps)
