"""Makes the contenders of a case that is one function of some tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from tilewright.bench.case import COMPILE, EAGER, OURS, Call, Contender

Function = Callable[..., torch.Tensor]

AS_GIVEN: Mapping[str, torch.memory_format | None] = {"": None}
IMAGE_FORMATS = {"NHWC": torch.channels_last, "NCHW": torch.contiguous_format}


def function_contenders(
    ours: Function,
    theirs: Function,
    inputs: Sequence[torch.Tensor],
    formats: Mapping[str, torch.memory_format | None] = AS_GIVEN,
) -> list[Contender]:
    """Ours, eager and compiled, each in every memory format. A call also finds the gradients that `inputs` require."""

    def prepare(name: str, memory_format: torch.memory_format | None) -> Call:
        function = ours if name == OURS else compiled(theirs) if name == COMPILE else theirs
        return _call_of(function, [_laid_out(tensor, memory_format) for tensor in inputs])

    return [
        Contender(name, partial(prepare, name, memory_format), variant)
        for name in (OURS, EAGER, COMPILE)
        for variant, memory_format in formats.items()
    ]


def compiled(function: Function) -> Function:
    """With `fullgraph`, nothing can run eagerly under the compiler's name."""
    return torch.compile(lambda *inputs: function(*inputs), fullgraph=True, dynamic=False)


def _laid_out(tensor: torch.Tensor, memory_format: torch.memory_format | None) -> torch.Tensor:
    if memory_format is None or tensor.dim() != 4:
        return tensor
    copy = torch.empty_like(tensor, memory_format=memory_format).copy_(tensor.detach())
    return copy.requires_grad_(tensor.requires_grad)


def _call_of(function: Function, inputs: Sequence[torch.Tensor]) -> Call:
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    if not leaves:
        return lambda: (function(*inputs),)

    # The same incoming gradient for every contender, laid out like its own output.
    first = function(*inputs).detach()
    incoming = torch.empty_like(first).copy_(torch.randn(first.shape, generator=torch.Generator().manual_seed(1)))

    def both_passes() -> Sequence[torch.Tensor]:
        output = function(*inputs)
        return output, *torch.autograd.grad(output, leaves, incoming)

    return both_passes
