"""How a family declares its cases."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilewright.cases.case import BFLOAT16, Case, Size
from tilewright.cases.maker import Maker
from tilewright.cases.workload import Function, Workload

_WITH_GRADIENTS = ", with gradients"


class Operator:
    """Our function, its twin, and `inputs(make, *sizes)`. Each method gives cases of it at some sizes.

    `traits` are fields of `Case`, for all of its cases or for one. A `summary` is formatted with the sizes.
    """

    def __init__(
        self, ours: Function, theirs: Function, inputs: Callable[..., Sequence[Any]], summary: str = "{}", **traits: Any
    ) -> None:
        self.inputs, self._summary = inputs, summary
        self._fields: dict[str, Any] = {"ours": ours, "theirs": theirs} | traits

    def using(self, **settings: Any) -> Operator:
        """The same, with keyword arguments for both functions and for the costs."""
        takers = self._fields.keys() & {"ours", "theirs", "flops", "bytes_moved"}
        fields = self._fields | {name: partial(self._fields[name], **settings) for name in takers}
        summary = ", ".join([self._summary, *(f"{name}={value}" for name, value in settings.items())])
        return Operator(inputs=self.inputs, summary=summary, **fields)

    def small(self, name: str, *sizes: Any, **traits: Any) -> Case:
        return self._case(name, sizes, Size.SMALL, traits)

    def aligned(self, name: str, *sizes: Any, **traits: Any) -> Case:
        return self._case(name, sizes, Size.ALIGNED, {"dtypes": BFLOAT16} | traits)

    def unaligned(self, name: str, *sizes: Any, **traits: Any) -> Case:
        return self._case(name, sizes, Size.UNALIGNED, traits)

    def benchmark(self, name: str, *sizes: Any, **traits: Any) -> Case:
        """Of the forward pass, unless it has `derivatives`."""
        return self._case(name, sizes, Size.BENCHMARK, {"derivatives": 0} | traits)

    def benchmarks(self, name: str, *sizes: Any, **traits: Any) -> list[Case]:
        """One of the forward pass, and one of both passes."""
        forward = self.benchmark(f"{name}-fwd", *sizes, **traits)
        return [forward, self.benchmark(f"{name}-fwdbwd", *sizes, derivatives=1, **traits)]

    def _case(self, name: str, sizes: Sequence[Any], size: Size, traits: dict[str, Any]) -> Case:
        fields: dict[str, Any] = {"family": name.partition("-")[0]} | self._fields | traits
        spelled = (" x ".join(map(str, each)) if isinstance(each, tuple) else each for each in sizes)
        summary = self._summary.format(*spelled) + (_WITH_GRADIENTS if fields.get("derivatives", 1) else "")
        return Case(name, inputs=lambda make: self.inputs(make, *sizes), size=size, summary=summary, **fields)


def benchmark(name: str, summary: str, workload: Callable[[Maker], Workload], needs: str | None = None) -> Case:
    """Of work that is more than a function against its twin: a training step, or a contest with other peers."""
    family = name.partition("-")[0]
    return Case(name, size=Size.BENCHMARK, family=family, summary=summary, own_workload=workload, needs=needs)


def forward_and_backward(name: str, summary: str, workload: Callable[..., Workload]) -> list[Case]:
    """Two such benchmarks. `workload` is told by the keyword `grad` whether gradients are wanted."""
    return [
        benchmark(f"{name}-fwd", summary, partial(workload, grad=False)),
        benchmark(f"{name}-fwdbwd", summary + _WITH_GRADIENTS, partial(workload, grad=True)),
    ]


def tensors(make: Maker, *shapes: tuple[int, ...]) -> list[Any]:
    """The `inputs` of an operator that takes a float tensor for each shape."""
    return [make.randn(*shape) for shape in shapes]


def passes(forward: int, both: int) -> Callable[..., int]:
    """The `bytes_moved` by so many passes over tensors as large as the first input: without gradients, and with."""
    return lambda x, *_, **__: (both if x.requires_grad else forward) * x.nbytes
