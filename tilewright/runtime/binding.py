"""Turn a plan into what the executor runs: place its scratch, compile its kernels and bind their arguments.

The values of a call are numbered: its tensors and scalars in order, then the results, then the slab of scratch. A
tensor that has a `Length` is followed by its exact length and its number of elements.
"""

from __future__ import annotations

import functools
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewright.common.errors import LaunchError
from tilewright.compiler import frontend
from tilewright.runtime import gpu, pages
from tilewright.runtime.arguments import rebuilt
from tilewright.runtime.cpu.compiled import HEADER_WORDS, CompiledKernel
from tilewright.runtime.launch import binder_of, checked_grid, compiled_for, launch, one_device
from tilewright.runtime.plan import Glue, Launch, Plan
from tilewright.runtime.settings import Settings
from tilewright.runtime.spec import Buffer, Descriptor, Length, Scalar, Spec, Values

# A cache line, and as much as any kernel asks of an address.
_SCRATCH_ALIGNMENT = 128


class NativeStep(NamedTuple):
    """A launch on the CPU. executor.c describes `words`, and reads these fields by position."""

    words: bytes
    kernel: CompiledKernel


class BoundPlan(NamedTuple):
    """executor.c reads these fields by position. `results` holds the numbers of values, as the planner gave them."""

    allocations: tuple[tuple[Callable[..., Tensor], tuple[Any, ...] | int], ...]
    steps: tuple[NativeStep | Callable[[Values], None], ...]
    results: int | tuple[int | None, ...] | None
    # A key names objects by their addresses, which stay theirs for as long as this holds them.
    named: object


def bind(plan: Plan, results: Any, arguments: int, settings: Settings, named: object) -> BoundPlan:
    """`arguments` counts the tensors and scalars that the call was given."""
    listed = [each for each in (results if isinstance(results, tuple) else [results]) if each is not None]
    if not set(map(id, listed)) <= set(map(id, plan.allocations)):
        raise LaunchError("The results of a plan are tensors that it allocated, not views or arguments")
    allocations = []
    for number, result in enumerate(listed, arguments):
        result.buffer.number = number
        allocations.append(pages.allocation(result.shape, result.strides, result.dtype, plan.device))
    used = [_leaves(step.arguments.values() if type(step) is Launch else step.arguments) for step in plan.steps]
    if slab_bytes := _place_scratch(used, arguments + len(listed)):
        allocations.append(pages.allocation((slab_bytes,), (1,), torch.uint8, plan.device))
    steps = [_bind_step(step, leaves, plan.device, settings) for step, leaves in zip(plan.steps, used, strict=True)]
    # Together, so that new kernels are built side by side.
    native = {number: step for number, step in enumerate(steps) if type(step) is Launch}
    compiled = compiled_for([(step.kernel, (), step.arguments) for step in native.values()], settings)
    for (number, step), (kernel, slots) in zip(native.items(), compiled, strict=True):
        steps[number] = _native_step(kernel, slots, step.grid, settings)
    numbers = rebuilt(results, lambda result: None if result is None else result.buffer.number)
    return BoundPlan(tuple(allocations), tuple(filter(None, steps)), numbers, named)


def _leaves(parts: Iterable[Any]) -> list[Spec | Descriptor]:
    found: list[Spec | Descriptor] = []
    for part in parts:
        if (kind := type(part)) is Spec:
            found.append(part)
        elif kind is Descriptor:
            found += part, part.base
        elif kind is not int and isinstance(part, (tuple, list)):
            found += _leaves(part)
    return found


