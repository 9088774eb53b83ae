"""Carries out a plan. All that can be refused comes before the first write to a model or optimizer."""

from __future__ import annotations

import contextlib
import copy
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.nn import Module

from tilewright.checkpoint import interrupts, meta
from tilewright.checkpoint.arguments import Request
from tilewright.checkpoint.contents import Contents
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.filling import Fill, verify_all
from tilewright.checkpoint.hooks.rehearsal import Migration
from tilewright.checkpoint.hooks.replay import Replay
from tilewright.checkpoint.hooks.stand_ins import without_memory
from tilewright.checkpoint.live import is_plain_entry
from tilewright.checkpoint.optimizer_update import OptimizerUpdate
from tilewright.checkpoint.planning.following import read_entry
from tilewright.checkpoint.planning.load_plan import plan_load
from tilewright.checkpoint.planning.plan import Report
from tilewright.checkpoint.planning.rewriting import unwrapped
from tilewright.checkpoint.planning.transforms import Step
from tilewright.checkpoint.ranks import Ranks
from tilewright.checkpoint.schedules import regrouped
from tilewright.checkpoint.tables.restoring import table_writes


class Load:
    """Making one plans, allocates and verifies, and changes nothing."""

    def __init__(self, name: str, contents: Contents, request: Request, ranks: Ranks) -> None:
        self._request, self._ranks = request, ranks
        planned = plan_load(contents, request, ranks)
        plan = planned.weights.plan
        planned.weights.check(f"{name} was not loaded")
        migration = planned.weights.migration
        assert migration is not None
        self._fills: list[Fill] = []
        self._homes: dict[Tensor, Tensor] = {}
        # The extra state of modules that have no loading code of their own.
        self._extra_states: dict[str, Any] = {}
        replayed = self._prepare_weights(planned.weights.values, migration)
        self._replay = Replay(migration)
        self._table_writes = table_writes(request.model, planned)
        future = self._homes | self._reshaped(migration)
        self._updates = [OptimizerUpdate(each, future) for each in planned.optimizers]
        self._fills += [fill for update in self._updates for fill in update.fills]
        self._objects = [
            (what, target, regrouped(target, saved.read(True), planned.optimizers))
            for what, target, saved in planned.objects
        ]
        # Modules get their extra state again after their weights. This first time lets them refuse it.
        extra_states = self._extra_states | migration.extra_states
        self._owners = request.model.extra_state_owners() if extra_states else {}
        self._objects += [
            (f"the module of {key!r}", _extra_state_of(module), copy.deepcopy(extra_states[key]))
            for key, module in self._owners.items()
            if key in extra_states
        ]
        extra = {} if contents.extra is None else contents.extra.read(True)
        self._report = Report(extra, plan.missing, plan.unexpected, plan.fresh, plan.on_meta)
        verify_all(self._fills + replayed)

    def run(self) -> Report:
        """Ctrl-C waits for the end of this, since a model that is half written is of no use."""
        with interrupts.held():
            self._load_objects()
            self._ranks.agree(self._write, interruptible=False)
        return self._report

    def _prepare_weights(self, values: dict[str, Any], migration: Migration) -> list[Fill]:
        """Returns fills like those that the replay will run, to be verified."""
        model = self._request.model
        done, replayed = set(), []
        empty = {key: tensor for key, tensor in model.memory_of(values).items() if tensor.is_meta}
        meta.check_swappable(model.module, empty)
        for key, tensor in empty.items():
            if tensor not in self._homes:
                self._homes[tensor] = meta.with_memory(tensor, self._request.device)
            if key in migration.computed:
                # Code that keeps a tensor's own values must not find leftovers there.
                self._homes[tensor].detach().zero_()
        for key, value in values.items():
            target = model.entries[key]
            if key in model.tables or key in migration.extra_states:
                continue
            if not (is_plain_entry(key, target) and isinstance(value, Step)):
                self._extra_states[key] = read_entry(unwrapped(value))
            elif key in migration.supplies:
                replayed.append(Fill(key, migration.reshaped.get(key, target), value))
            elif (first := model.ties[key][0]) not in done:
                done.add(first)
                self._fills.append(Fill(key, self._homes.get(target, target), value))
        return replayed

    def _reshaped(self, migration: Migration) -> dict[Tensor, Tensor]:
        """What optimizers must take for the tensors that a module's code will give another shape."""
        tensors = {self._request.model.entries[key]: new for key, new in migration.reshaped.items()}
        return {
            old: without_memory(new.shape, new.dtype, self._homes.get(old, old).device) for old, new in tensors.items()
        }

    def _load_objects(self) -> None:
        """Only an object can tell whether a state suits it, so these go first, and are put back if one refuses."""
        undo = []

        def load_each() -> None:
            for what, target, state in self._objects:
                try:
                    undo.append((target, copy.deepcopy(target.state_dict())))
                    target.load_state_dict(state)
                except Exception as error:
                    raise CheckpointError(f"{what} refused what was saved: {type(error).__name__}: {error}") from error

        try:
            self._ranks.agree(load_each, interruptible=False)
        except BaseException:
            for target, state in reversed(undo):
                # One that refuses its own state must not keep the others from theirs, nor hide the cause.
                with contextlib.suppress(Exception):
                    target.load_state_dict(state)
            raise

    def _write(self) -> None:
        for fill in self._fills:
            fill.run()
        # The fills refer to the new tensors, and a tensor that is referred to cannot be swapped.
        self._fills.clear()
        for update in self._updates:
            update.fills.clear()
        meta.swap_in(self._request.model.module, self._homes)
        for write in self._table_writes:
            write()
        try:
            for key in filter(self._extra_states.__contains__, self._owners):
                self._owners[key].set_extra_state(self._extra_states[key])
            self._replay.run()
        except Exception as error:
            raise CheckpointError(
                f"The checkpoint was loaded, but a load hook of the model failed: {type(error).__name__}: {error}"
            ) from error
        finally:
            for update in self._updates:
                update.install()
            self._replay.follow_replaced_parameters(self._request.optimizers)


def _extra_state_of(module: Module) -> SimpleNamespace:
    return SimpleNamespace(state_dict=module.get_extra_state, load_state_dict=module.set_extra_state)
