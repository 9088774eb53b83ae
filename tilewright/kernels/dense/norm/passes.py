"""Tiles and plans for the kernels of channels.py. An input is not empty, and is contiguous or channels-last."""

from math import prod
from typing import Any, NamedTuple

import torch

from tilewright.kernels.dense.norm import channels as kernels
from tilewright.kernels.dense.norm.channels import Extent, Terms
from tilewright.kernels.dense.norm.partials import GradientSums, Moments, empty_sums
from tilewright.kernels.shared.activations import ACTIVATIONS, NO_ACTIVATION
from tilewright.kernels.shared.strided import CPU_PROGRAM
from tilewright.kernels.tiling.choice import TileChoice
from tilewright.kernels.tiling.sizes import cdiv, index_type, multiples_of_8, power_of_two
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec
from tilewright.runtime.targets import Target

# Each step adds to a running sum in float32, and longer chains would round more.
_MOST_STEPS = 32
_PROGRAMS_A_PROCESSOR = 4


class ChannelTile(NamedTuple):
    """A program takes `steps` tiles of the shape `block`. Sums cut a tile into `layers`, and add those up at once."""

    block: Extent
    steps: int
    layers: int = 1


def _cpu_block(channels: int, inner: int, sums: bool) -> Extent:
    if inner == 1:
        # Whole pixels, so that a program reads one stream.
        width = power_of_two(channels, 16, 1024)
        # Masked columns cost a map nothing, so one compiled kernel serves most networks.
        width = width if sums or width <= 64 else max(width, 512)
        return Extent(min(max(2048 // width, 8 if sums else 2), 64), width, 1)
    width = 16 if inner <= 32 else 64 if inner <= 256 else 256
    return Extent(1, min(1024 // width, 16), width)


def _gpu_block(target: Target, outer: int, channels: int, inner: int, itemsize: int) -> Extent:
    """Four warps, and 32 bytes for each thread."""
    elements = 4 * target.warp_size * 32 // itemsize
    if inner == 1:
        width = power_of_two(channels, 8, 64)
        return Extent(elements // width, width, 1)
    # Large planes come in small batches, which would leave most rows of a tall tile masked.
    width = elements if inner >= 2 * elements else power_of_two(inner, 2, 256)
    depth = elements // width if outer == 1 else max(32 // width, 1)
    return Extent(elements // (depth * width), depth, width)


def _tiles(sizes: Extent, block: Extent) -> int:
    return cdiv(sizes.outer, block.outer) * cdiv(sizes.inner, block.inner)


@TileChoice
def channel_tile(target: Target, samples: int, sizes: Extent, itemsize: int, sums: bool) -> ChannelTile:
    """Channels are split into as many parts as it takes to occupy the device."""
    block = _cpu_block(sizes.channels, sizes.inner, sums) if target.is_cpu else _gpu_block(target, *sizes, itemsize)
    if samples > 1:
        block = block._replace(outer=power_of_two(sizes.outer, 1, block.outer))
    parts = cdiv(_PROGRAMS_A_PROCESSOR * target.processors, samples * cdiv(sizes.channels, block.channels))
    steps = max(cdiv(_tiles(sizes, block), parts), CPU_PROGRAM // prod(block) if target.is_cpu else 1)
    # A GPU's threads each have rows of their own, and would have to meet to add layers.
    return ChannelTile(block, min(steps, _MOST_STEPS), block.outer if target.is_cpu else 1)


class Transform(NamedTuple):
    """`activation((x - mean) / sqrt(variance + eps) * weight + bias)`. The terms are contiguous."""

    terms: Terms
    eps: float = 0.0
    activation: str | None = None

    @property
    def samples(self) -> int:
        return 1 if self.terms.statistics is None else len(self.terms.statistics)

    def arguments(self, backward: bool) -> dict[str, Any]:
        activation = ACTIVATIONS[self.activation] if self.activation else NO_ACTIVATION
        arguments = dict(terms=self.terms, eps=self.eps, VALUE=activation.value, P=activation.parameter)
        if backward:
            arguments.update(VALUE=activation.value if activation.saves_result else None, BACKWARD=activation.backward)
        return arguments


def _divide(plan: Plan, x: Spec, samples: int, sums: bool) -> tuple[int, tuple[int], dict[str, Any]]:
    """The number of parts, the grid, and the arguments that tell a program its own."""
    channels, inner = x.shape[1], prod(x.shape[2:]) if x.is_contiguous() else 1
    sizes = Extent(x.numel() // (samples * channels * inner), channels, inner)
    block, steps, layers = channel_tile(plan.target, samples, sizes, x.itemsize, sums)
    parts = samples * cdiv(_tiles(sizes, block), steps)
    arguments = dict(x_ptr=x, outer=sizes.outer, widths=(channels, inner), steps=steps, BLOCK=block)
    arguments.update(MULTIPLES_OF_8=multiples_of_8(plan.target, channels, inner), INDEX=index_type(x))
    if sums:
        arguments["LAYERS"] = layers
    return parts, (parts * cdiv(channels, block.channels),), arguments


def partial_moments(plan: Plan, x: Spec, samples: int = 1) -> Spec:
    parts, grid, arguments = _divide(plan, x, samples, sums=True)
    partials = plan.empty((parts, len(Moments._fields), x.shape[1]), torch.float64)
    plan.launch(kernels.channel_moments_kernel, grid, partials_ptr=partials, **arguments)
    return partials


def normalize(plan: Plan, y: Spec, x: Spec, transform: Transform) -> None:
    _, grid, arguments = _divide(plan, x, transform.samples, sums=False)
    plan.launch(kernels.channel_norm_forward_kernel, grid, y_ptr=y, **arguments, **transform.arguments(backward=False))


def partial_gradient_sums(plan: Plan, grad: Spec, x: Spec, transform: Transform) -> GradientSums:
    parts, grid, arguments = _divide(plan, x, transform.samples, sums=True)
    partials = empty_sums(plan, (parts, x.shape[1]), torch.float64)
    plan.launch(
        kernels.channel_gradient_sums_kernel, grid, grad_ptr=grad, partials=partials,
        **arguments, **transform.arguments(backward=True),
    )  # fmt: skip
    return partials


def input_gradient(
    plan: Plan, dx: Spec, grad: Spec, x: Spec, transform: Transform, sums: GradientSums | None, count: int
) -> None:
    """`sums` are merged over the `count` values that gave each of the statistics, or None if those are constants."""
    _, grid, arguments = _divide(plan, x, transform.samples, sums=False)
    plan.launch(
        kernels.channel_norm_backward_kernel, grid, grad_ptr=grad, dx_ptr=dx, sums=sums, share=1 / count,
        **arguments, **transform.arguments(backward=True),
    )  # fmt: skip
