"""The whole plan of one rank's load."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch.nn.parameter import is_lazy

from tilewright.checkpoint.arguments import Request
from tilewright.checkpoint.contents import Contents, Opaque
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.planning.following import REMEDY
from tilewright.checkpoint.planning.optimizers import OptimizerPlan, OptimizerPlanner
from tilewright.checkpoint.planning.transforms import Step
from tilewright.checkpoint.planning.weights import WeightsPlan, plan_weights
from tilewright.checkpoint.ranks import Ranks
from tilewright.checkpoint.rng import Generators
from tilewright.checkpoint.rules.suggestions import hint
from tilewright.checkpoint.tables.entries import Keyed
from tilewright.checkpoint.tensors import identity, local_tensor


@dataclass(frozen=True)
class LoadPlan:
    """Each of `objects` is a name for errors, something with `load_state_dict`, and what it gets."""

    weights: WeightsPlan
    optimizers: list[OptimizerPlan]
    objects: list[tuple[str, Any, Opaque]]


def plan_load(contents: Contents, request: Request, ranks: Ranks) -> LoadPlan:
    if any(type(entry) is Keyed for entry in contents.weights.values()):
        raise CheckpointError("This is an export for serving, which no model loads. Open it with tw.nn.MappedEmbedding")
    weights = plan_weights(contents, request)
    _check_meta(request, weights)
    optimizers = OptimizerPlanner(contents, request, weights).plan()
    _check_computed(request, weights)
    return LoadPlan(weights, optimizers, _plan_objects(contents, request, ranks, weights))


def _check_computed(request: Request, weights: WeightsPlan) -> None:
    """State cannot follow a weight through a module's own code, and must not be dropped silently."""
    computed = {} if weights.migration is None else weights.migration.computed
    for key in weights.plan.fresh:
        if computed.get(key) and not any(map(request.reset_state.matches, request.model.ties[key])):
            weights.plan.problems.append(
                f"its module's loading code computes {key!r}, so its optimizer state cannot follow{REMEDY}"
            )


def _check_meta(request: Request, weights: WeightsPlan) -> None:
    model, plan = request.model, weights.plan
    loaded = model.memory_of(weights.values)
    for key in [key for key, tensor in loaded.items() if is_lazy(tensor)]:
        if loaded.pop(key).is_meta:
            plan.problems.append(f"{key!r} is lazy and on the meta device. Build its module on a real device")
    empty = {key: weights.values[key] for key, tensor in loaded.items() if local_tensor(tensor).is_meta}
    if request.device is None:
        if empty:
            plan.problems.append(f"{next(iter(empty))!r} is on the meta device; device=... gives the model memory")
        return
    for key, value in empty.items():
        if isinstance(value, Step) and value.has_gaps:
            plan.problems.append(f"{key!r} has new rows, and on the meta device the model has no values for them")
    filled = {identity(loaded[key]) for key in empty}
    held = model.tensors() | model.attributes()
    plan.on_meta = [key for key, each in held.items() if each.is_meta and identity(each) not in filled]
    if request.strict:
        plan.problems += [f"{key!r} is not loaded, and would stay on the meta device" for key in plan.on_meta]


def _plan_objects(
    contents: Contents, request: Request, ranks: Ranks, weights: WeightsPlan
) -> list[tuple[str, Any, Opaque]]:
    plan, objects = weights.plan, []
    for name, target in request.state.items():
        saved, what = contents.state.get(name, []), f"state[{name!r}]"
        if name in contents.inert_state:
            plan.problems.append(f"{what} {contents.inert_state[name]}")
        elif not saved:
            plan.missing.append(what)
            if request.strict:
                plan.problems.append(f"missing: the checkpoint has no {what}{hint(name, contents.state)}")
        elif len(saved) not in (1, ranks.count):
            plan.problems.append(f"{what} differed between {len(saved)} ranks, so it cannot load on {ranks.count}")
        else:
            objects.append((what, target, saved[ranks.index % len(saved)]))
    if request.rng and not contents.rng:
        plan.problems.append("the checkpoint has no RNG state; it was saved without rng=True")
    # A rank that did not exist then keeps its own generators: a copy of another's would repeat that one's draws.
    if request.rng is not False and ranks.index < len(contents.rng):
        objects.append(("the RNG state", Generators(), contents.rng[ranks.index]))
    return objects
