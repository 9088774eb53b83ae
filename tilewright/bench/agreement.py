"""The check that comes before any timing: a fast wrong answer is no result."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tilewright.cases.workload import Call
from tilewright.runtime.settings import tf32_flags

# State such as momentum shows in results only after the first call.
CALLS_BEFORE_CHECK = 3
# These catch a contender that does other work, such as a lost bias or tile. Accuracy is the tests' business.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}


def settled_results(call: Call, once: bool = False) -> list[torch.Tensor]:
    for _ in range(0 if once else CALLS_BEFORE_CHECK - 1):
        call()
    return [_stored_values(tensor.detach()).clone() for tensor in call()]


def _stored_values(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.layout == torch.strided:
        return tensor
    return (tensor.coalesce() if tensor.is_sparse else tensor).values()


def tolerance_for(device: torch.device, dtype: torch.dtype) -> float:
    if dtype == torch.float32 and device.type == "cuda" and tf32_flags():
        # tf32 keeps as many digits as float16.
        return TOLERANCES[torch.float16]
    return TOLERANCES[dtype]


def find_disagreement(
    results: Sequence[torch.Tensor], reference: Sequence[torch.Tensor], tolerance: float
) -> str | None:
    """How `results` differ from `reference`, if the norm of a difference is above `tolerance` times the reference's."""
    if len(results) != len(reference):
        return f"it gives {len(results)} results, not {len(reference)}"
    for index, (actual, expected) in enumerate(zip(results, reference, strict=True)):
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            return f"result {index} is {_describe(actual)}, not {_describe(expected)}"
        difference, size = (actual.double() - expected.double()).norm(), expected.double().norm()
        # Negated, so that NaN fails.
        if not difference <= tolerance * size:
            return f"result {index} has a relative error of {difference / size:.2g}, above {tolerance:g}"
    return None


def _describe(tensor: torch.Tensor) -> str:
    return f"{tuple(tensor.shape)} {tensor.dtype}"
