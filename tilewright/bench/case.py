"""What a benchmark case is made of."""

from __future__ import annotations

import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from tilewright.common.errors import TilewrightError

OURS = "tilewright"
EAGER = "eager"
COMPILE = "compile"
BLOCKWISE = "blockwise"
CHUNKED = "chunked"
DCP = "dcp"
FBGEMM = "fbgemm"
FLOAT32 = "float32"
SPCONV = "spconv"

# Does the work once, and returns the tensors on which all contenders must agree. Only the check iterates over them,
# so a generator can fetch them at a cost that is not timed.
Call = Callable[[], Iterable[torch.Tensor]]


class BenchError(TilewrightError):
    """A benchmark was asked for wrongly, or its contenders disagree."""


@dataclass(frozen=True)
class Setup:
    """Where a case runs, and the source of its inputs. They are drawn on the CPU, so every device gets the same."""

    device: torch.device
    dtype: torch.dtype
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))
    _removals: list[Callable[[], object]] = field(default_factory=list, init=False, repr=False, compare=False)

    def randn(self, *shape: int, scale: float = 1.0, grad: bool = False) -> torch.Tensor:
        values = torch.randn(shape, generator=self.generator).mul_(scale)
        return values.to(self.device, self.dtype).requires_grad_(grad)

    def randint(self, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(high, shape, generator=self.generator).to(self.device)

    def temporary_folder(self) -> Path:
        """It lasts until `close`, or at the longest as long as this object."""
        try:
            folder = Path(tempfile.mkdtemp(prefix="tilewright-bench-"))
        except OSError as error:
            raise BenchError(f"cannot make a temporary folder: {error}") from None
        self._removals.append(weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True))
        return folder

    def close(self) -> None:
        while self._removals:
            self._removals.pop()()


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

    Results must equal `expected` exactly. Without it, the first eager contender is the reference. `host_bound` work
    is timed by the host's clock even on a GPU, because its cost is the call and not the kernel. With
    `measures_memory`, each contender's extra peak memory is reported, beside the named sizes in `memory_landmarks`.
    Work that `is_slow` takes seconds and changes no state, so it is called as few times as the figures allow.
    `precision` is the dtype whose tolerance applies, where the work does not compute in the setup's.
    """

    contenders: Sequence[Contender]
    flops: int = 0
    bytes_moved: int = 0
    counted: tuple[float, str] | None = None
    host_bound: bool = False
    expected: Sequence[torch.Tensor] | None = None
    is_slow: bool = False
    precision: torch.dtype | None = None
    measures_memory: bool = False
    memory_landmarks: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    """`build` allocates the inputs, so listing or choosing cases costs nothing. It `needs` a module, if any."""

    name: str
    summary: str
    build: Callable[[Setup], Workload]
    needs: str | None = None

    @property
    def family(self) -> str:
        return self.name.partition("-")[0]


def forward_and_backward(name: str, summary: str, build: Callable[[Setup, bool], Workload]) -> list[Case]:
    """A case for the forward pass and one for both passes. `build` is told whether gradients are wanted."""
    return [
        Case(f"{name}-fwd", summary, lambda setup: build(setup, False)),
        Case(f"{name}-fwdbwd", f"{summary}, with gradients", lambda setup: build(setup, True)),
    ]
