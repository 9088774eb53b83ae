"""Matrix products. `linear` and `matmul` end in these, and compiled graphs call their `out` forms."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tilewright.kernels.shared.epilogue import Epilogue
from tilewright.ops.gemm import multiply_checked
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec
from tilewright.serving.registry import require, require_floats, require_size, require_valid, serves


@serves("mm", "mm.out")
def mm(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    return _product(2, a, b, None, 1, 1, out)


@serves("bmm", "bmm.out")
def bmm(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    return _product(3, a, b, None, 1, 1, out)


@serves("addmm", "addmm.out")
def addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1, out: Tensor | None = None) -> Tensor:
    require(type(alpha) in (int, float) and type(beta) in (int, float), "a factor that is not a real number")
    return _product(2, a, b, bias, alpha, beta, out)


def _product(
    dims: int, a: Tensor, b: Tensor, bias: Tensor | None, alpha: float, beta: float, out: Tensor | None
) -> Tensor:
    require_valid(a.dim() == b.dim() == dims)
    require_size("product", a.numel() * b.shape[-1])
    require_floats(a, b, bias, out)
    if out is None:
        return _multiply(a, b, bias, float(alpha), float(beta), None)
    require(out.shape == (*a.shape[:-1], b.shape[-1]) and out.is_contiguous(), "out has another shape or layout")
    start = out.untyped_storage().data_ptr()
    shares = any(each is not None and each.untyped_storage().data_ptr() == start for each in (a, b, bias))
    require(not shares, "out shares memory with an operand")
    _multiply(a, b, bias, float(alpha), float(beta), out)
    return out


@planned
def _multiply(
    plan: Plan, a: Spec, b: Spec, bias: Spec | None, alpha: float, beta: float, out: Spec | None
) -> Spec | None:
    result = plan.empty((*a.shape[:-1], b.shape[-1]), a.dtype) if out is None else out
    multiply_checked(plan, a, b, Epilogue(result, bias=bias, alpha=alpha, beta=beta))
    return result if out is None else None
