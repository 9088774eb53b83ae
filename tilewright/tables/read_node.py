"""The node of autograd for a `Reading`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from tilewright.runtime.torch_private import is_graph_kept, tensor_version, will_engine_execute_node
from tilewright.tables.reading import Feature, Reading


def read_together(features: Sequence[Feature], mode: str | None, is_sparse: bool) -> dict[str, Tensor]:
    """The tables have one dtype and device. With a `mode` they are read in bags, of which each feature has some."""
    by_table: dict[int, list[Feature]] = {}
    # Autograd would add up the gradients of a table's features from the last to the first.
    for feature in reversed(features):
        by_table.setdefault(id(feature.weight), []).append(feature)
    reading = Reading(list(by_table.values()), mode, is_sparse)
    weights = [each[0].weight for each in reading.by_table]
    sample_weights = [each.sample_weights for each in reading.features if each.sample_weights is not None]
    results = _Read.apply(reading, *weights, *sample_weights)
    return {feature.name: result for feature, result in zip(reading.features, results, strict=True)}


class _Read(torch.autograd.Function):
    """Its inputs are the weight of each table, and then the sample weights of the features that have them.

    Each result may have a backward pass of its own. `waiting` numbers those that have not had theirs.
    """

    @staticmethod
    def forward(ctx: Any, reading: Reading, *inputs: Tensor) -> tuple[Tensor, ...]:
        results, features, needs = reading.forward(), reading.features, iter(ctx.needs_input_grad[1:])
        trains_table = [need for each, need in zip(reading.by_table, needs, strict=False) for _ in each]
        ctx.trains_weights = trains_weights = [each.sample_weights is not None and next(needs) for each in features]
        ctx.reading, ctx.waiting = reading, {n for n in range(len(results)) if trains_table[n] or trains_weights[n]}
        ctx.set_materialize_grads(False)
        # The gradient of sample weights reads the table again.
        plain = [each.weight for each in compress(features, trains_weights) if each.claim is None]
        reading.versions = [(weight, tensor_version(weight)) for weight in plain if not weight.is_inference()]
        if len(ctx.waiting) < len(results):
            ctx.mark_non_differentiable(*[each for number, each in enumerate(results) if number not in ctx.waiting])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        found: list[Tensor | None] = [None] * (len(ctx.needs_input_grad) - 1)
        if not (reached := {number for number, grad in enumerate(grads) if grad is not None}):
            return None, *found
        if torch.is_grad_enabled():
            raise NotImplementedError("A TableCollection has no second derivatives. For those, call its tables")
        reading = _take_reading(ctx, reached)
        tables = len(reading.by_table)
        if any(ctx.trains_weights[number] for number in reached):
            if any(tensor_version(weight) != version for weight, version in reading.versions):
                raise RuntimeError("A table was modified by an inplace operation before its weights' backward pass")
            found[tables:] = reading.sample_weight_gradients(_only(grads, ctx.trains_weights))
        accumulators = [node for node, _ in ctx.next_functions[:tables]]
        if any(is_wanted := list(map(_is_wanted, accumulators))):
            by_feature = [wanted for wanted, each in zip(is_wanted, reading.by_table, strict=True) for _ in each]
            found[:tables] = reading.table_gradients(_only(grads, by_feature), accumulators)
        return None, *found


def _take_reading(ctx: Any, reached: set[int]) -> Reading:
    if not reached <= ctx.waiting:
        raise RuntimeError(
            "Trying to backward through a result of a TableCollection a second time. Pass retain_graph=True the first"
        )
    reading = ctx.reading
    if not is_graph_kept():
        ctx.waiting -= reached
        if not ctx.waiting:
            ctx.reading = None
    return reading


def _is_wanted(node: Any) -> bool:
    """Whether this backward pass has a use for the gradient that would go to `node`."""
    try:
        return node is not None and will_engine_execute_node(node)
    except RuntimeError:
        # Torch refuses the question about a leaf whose gradient `torch.autograd.grad` is to return.
        return True


def _only(grads: Sequence[Tensor | None], wanted: Sequence[bool]) -> list[Tensor | None]:
    return [grad if is_wanted else None for grad, is_wanted in zip(grads, wanted, strict=True)]