def _place_scratch(used: list[list[Spec | Descriptor]], slab: int) -> int:
    """Give each piece the lowest place in the slab that is free from its first step to its last. Returns the size."""
    first_steps, last_steps = dict[Buffer, int](), dict[Buffer, int]()
    for step, leaves in enumerate(used):
        for leaf in leaves:
            if type(leaf) is Spec and leaf.buffer.number < 0:
                first_steps.setdefault(leaf.buffer, step)
                last_steps[leaf.buffer] = step
    size, placed = 0, list[tuple[int, int, int]]()
    for buffer, first_step in first_steps.items():
        start, room = 0, (buffer.nbytes // _SCRATCH_ALIGNMENT + 1) * _SCRATCH_ALIGNMENT
        placed = [(begin, end, last_step) for begin, end, last_step in placed if last_step >= first_step]
        for begin, end, _ in sorted(placed):
            if start + room <= begin:
                break
            start = end
        buffer.is_scratch, buffer.number, buffer.start = True, slab, start
        placed.append((start, start + room, last_steps[buffer]))
        size = max(size, start + room)
    return size


def _bind_step(step: Launch | Glue, leaves: list[Spec | Descriptor], device: torch.device, settings: Settings) -> Any:
    """A launch that the executor will make itself comes back as a launch."""
    if isinstance(step, Glue):
        return lambda values: step.function(*with_values(step.arguments, values))
    one_device([device, *[leaf.buffer.device for leaf in leaves if type(leaf) is Spec]])
    is_watched = settings.observer is not None or not frontend.is_kernel(step.kernel)
    has_descriptors = Descriptor in map(type, leaves)
    is_cpu = device.type == "cpu"
    if is_watched or (is_cpu and (settings.checked or has_descriptors)):
        return functools.partial(_launch_with_tensors, step)
    if not all(grid := checked_grid(step.grid)):
        return None
    if is_cpu:
        return step._replace(grid=grid)
    binder_of(step.kernel).check((), step.arguments)
    return gpu.BoundLaunch(step.kernel, grid, step.arguments, device)


def _launch_with_tensors(step: Launch, values: Values) -> None:
    launch(step.kernel, step.grid, **{name: with_values(each, values) for name, each in step.arguments.items()})


def with_values(argument: Any, values: Values) -> Any:
    """The argument, with the tensors and numbers of one call in the place of what stood for them."""
    return rebuilt(argument, functools.partial(_value_of, values))


def _value_of(values: Values, leaf: Any) -> Any:
    if isinstance(leaf, Descriptor):
        base = _value_of(values, leaf.base)
        return TensorDescriptor(base, list(leaf.shape), list(leaf.strides), list(leaf.block_shape))
    if isinstance(leaf, Spec):
        return _tensor(leaf, values)
    return values[leaf.number] if isinstance(leaf, Scalar) else leaf


def _tensor(spec: Spec, values: Values) -> Tensor:
    buffer, shape, whole = spec.buffer, spec.shape, values[spec.buffer.number]
    if shape and type(length := shape[0]) is Length:
        shape = (values[length.multiples[1].number], *shape[1:])
    if buffer.is_scratch:
        # With a storage of its own, so that checked mode knows where it ends.
        storage = whole.untyped_storage()[buffer.start : buffer.start + buffer.nbytes]
        return whole.new_empty(0, dtype=spec.dtype).set_(storage, spec.offset, shape, spec.strides)
    if spec.offset == 0 and whole.shape == shape and whole.stride() == spec.strides:
        return whole
    return whole.as_strided(shape, spec.strides, whole.storage_offset() + spec.offset)


def _native_step(kernel: CompiledKernel, slots: list[Any], grid: Sequence[int], settings: Settings) -> NativeStep:
    patches, constants = [], slots.copy()
    for position, value in enumerate(slots):
        if type(value) is Spec:
            patches += [HEADER_WORDS + position, value.buffer.number]
            constants[position] = value.buffer.start + value.offset * value.dtype.itemsize
        elif type(value) is Scalar:
            if (kernel.slots[position].code == "d") != (value.kind is float):
                raise kernel.slots[position].refusal(value.kind.__name__)
            patches += [HEADER_WORDS + position, value.number]
            constants[position] = 0
    may_be_disjoint, pairs = _overlaps(kernel, slots)
    packed = kernel.packed(grid, constants, settings.threads(), may_be_disjoint)
    counts = [len(packed) // 8, len(patches) // 2, len(pairs) // 2]
    return NativeStep(array("q", counts + patches + pairs).tobytes() + packed, kernel)


def _overlaps(kernel: CompiledKernel, slots: Sequence[Any]) -> tuple[bool, list[int]]:
    """Whether the memory that should be a slot's own can be, and the pairs of arguments on which that depends."""
    if not kernel.exclusive:
        return True, []
    buffers = [slots[position].buffer for position in kernel.pointer_slots if type(slots[position]) is Spec]
    # A pointer that is given as a number could lead anywhere.
    if len(buffers) < len(kernel.pointer_slots):
        return False, []
    pairs = []
    for position in kernel.exclusive:
        if buffers.count(own := slots[position].buffer) > 1:
            return False, []
        for other in buffers if own.is_argument else ():
            if other.is_argument and other is not own:
                pairs += [own.number, other.number]
    return True, pairs
