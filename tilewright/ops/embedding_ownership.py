"""Whether a backward formula is the last holder of its incoming gradient, so that `.grad` may keep that memory.

Autograd hands one gradient to both sides of a sum, and a hook or the caller of `backward` may keep one. Each holder
shows in a reference count. What the counts are when there is none depends on the versions of Python and torch, so they
are measured once, on gradients that are known to be fresh.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch

from tilewright.ops.library import define

Holders = tuple[int, ...]

# Copying less takes no longer than asking.
_SMALLEST_BYTES = 2**16
_use_count = torch.Tensor._use_count  # type: ignore[attr-defined]


def count_holders(grad: torch.Tensor) -> Holders | None:
    """Call this first in a `backward(ctx, grad)` given to `define`. None means that the memory cannot be kept."""
    if type(grad) is not torch.Tensor or torch.is_grad_enabled() or torch._C._len_torch_dispatch_stack():
        return None
    if grad.layout != torch.strided or not torch._C._has_storage(grad) or grad.nbytes < _SMALLEST_BYTES:
        return None
    storage, base = grad.untyped_storage(), grad._base
    # Memory that NumPy or another library knows of is not resizable.
    if not (grad.is_contiguous() and storage.nbytes() == grad.nbytes and storage.resizable()) or grad.is_neg():
        return None
    if grad.is_cpu and storage.is_shared():
        return None
    counts = [sys.getrefcount(grad), _use_count(grad), sys.getrefcount(storage)]
    counts.append(torch._C._storage_Use_Count(storage._cdata))
    return tuple(counts) if base is None else (*counts, sys.getrefcount(base), _use_count(base))


def is_last_holder(holders: Holders | None) -> bool:
    # A debugger holds the locals of the frames that it sees, and would raise the measured counts.
    if holders is None or sys.gettrace() is not None or sys.getprofile() is not None:
        return False
    return holders in _holders_when_fresh()


@functools.cache
def _holders_when_fresh() -> list[Holders | None]:
    """Of a new tensor, and of a view of one."""
    found: list[Holders | None] = []
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.zeros(_SMALLEST_BYTES, dtype=torch.float32, device="cpu", requires_grad=True)
        for is_view in (False, True):
            output = _probe(leaf)
            output.grad_fn.found = found
            # Negation saves nothing, so hooks on saved tensors do not see this pass.
            torch.autograd.grad((output.view(2, -1) if is_view else output).neg().sum(), leaf)
    return found


def _probe_backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
    ctx.found.append(count_holders(grad))
    return grad


_probe = define(
    "embedding_probe(Tensor x) -> Tensor",
    run=lambda x: x.clone(),
    fake=lambda x: torch.empty_like(x),
    backward=_probe_backward,
)
