"""Fits saved optimizer state and group options to live optimizers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, optim
from torch.optim import Optimizer

from tilewright.checkpoint.arguments import Request
from tilewright.checkpoint.contents import Contents, Group, OptimizerContents
from tilewright.checkpoint.planning.fitting import Receiver, is_torchs_kind
from tilewright.checkpoint.planning.following import REMEDY, Form, SavedOptimizer, State, differing_options
from tilewright.checkpoint.planning.outlining import outline
from tilewright.checkpoint.planning.rewriting import Whole
from tilewright.checkpoint.planning.transforms import Step
from tilewright.checkpoint.planning.weights import WeightsPlan
from tilewright.checkpoint.selection import idle_patterns
from tilewright.common.state_names import MASTER
from tilewright.common.tensors import is_distributed

# Older releases of torch lack these, so their absence does not mean another kind of optimizer.
_LATER_OPTIONS = frozenset({"foreach", "fused", "capturable", "differentiable", "maximize", "decoupled_weight_decay"})
# Paddle keeps beta2 ** (step + 1) in place of a step count.
BETA2_POWER = "beta2_pow_acc_0"
# The options of these do not tell them apart.
_SECOND_MOMENTS = {optim.Adamax: "exp_inf"} | dict.fromkeys(
    (optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam), "exp_avg_sq"
)


@dataclass(frozen=True)
class ParameterPlan:
    """With no `state`, the parameter starts afresh."""

    key: str
    param: Tensor
    group: int
    state: dict[str, State]


@dataclass
class OptimizerPlan:
    """For each live group that gets saved `options`, `origins` has the numbers of their optimizer and group."""

    optimizer: Optimizer
    parameters: list[ParameterPlan] = field(default_factory=list)
    options: dict[int, dict[str, Any]] = field(default_factory=dict)
    origins: dict[int, tuple[int, int]] = field(default_factory=dict)


class OptimizerPlanner:
    """Adds its problems to the plan of the weights."""

    def __init__(self, contents: Contents, request: Request, weights: WeightsPlan) -> None:
        self.contents, self.request, self.weights = contents, request, weights
        self.model, self.problems = request.model, weights.plan.problems
        self._positions: dict[Group, tuple[int, int]] = {}

    def plan(self) -> list[OptimizerPlan]:
        optimizers = self.request.optimizers
        if not optimizers:
            return []
        keys = [self.model.parameter_keys(optimizer) for optimizer in optimizers]
        carries = any(self._carried(tied) for groups in keys for group in groups for tied in group)
        saved = [SavedOptimizer(each, self.contents.weights) for each in self._saved()] if carries else []
        for index, each in enumerate(saved):
            self._positions |= {group: (index, number) for number, group in enumerate(each.contents.groups)}
        if self.request.strict:
            self.problems += idle_patterns(self.request.reset_state, self.model.entries)
        return [self._plan_one(index, *pair, saved) for index, pair in enumerate(zip(optimizers, keys, strict=True))]

    def _saved(self) -> list[OptimizerContents]:
        for_model, module = self.contents.for_model, self.model.module
        if for_model is None or module is None:
            return self.contents.optimizers()
        return for_model(outline(self.model, module, self.weights, self.request.optimizers)).optimizers()

    def _carried(self, tied: list[str]) -> list[Step | Whole]:
        """What a parameter is loaded from, unless its state is to be reset."""
        if any(map(self.request.reset_state.matches, tied)):
            return []
        return [value for key in tied if (value := self.weights.values.get(key)) is not None]

    def _plan_one(
        self, index: int, optimizer: Optimizer, keys: list[list[list[str]]], saved: list[SavedOptimizer]
    ) -> OptimizerPlan:
        result, plan = OptimizerPlan(optimizer), self.weights.plan
        # State goes by name. The position only decides between optimizers that share a parameter.
        candidates = [*saved[index : index + 1], *saved[:index], *saved[index + 1 :]]
        wanted = found = False
        for number, (group, group_keys) in enumerate(zip(optimizer.param_groups, keys, strict=True)):
            # Each saved group that this one draws on, with its optimizer and one of its keys.
            origins: dict[Group, tuple[SavedOptimizer, str]] = {}
            for param, tied in zip(group["params"], group_keys, strict=True):
                if not any(key in self.request.selection for key in tied):
                    continue
                steps, state = self._carried(tied), {}
                wanted |= bool(steps)
                if known := next(((each, step) for each in candidates for step in steps if each.knows(step)), None):
                    found, (origin, step) = True, known
                    receiver = Receiver(optimizer, optimizer.state.get(param, {}))
                    state = origin.follow(tied[0], step, self.problems, self.weights.deferred, receiver)
                    if state.keys() == {MASTER} and _needs_empty_state_to_start(optimizer):
                        state = {}
                    for saved_group in origin.groups_of(step):
                        origins.setdefault(saved_group, (origin, tied[0]))
                    self._check_state(optimizer, tied[0], param, state, bool(origin.contents.groups))
                result.parameters.append(ParameterPlan(tied[0], param, number, state))
                if state:
                    plan.state[tied[0]] = list(state)
                else:
                    plan.fresh.append(tied[0])
            if not group_keys and candidates:
                twins = candidates[0].contents.groups[number : number + 1]
                origins = {twin: (candidates[0], "") for twin in twins if not twin.keys}
            if origins:
                result.options[number] = self._options(optimizer, number, origins)
                result.origins[number] = self._positions[next(iter(origins))]
        if wanted and not found:
            plan.missing.append(f"optimizer {index}")
            if self.request.strict:
                self.problems.append(
                    f"missing: the checkpoint has no state for the {type(optimizer).__name__}; "
                    'leave the optimizer out, or pass reset_state=["**"]'
                )
        return result

    def _options(
        self, optimizer: Optimizer, number: int, origins: dict[Group, tuple[SavedOptimizer, str]]
    ) -> dict[str, Any]:
        name, first = type(optimizer).__name__, next(iter(origins))
        options = [origin.options(group) for group, (origin, _) in origins.items()]
        if difference := differing_options(options):
            keys = ", ".join(map(repr, dict.fromkeys(key for _, key in origins.values())))
            self.problems.append(
                f"group {number} of the {name} merges saved groups with unequal options: {difference} (see {keys}); "
                "keep the groups apart, or cover one side with reset_state=[...]"
            )
        kind = origins[first][0].contents.kind
        if kind != name and (lacking := sorted(optimizer.defaults.keys() - options[0].keys() - _LATER_OPTIONS)):
            saved = f"the saved {kind or 'optimizer'}, which has no {', '.join(lacking)}"
            self.problems.append(f"the {name} cannot go on from {saved}{REMEDY}")
        # A copy for each group, which may change its options on its own.
        return first.options.read(True)

    def _check_state(
        self, optimizer: Optimizer, key: str, param: Tensor, state: dict[str, State], has_options: bool
    ) -> None:
        live = optimizer.state.get(param, {})
        # A flat file has no options by which to tell its optimizer.
        is_alien = not has_options and ("exp_avg" in state) != ("betas" in optimizer.defaults)
        needed = _SECOND_MOMENTS.get(type(optimizer))
        if state.keys() - {MASTER} and (is_alien or (needed and needed not in state and "exp_avg" in state)):
            name = type(optimizer).__name__
            self.problems.append(f"the {name} cannot use the state {sorted(state)} of {key!r}{REMEDY}")
        elif _lacks_step_count(optimizer, state, has_options):
            self.problems.append(
                f"the moments of {key!r} have no step count, without which their bias correction would be wrong; add "
                f"it to the file, under the weight's key and '.step'{REMEDY}"
            )
        for name, (form, _) in state.items():
            if form is Form.OTHER and is_distributed(param) and name not in live:
                self.problems.append(
                    f"the optimizer state {name!r} of the sharded {key!r} is not shaped like its weight, so its "
                    "sharding is unknown; take one step before loading"
                )


def _lacks_step_count(optimizer: Optimizer, state: dict[str, State], has_options: bool) -> bool:
    """Some optimizers of other libraries count in their groups, and some, such as Lion, need no count.

    A hash table's moments need none either: an optimizer that has not counted yet clears them.
    """
    names = {name for name, (form, _) in state.items() if form is not Form.BY_KEY}
    is_adam = "betas" in optimizer.defaults and "exp_avg" in names and not names.isdisjoint(_SECOND_MOMENTS.values())
    return is_adam and names.isdisjoint({"step", BETA2_POWER}) and (is_torchs_kind(optimizer) or not has_options)


def _needs_empty_state_to_start(optimizer: Optimizer) -> bool:
    """Torch's own, SGD aside, make their moments only for a parameter that has no state at all."""
    return type(optimizer).__module__.startswith("torch.optim.") and not isinstance(optimizer, optim.SGD)
