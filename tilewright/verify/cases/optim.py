"""Optimizers. A case's result is its parameters after two steps."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from tilewright import optim
from tilewright.kernels.shared.sizes import accumulator_dtype
from tilewright.verify.case import ALL_DTYPES, Case, Maker, Size

_ALIGNED: dict[str, Any] = {"size": Size.ALIGNED, "dtypes": (torch.float32, torch.bfloat16)}


def _step_twice(optimizer_class: Any, settings: dict[str, Any], *tensors: torch.Tensor) -> torch.Tensor:
    params = [tensor.clone() for tensor in tensors[::2]]
    for param, grad in zip(params, tensors[1::2], strict=True):
        param.grad = grad
    # A CUDA graph can hold Adam's step only if its count lives on the GPU.
    capturable = {"capturable": params[0].is_cuda} if issubclass(optimizer_class, torch.optim.Adam) else {}
    optimizer = optimizer_class(params, lr=0.1, **settings, **capturable)
    optimizer.step()
    optimizer.step()
    return torch.cat([param.flatten() for param in params])


def _with_masters(optimizer_class: Any, settings: dict[str, Any], *tensors: torch.Tensor) -> torch.Tensor:
    """Torch's optimizers keep no master weights, so a float32 run, rounded at the end, stands for 16 bits."""
    wide = [tensor.to(accumulator_dtype(tensor.dtype)) for tensor in tensors]
    return _step_twice(optimizer_class, settings, *wide).to(tensors[0].dtype)


def _optimizer(
    kind: str, name: str, shapes: list[tuple[int, ...]], settings: dict[str, Any], crossed: bool = False, **options: Any
) -> Case:
    def inputs(make: Maker) -> list[torch.Tensor]:
        pairs = (
            (make.randn(*shape), make.randn(*shape[::-1]).t() if crossed else make.randn(*shape)) for shape in shapes
        )
        return [tensor for pair in pairs for tensor in pair]

    ours = partial(_step_twice, getattr(optim, kind), settings)
    theirs = partial(_with_masters, getattr(torch.optim, kind), settings)
    return Case(f"{kind.lower()}-{name}", ours, theirs, inputs, derivatives=0, **options)


CASES = [
    _optimizer("SGD", "large", [(1024, 1024), (1024,)], {"momentum": 0.9}, **_ALIGNED),
    _optimizer("AdamW", "large", [(1024, 1024), (1024,)], {}, **_ALIGNED),
    _optimizer("SGD", "odd", [(33, 7), (5,)], {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    _optimizer("Adam", "odd", [(33, 7), (5,)], {"amsgrad": True, "weight_decay": 0.1, "eps": 1e-3}, dtypes=ALL_DTYPES),
    _optimizer("Adam", "odd-strides", [(33, 7)], {"maximize": True}, crossed=True),
]
