"""One application of one rule: from its sources to its targets, by shapes alone."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch

from tilewright.checkpoint.boxes import Box, Shape
from tilewright.checkpoint.planning.transforms import Assembled, Cast, Part, Permuted, Reshaped, Step, can_cast
from tilewright.checkpoint.rules.rule import Kind, Match, Options, Rule
from tilewright.common.dtypes import dtype_name

# Reading recurses through the steps of a tensor.
MOST_STEPS = 100


class Misfit(Exception):
    """The tensors do not suit the rule."""


def apply(rule: Rule, match: Match, sources: Sequence[Step], wanted: Sequence[Shape | None]) -> list[Step]:
    """`wanted` has the model's shape for each target, or None for a name that the model lacks."""
    options = rule.options
    transposed = rule.transposed * len(sources) if rule.kind is Kind.STACK else rule.transposed
    steps = [prepared(*each, options) for each in zip(match.sources, sources, transposed, strict=True)]
    if max(step.depth for step in steps) > MOST_STEPS:
        raise Misfit(f"{match.sources[0]!r} goes through more than {MOST_STEPS} operations")
    if rule.kind is Kind.MERGE:
        return [_merged(match.sources, steps, options)]
    if rule.kind is Kind.SPLIT:
        return _split(match, steps[0], wanted, options)
    if rule.kind is Kind.STACK:
        return [_stacked(match.sources, steps, options.stack or 0)]
    if rule.kind is Kind.UNSTACK:
        return _unstacked(steps[0], checked_axis(match.sources[0], steps[0].shape, options.stack or 0))
    if options.resize is not None:
        return [_resized(match, steps[0], wanted[0], options.resize, options.sizes)]
    return steps * len(match.targets)


def prepared(key: str, step: Step, transposed: bool, options: Options) -> Step:
    """What happens to each source before it is merged, split, stacked or resized."""
    if options.column_major:
        step = Permuted(_reshaped(key, step, step.shape[::-1]), tuple(reversed(range(len(step.shape)))))
    if transposed:
        if len(step.shape) != 2:
            raise Misfit(f"^T needs two dimensions, and {key!r} is {list(step.shape)}")
        step = Permuted(step, (1, 0))
    if options.permute is not None:
        order = tuple(axis + len(step.shape) if axis < 0 else axis for axis in options.permute)
        if sorted(order) != list(range(len(step.shape))):
            raise Misfit(f"permute={list(options.permute)} is no order of the axes of {key!r}, {list(step.shape)}")
        step = Permuted(step, order)
    if options.reshape is not None:
        step = _reshaped(key, step, options.reshape)
    if options.dtype is not None and (dtype := getattr(torch, options.dtype)) != step.dtype:
        if not can_cast(step.dtype, dtype):
            raise Misfit(f"{key!r} is {dtype_name(step.dtype)}, which torch cannot convert to {options.dtype}")
        step = Cast(step, dtype)
    return step


def checked_axis(key: str, shape: Shape, axis: int, new_axes: int = 0) -> int:
    count = len(shape) + new_axes
    if not -count <= axis < count:
        raise Misfit(f"axis {axis} is out of range for {key!r}, which is {list(shape)}")
    return axis % count


