"""What only a GPU can get wrong: streams, other cards and CUDA graphs. Each must give the bits of a plain run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tilewright.cases.case import Case, is_float
from tilewright.cases.maker import Maker
from tilewright.common.errors import TilewrightError
from tilewright.runtime.torch_private import cuda_sleep

# Long enough that a kernel on another stream would overtake it.
_DELAY_CYCLES = 50_000_000


def _run(case: Case, inputs: Sequence[Any]) -> list[torch.Tensor]:
    # The incoming gradient is made on the device, as a graph cannot hold a copy from the host.
    return case.evaluate(case.ours, inputs, lambda output: output.detach().cos())


def _require_same(found: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> None:
    if not all(torch.equal(ours.cpu(), plain.cpu()) for ours, plain in zip(found, expected, strict=True)):
        raise TilewrightError("the results differ from those of a plain run")


def _blanked(inputs: Sequence[Any]) -> list[Any]:
    for x in filter(is_float, inputs):
        x.zero_()
    return list(inputs)


def _refill(blank: Sequence[Any], inputs: Sequence[Any]) -> None:
    for to, values in zip(blank, inputs, strict=True):
        if is_float(values):
            to.copy_(values)


def on_side_stream(case: Case, dtype: torch.dtype, device: torch.device) -> None:
    """The inputs arrive late, on the side stream, so a kernel launched on any other reads zeros."""
    inputs, late = case.inputs(Maker(device, dtype)), _blanked(case.inputs(Maker(device, dtype)))
    expected = _run(case, inputs)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        cuda_sleep(_DELAY_CYCLES)
        _refill(late, inputs)
        found = _run(case, late)
    torch.cuda.synchronize(device)
    _require_same(found, expected)


def in_cuda_graph(case: Case, dtype: torch.dtype, device: torch.device) -> None:
    """Captured on zeros, and replayed on the real inputs."""
    inputs, static = case.inputs(Maker(device, dtype)), _blanked(case.inputs(Maker(device, dtype)))
    expected = _run(case, inputs)
    with torch.cuda.device(device):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = _run(case, static)
        _refill(static, inputs)
        graph.replay()
    _require_same(found, expected)


def on_second_card(case: Case, dtype: torch.dtype, device: torch.device) -> None:
    """Another card may choose other tiles, so the plain run is that card's own, made while it is current."""
    with torch.cuda.device(device):
        other = torch.device("cuda", (torch.cuda.current_device() + 1) % torch.cuda.device_count())
        inputs = case.inputs(Maker(other, dtype))
        found = _run(case, inputs)
    with torch.cuda.device(other):
        _require_same(found, _run(case, inputs))
