"""Torch's schedulers keep values by the position of a parameter group, which a load may change."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.checkpoint.planning.optimizers import OptimizerPlan

_PER_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums")


def regrouped(target: Any, saved: Any, plans: Sequence[OptimizerPlan]) -> Any:
    """What `target` is to load. If it is a scheduler, each group gets the values of the one that it comes from."""
    plan = next((each for each in plans if each.optimizer is getattr(target, "optimizer", None)), None)
    if plan is None or len({index for index, _ in plan.origins.values()}) != 1:
        return saved
    return _moved(saved, target.state_dict(), {number: old for number, (_, old) in plan.origins.items()})


def _moved(saved: Any, own: Any, origins: Mapping[int, int]) -> Any:
    """A group that comes from none keeps its `own` values, as it keeps its options."""
    if not (isinstance(saved, dict) and isinstance(own, dict)):
        return saved
    moved = dict(saved)
    for name in (*_PER_GROUP, "_schedulers"):
        old, new = saved.get(name), own.get(name)
        if not (isinstance(old, list) and isinstance(new, list)):
            continue
        if name == "_schedulers":
            if len(old) == len(new):
                moved[name] = [_moved(*pair, origins) for pair in zip(old, new, strict=True)]
        elif len(old) > max(origins.values()):
            moved[name] = [old[origins[number]] if number in origins else value for number, value in enumerate(new)]
    return moved