def _reshaped(key: str, step: Step, written: Shape) -> Step:
    count, known = math.prod(step.shape), math.prod(n for n in written if n != -1)
    shape = tuple(count // known if n == -1 and known else n for n in written)
    if math.prod(shape) != count or -1 in shape:
        raise Misfit(f"{key!r} is {list(step.shape)}, which cannot be reshaped to {list(written)}")
    result = Reshaped(step, shape)
    if step.has_gaps and not result.keeps_boxes:
        raise Misfit(f"{key!r} has new rows from resize=; reshape it first")
    return result


def _merged(keys: Sequence[str], steps: Sequence[Step], options: Options) -> Step:
    first = steps[0]
    axis = checked_axis(keys[0], first.shape, options.axis)
    _check_alike(keys, steps, apart_from=axis)
    lengths = [step.shape[axis] for step in steps]
    whole = Box.whole(first.shape).along(axis, 0, sum(lengths))
    parts: list[Part] = [
        (steps[index], whole.along(axis, own, length), whole.along(axis, fused, length).start)
        for index, own, fused, length in _interleaved(keys, lengths, options)
    ]
    return Assembled(whole.size, first.dtype, parts)


def _split(match: Match, step: Step, wanted: Sequence[Shape | None], options: Options) -> list[Step]:
    axis = checked_axis(match.sources[0], step.shape, options.axis)
    lengths = _split_lengths(match, step.shape, axis, wanted, options)
    if sum(lengths) != step.shape[axis]:
        raise Misfit(
            f"{match.sources[0]!r} is {list(step.shape)}, and on axis {axis} its parts have the sizes {lengths}, "
            f"which add up to {sum(lengths)}"
            + ("" if options.sizes else "; if later rules change their shapes, give sizes=[...]")
        )
    whole = Box.whole(step.shape)
    parts: list[list[Part]] = [[] for _ in lengths]
    for index, own, fused, length in _interleaved(match.targets, lengths, options):
        parts[index].append((step, whole.along(axis, fused, length), whole.along(axis, own, length).start))
    return [Assembled(whole.along(axis, 0, n).size, step.dtype, own) for n, own in zip(lengths, parts, strict=True)]


def _split_lengths(
    match: Match, shape: Shape, axis: int, wanted: Sequence[Shape | None], options: Options
) -> list[int]:
    if options.sizes is not None:
        return list(options.sizes)
    if options.heads is not None and None in wanted:
        heads, kv_heads = options.heads
        head_size = shape[axis] // (heads + 2 * kv_heads)
        return [heads * head_size, kv_heads * head_size, kv_heads * head_size]
    lengths = []
    for key, target in zip(match.targets, wanted, strict=True):
        if target is None:
            raise Misfit(f"{key!r} is no key of a model, so its size is unknown; give sizes=[...]")
        if len(target) != len(shape):
            raise Misfit(f"{match.sources[0]!r} is {list(shape)}, and {key!r} is {list(target)}; give sizes=[...]")
        lengths.append(target[axis])
    return lengths


def _interleaved(keys: Sequence[str], lengths: Sequence[int], options: Options) -> Iterator[tuple[int, int, int, int]]:
    """Each run of a fused tensor: whose it is, where it starts in that part and in the whole, and its length."""
    rounds = options.interleave
    if options.heads is not None:
        heads, rounds = options.heads
        if lengths[0] % heads or lengths[0] * rounds != lengths[1] * heads:
            raise Misfit(
                f"{keys[0]!r} and {keys[1]!r} have {lengths[0]} and {lengths[1]} rows, "
                f"which are not {heads} and {rounds} heads of one size"
            )
    for key, length in zip(keys, lengths, strict=True):
        if length % rounds:
            raise Misfit(f"the {length} rows of {key!r} do not divide into {rounds} equal parts")
    fused = 0
    for turn in range(rounds if any(lengths) else 1):
        for index, length in enumerate(lengths):
            yield index, turn * length // rounds, fused, length // rounds
            fused += length // rounds


def _stacked(keys: Sequence[str], steps: Sequence[Step], axis: int) -> Step:
    shape = steps[0].shape
    axis = checked_axis(keys[0], shape, axis, new_axes=1)
    _check_alike(keys, steps)
    layer = Box.whole((*shape[:axis], 1, *shape[axis:]))
    parts = [(Reshaped(step, layer.size), layer, layer.along(axis, at, 1).start) for at, step in enumerate(steps)]
    return Assembled(layer.along(axis, 0, len(steps)).size, steps[0].dtype, parts)


def _unstacked(step: Step, axis: int) -> list[Step]:
    whole, shape = Box.whole(step.shape), (*step.shape[:axis], *step.shape[axis + 1 :])
    layers = [whole.along(axis, at, 1) for at in range(step.shape[axis])]

    def parts(layer: Box) -> list[Part]:
        # Going past a stack keeps each layer from depending on all of its members.
        return (step.parts_in(layer) if isinstance(step, Assembled) else []) or [(step, layer, whole.start)]

    return [Reshaped(Assembled(layer.size, step.dtype, parts(layer)), shape) for layer in layers]


def _resized(match: Match, step: Step, wanted: Shape | None, axis: int, sizes: Shape | None) -> Step:
    axis = checked_axis(match.sources[0], step.shape, axis)
    if sizes is not None:
        length = sizes[0]
    elif wanted is not None and len(wanted) == len(step.shape):
        length = wanted[axis]
    else:
        raise Misfit(f"{match.targets[0]!r} is no {len(step.shape)}-D tensor of a model; give its size as sizes=[...]")
    if length == step.shape[axis]:
        return step
    overlap = Box.whole(step.shape).along(axis, 0, min(length, step.shape[axis]))
    return Assembled(overlap.along(axis, 0, length).size, step.dtype, [(step, overlap, overlap.start)])


def _check_alike(keys: Sequence[str], steps: Sequence[Step], apart_from: int | None = None) -> None:
    def outline(step: Step) -> list[int | None]:
        return [None if axis == apart_from else n for axis, n in enumerate(step.shape)]

    for key, step in zip(keys, steps, strict=True):
        if outline(step) != outline(steps[0]):
            raise Misfit(f"{keys[0]!r} is {list(steps[0].shape)} and {key!r} is {list(step.shape)}, which do not join")
        if step.dtype != steps[0].dtype:
            dtypes = f"{keys[0]!r} is {dtype_name(steps[0].dtype)} and {key!r} is {dtype_name(step.dtype)}"
            raise Misfit(f"{dtypes}; give dtype=")
