"""A case: one call of an operator, its twin in PyTorch, and the inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch

from tilewright.runtime.settings import PRECISION_SETTINGS

ALL_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
FLOAT32, BFLOAT16 = (torch.float32,), (torch.bfloat16,)


class Size(Enum):
    """SMALL is awkward and quick even in Triton's interpreter. ALIGNED is realistic, and must compile to fast code."""

    SMALL = "small"
    ALIGNED = "aligned"
    UNALIGNED = "unaligned"


@dataclass(frozen=True)
class Maker:
    """The source of a case's tensors. `blank` ones are never written, so they take no memory and no time."""

    device: torch.device
    dtype: torch.dtype
    blank: bool = False
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def randn(self, *shape: int) -> torch.Tensor:
        if self.blank:
            return torch.empty(shape, dtype=self.dtype, device=self.device)
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def images(self, count: int, channels: int, height: int, width: int) -> torch.Tensor:
        """Channels-last."""
        return self.randn(count, height, width, channels).permute(0, 3, 1, 2)

    def randint(self, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(high, shape, generator=self.generator).to(self.device)

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        """With the tensor's strides."""
        result = torch.empty_like(tensor)
        return result if self.blank else result.copy_(self.randn(*tensor.shape))


@dataclass(frozen=True)
class Case:
    """`derivatives` is 0, 1 or 2. A case that is `compile_only` is too large to run, or depends on tf32.

    `precision` names the setting in `torch.backends` that rules the operator's dots, "matmul" or "conv". A case that
    `reads_values` chooses its launches by what earlier ones computed, so the audit has to execute it.
    """

    name: str
    ours: Callable[..., torch.Tensor]
    theirs: Callable[..., torch.Tensor]
    inputs: Callable[[Maker], Sequence[Any]]
    size: Size = Size.SMALL
    dtypes: Sequence[torch.dtype] = FLOAT32
    derivatives: int = 1
    precision: str | None = None
    allows_tf32: bool = False
    needs_tensor_cores: bool = False
    compile_only: bool = False
    reads_values: bool = False

    @contextmanager
    def precision_settings(self) -> Iterator[None]:
        """The setting that does not rule the operator says the opposite, to catch a launcher that reads it."""
        before = {name: setting.fp32_precision for name, setting in PRECISION_SETTINGS.items()}
        for name, setting in PRECISION_SETTINGS.items():
            allowed = self.precision is not None and self.allows_tf32 == (name == self.precision)
            setting.fp32_precision = "tf32" if allowed else "ieee"
        try:
            yield
        finally:
            for name, setting in PRECISION_SETTINGS.items():
                setting.fp32_precision = before[name]


def is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def evaluate(
    function: Callable[..., torch.Tensor],
    inputs: Sequence[Any],
    derivatives: int,
    cotangent: Callable[[torch.Tensor], torch.Tensor],
) -> list[torch.Tensor]:
    """The result, the gradient of each float input, and then their own gradients. `cotangent` gives incoming ones."""
    arguments = [x.detach().requires_grad_(derivatives > 0) if is_float(x) else x for x in inputs]
    leaves = [x for x in arguments if is_float(x)]
    outputs = [function(*arguments)]
    results = list(outputs)
    for order in range(1, derivatives + 1):
        incoming = [cotangent(output) for output in outputs]
        if order < derivatives:
            # The next derivative is also taken with respect to these.
            incoming = [grad.detach().requires_grad_() for grad in incoming]
        outputs = list(
            torch.autograd.grad(outputs, leaves, incoming, create_graph=order < derivatives, materialize_grads=True)
        )
        results += outputs
        leaves += incoming
    return [result.detach() for result in results]
