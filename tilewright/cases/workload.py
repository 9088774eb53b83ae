"""What a benchmark times: contenders that do the same work."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.cases.maker import NCHW, NHWC
from tilewright.common.errors import TilewrightError
from tilewright.kernels.shared.layout import memory_format

OURS, EAGER, COMPILE = "tilewright", "eager", "compile"
# Each peer, and the module that must be installed for it to run.
PEERS = dict.fromkeys([EAGER, COMPILE, "chunked", "blockwise", "dcp", "float32", "ops"], "torch")
PEERS |= dict.fromkeys(["untiered", "full-save"], "torch")
PEERS |= {"fbgemm": "fbgemm_gpu", "spconv": "spconv"}
IMAGE_LAYOUTS = {"NHWC": NHWC, "NCHW": NCHW}

Function = Callable[..., Tensor]
# Does the work once, and returns the tensors on which all contenders must agree. Only the check iterates over them,
# so a generator can fetch them at a cost that is not timed.
Call = Callable[[], Iterable[Tensor]]


class BenchError(TilewrightError):
    """A benchmark was asked for wrongly, or its contenders disagree."""


@dataclass(frozen=True)
class Contender:
    """One way to do a case's work. Of the variants that share a name, the fastest stands for it.

    `prepare` is not timed. It must give each contender state of its own, if a call changes any. A contender that
    cannot be compared with the others names the `reference` that it must agree with, which is prepared likewise.
    """

    name: str
    prepare: Callable[[], Call]
    variant: str = ""
    reference: Callable[[], Call] | None = None

    @property
    def label(self) -> str:
        return f"{self.name} {self.variant}".strip()


@dataclass(frozen=True)
class Workload:
    """The contenders, and what one call costs: its `flops`, or else the least `bytes_moved` that it can do with.

    Work that has no ceiling is `counted` instead: an amount, and the unit of that amount a second.

    Results must equal `expected` exactly. Without it, the first contender named `referee` is the reference.
    `host_bound` work is timed by the host's clock even on a GPU, because its cost is the call and not the kernel.
    With `measures_memory`, each contender's extra peak memory is reported, beside the sizes in `memory_landmarks`.
    Work that `is_slow` takes seconds and changes no state, so it is called as few times as the figures allow.
    `precision` is the dtype whose tolerance applies, where the work does not compute in the run's.
    """

    contenders: Sequence[Contender]
    flops: int = 0
    bytes_moved: int = 0
    counted: tuple[float, str] | None = None
    host_bound: bool = False
    expected: Sequence[Tensor] | None = None
    is_slow: bool = False
    precision: torch.dtype | None = None
    measures_memory: bool = False
    memory_landmarks: Mapping[str, int] = field(default_factory=dict)
    referee: str = EAGER


def call_of(function: Function, inputs: Sequence[Any], incoming: Tensor | None = None) -> Call:
    """It also finds the gradients that `inputs` require. All contenders get the same `incoming` one."""
    leaves = [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]
    if not leaves:
        return lambda: (function(*inputs),)

    def both_passes() -> Sequence[Tensor]:
        nonlocal incoming
        output = function(*inputs)
        if incoming is None:
            values = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
            incoming = torch.empty_like(output).copy_(values)
        return output, *torch.autograd.grad(output, leaves, incoming)

    return both_passes


def twin_contenders(ours: Function, theirs: Function, inputs: Sequence[Any], both_layouts: bool) -> list[Contender]:
    """Ours, and the twin both eager and compiled. With `fullgraph`, nothing runs eagerly under the compiler's name."""

    def prepare(name: str, layout: torch.memory_format | None) -> Call:
        function = ours if name == OURS else theirs
        if name == COMPILE:
            function = torch.compile(lambda *inputs: theirs(*inputs), fullgraph=True, dynamic=False)
        return call_of(function, [_laid_out(x, layout) for x in inputs])

    layouts = IMAGE_LAYOUTS.items() if both_layouts else [("", None)]
    return [
        Contender(name, partial(prepare, name, layout), variant)
        for name in (OURS, EAGER, COMPILE)
        for variant, layout in layouts
    ]


def _laid_out(x: Any, layout: torch.memory_format | None) -> Any:
    if layout is None or not isinstance(x, Tensor) or x.dim() not in (4, 5):
        return x
    layout = memory_format(layout == NHWC, x.dim())
    return torch.empty_like(x, memory_format=layout).copy_(x.detach()).requires_grad_(x.requires_grad)
