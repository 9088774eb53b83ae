"""Runs modules' own code for real, once a rehearsal has shown that it accepts the checkpoint."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from tilewright.checkpoint.filling import Fill
from tilewright.checkpoint.hooks import walking
from tilewright.checkpoint.hooks.handover import Arrival
from tilewright.checkpoint.hooks.rehearsal import Migration
from tilewright.checkpoint.hooks.stand_ins import StandIn, realized
from tilewright.common.tensors import is_distributed


class Replay:
    """Making one reads what the code will use, and changes nothing."""

    def __init__(self, migration: Migration) -> None:
        self._handover = migration.handover
        self._ready = {key: self._handover.read(key) for key in migration.eager}
        self._parameters = self._named_parameters()
        self._missing: list[str] = []
        self._unexpected: list[str] = []

    def run(self) -> None:
        """Loads through the modules' code, and then runs their post-hooks, as `load_state_dict` does."""
        model = self._handover.model.module
        if model is None:
            return
        for stand_in in self._walk_roots():
            # A hook may have kept one.
            realized(stand_in())
        if not self._handover.by_override:
            walking.run_post_hooks(model, self._missing, self._unexpected)

    def follow_replaced_parameters(self, optimizers: Sequence[Optimizer]) -> None:
        """An optimizer would go on training a parameter that the model no longer has."""
        now = self._named_parameters()
        kept = set(now.values())
        replaced = {old: now[name] for name, old in self._parameters.items() if name in now and old not in kept}
        for optimizer in optimizers if replaced else ():
            for group in optimizer.param_groups:
                group["params"][:] = [replaced.get(param, param) for param in group["params"]]
            for old in replaced.keys() & optimizer.state.keys():
                optimizer.state[replaced[old]] = optimizer.state.pop(old)

    def _walk_roots(self) -> list[weakref.ref[StandIn]]:
        states, values = self._handover.states(self._ready)
        run_root = self._handover.walk(values, self._deliver)
        for root, state in states.items():
            walk = run_root(root, state)
            if walk.errors:
                raise RuntimeError("; ".join(walk.errors))
            self._missing += walk.missing
            self._unexpected += walk.unexpected
        return [weakref.ref(value) for value in values.values() if isinstance(value, StandIn)]

    def _deliver(self, arrival: Arrival) -> bool:
        if arrival.value is not arrival.target:
            if is_distributed(arrival.value):
                return False
            Fill(arrival.key, arrival.target, self._handover.step_of(arrival)).run()
        return True

    def _named_parameters(self) -> dict[str, Tensor]:
        return {
            name: param
            for root, module in self._handover.roots.items()
            for name, param in module.named_parameters(root, remove_duplicate=False)
        }
