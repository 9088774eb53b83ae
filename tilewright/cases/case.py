"""A case: one call of an operator, its twin in PyTorch, the inputs, and what the call costs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.cases.maker import Maker
from tilewright.cases.workload import EAGER, Contender, Function, Workload, call_of, twin_contenders
from tilewright.runtime.settings import PRECISION_SETTINGS

FLOAT32, BFLOAT16, FLOAT16, FLOAT64 = (torch.float32,), (torch.bfloat16,), (torch.float16,), (torch.float64,)
ALL_DTYPES = FLOAT32 + BFLOAT16 + FLOAT16 + FLOAT64


class Size(Enum):
    # Fills no tile evenly, and is quick even in Triton's interpreter.
    SMALL = "small"
    # Realistic, and must compile to fast code.
    ALIGNED = "aligned"
    UNALIGNED = "unaligned"
    # Timed, where the others are checked and audited.
    BENCHMARK = "benchmark"


def _undeclared(*_: Any) -> Any:
    raise TypeError("this case has only a workload")


@dataclass(frozen=True, eq=False)
class Case:
    """Nothing is allocated until it runs, so listing or choosing cases costs nothing."""

    name: str
    ours: Function = _undeclared
    theirs: Function = _undeclared
    inputs: Callable[[Maker], Sequence[Any]] = _undeclared
    size: Size = Size.SMALL
    dtypes: Sequence[torch.dtype] = FLOAT32
    # 0, 1 or 2. They are taken for every float input, except those at the positions in `constants`.
    derivatives: int = 1
    constants: Collection[int] = ()
    family: str = ""
    summary: str = ""

    # The setting in `torch.backends` that rules the operator's dots: "matmul" or "conv".
    precision: str | None = None
    allows_tf32: bool = False
    needs_tensor_cores: bool = False
    # Too large to run, or dependent on tf32: only the audit takes it.
    compile_only: bool = False
    # Its launches depend on what earlier ones computed, so the audit has to execute it.
    reads_values: bool = False
    # Whether `torch.compile` can take `ours` as one graph.
    is_traceable: bool = True
    # Gives a context that pins tile choices, to reach kernels that its size or target would not.
    pins: Callable[[], AbstractContextManager[None]] = nullcontext

    # Functions of the inputs. They count the gradients that those require.
    flops: Callable[..., int] | None = None
    bytes_moved: Callable[..., int] | None = None
    # Whether every contender is timed on images in NHWC and in NCHW.
    both_layouts: bool = False
    host_bound: bool = False
    # The twin through oneDNN, which a CPU also times.
    onednn: Function | None = None
    # For a benchmark that is more than a function against its twin, and the module that it needs, if any.
    own_workload: Callable[[Maker], Workload] | None = None
    needs: str | None = None

    def workload(self, make: Maker) -> Workload:
        if self.own_workload:
            return self.own_workload(make)
        inputs = as_leaves(self.inputs(make), self.derivatives > 0, self.constants)
        flops, bytes_moved = (cost(*inputs) if cost else 0 for cost in (self.flops, self.bytes_moved))
        contenders = twin_contenders(self.ours, self.theirs, inputs, self.both_layouts)
        if self.onednn and make.device.type == "cpu":
            contenders.append(Contender(EAGER, partial(call_of, self.onednn, inputs), "oneDNN"))
        return Workload(contenders, flops, bytes_moved, host_bound=self.host_bound)

    def evaluate(self, function: Function, inputs: Sequence[Any], cotangent: Function) -> list[Tensor]:
        """The result, the inputs' gradients, and then their own gradients. `cotangent` gives the incoming ones."""
        arguments = as_leaves(inputs, self.derivatives > 0, self.constants)
        leaves = [x for x in arguments if is_float(x) and x.requires_grad]
        outputs = [function(*arguments)]
        results = list(outputs)
        for order in range(1, self.derivatives + 1):
            # The next derivative is also taken with respect to the incoming gradients.
            has_next = order < self.derivatives
            incoming = as_leaves([cotangent(output) for output in outputs], has_next)
            outputs = list(
                torch.autograd.grad(outputs, leaves, incoming, create_graph=has_next, materialize_grads=True)
            )
            results += outputs
            leaves += incoming
        return [result.detach().to_dense() for result in results]

    @contextmanager
    def settings(self) -> Iterator[None]:
        """The pins, and torch's precision. The setting that does not rule the operator says the opposite, as a trap."""
        before = {name: setting.fp32_precision for name, setting in PRECISION_SETTINGS.items()}
        for name, setting in PRECISION_SETTINGS.items():
            allowed = self.precision is not None and self.allows_tf32 == (name == self.precision)
            setting.fp32_precision = "tf32" if allowed else "ieee"
        try:
            with self.pins():
                yield
        finally:
            for name, setting in PRECISION_SETTINGS.items():
                setting.fp32_precision = before[name]


def is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def as_leaves(inputs: Sequence[Any], grad: bool, constants: Collection[int] = ()) -> list[Any]:
    return [
        x.detach().requires_grad_(grad and position not in constants) if is_float(x) else x
        for position, x in enumerate(inputs)
    ]
