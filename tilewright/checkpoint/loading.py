"""Carries out a plan. All that can be refused comes before the first write to a model or optimizer."""

from __future__ import annotations

import contextlib
import copy
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import _IncompatibleKeys

from tilewright.checkpoint import interrupts, meta
from tilewright.checkpoint.contents import Contents
from tilewright.checkpoint.errors import CheckpointError, refusal
from tilewright.checkpoint.filling import Fill, verify_all
from tilewright.checkpoint.live import is_plain_entry
from tilewright.checkpoint.optimizer_update import OptimizerUpdate
from tilewright.checkpoint.planning.following import read_entry
from tilewright.checkpoint.planning.load_plan import Request, plan_load
from tilewright.checkpoint.planning.plan import Report
from tilewright.checkpoint.planning.transforms import Step
from tilewright.checkpoint.planning.weights import unwrapped
from tilewright.checkpoint.ranks import Ranks
from tilewright.checkpoint.schedules import regrouped
from tilewright.checkpoint.tables.restoring import table_writes
from tilewright.checkpoint.tensors import identity
from tilewright.tables.streaming import tables_left_out


class Load:
    """Making one plans, allocates and verifies, and changes nothing."""

    def __init__(self, name: str, contents: Contents, request: Request, ranks: Ranks) -> None:
        self._request, self._ranks = request, ranks
        planned = plan_load(contents, request, ranks)
        plan = planned.weights.plan
        if problems := [*plan.problems, *filter(None, (test() for test in planned.weights.deferred))]:
            raise refusal(f"{name} was not loaded", problems)
        self._fills: list[Fill] = []
        self._homes: dict[Tensor, Tensor] = {}
        self._handed_over: dict[str, Any] = {}
        self._prepare_weights(planned.weights.values)
        self._table_writes = table_writes(request.model, planned)
        self._updates = [OptimizerUpdate(each, lambda key: self._homes.get(key, key)) for each in planned.optimizers]
        self._fills += [fill for update in self._updates for fill in update.fills]
        self._objects = [
            (what, target, regrouped(target, saved.read(True), planned.optimizers))
            for what, target, saved in planned.objects
        ]
        # Modules get their extra state again after their weights. This first time lets them refuse it.
        self._objects += [
            (f"the module of {key!r}", _ExtraState(module), copy.deepcopy(self._handed_over[key]))
            for key, module in (request.model.extra_state_owners() if self._handed_over else {}).items()
            if key in self._handed_over
        ]
        extra = {} if contents.extra is None else contents.extra.read(True)
        self._report = Report(extra, plan.missing, plan.unexpected, plan.fresh, plan.on_meta)
        verify_all(self._fills)

    def run(self) -> Report:
        """Ctrl-C waits for the end of this, since a model that is half written is of no use."""
        with interrupts.held():
            self._load_objects()
            self._ranks.agree(self._write, interruptible=False)
        return self._report

    def _prepare_weights(self, values: dict[str, Any]) -> None:
        model = self._request.model
        own_memory = {identity(tensor) for tensor in model.tensors().values()}
        done = set()
        loaded = model.memory_of(values)
        meta.check_swappable(model.module, {key: tensor for key, tensor in loaded.items() if tensor.is_meta})
        for key, value in values.items():
            target = model.entries[key]
            if key in model.tables:
                if target.weight.is_meta and target.weight not in self._homes:
                    self._homes[target.weight] = meta.with_memory(target.weight, self._request.device)
            elif not (is_plain_entry(key, target) and isinstance(value, Step)):
                self._handed_over[key] = read_entry(unwrapped(value))
            elif (first := model.ties[key][0]) not in done:
                done.add(first)
                if identity(target) not in own_memory:
                    # A hook of the module made this tensor, so only the module knows where its values go.
                    self._handed_over[key] = target
                if target.is_meta:
                    self._homes[target] = meta.with_memory(target, self._request.device)
                self._fills.append(Fill(key, self._homes.get(target, target), value))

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
            self._tell_module()
        except Exception as error:
            raise CheckpointError(
                f"The checkpoint was loaded, but a load hook of the model failed: {type(error).__name__}: {error}"
            ) from error
        finally:
            for update in self._updates:
                update.install()

    def _tell_module(self) -> None:
        """Lets modules bring what they derive from their weights up to date, as after `load_state_dict`."""
        model = self._request.model
        if model.module is None:
            return
        if self._handed_over:
            with tables_left_out():
                state = model.module.state_dict()
                state.update({model.raw_keys[key]: value for key, value in self._handed_over.items()})
                model.module.load_state_dict(state)
            return
        # Torch's own way there takes time quadratic in the children of a module.
        for module in reversed(list(model.module.modules())):
            for hook in list(module._load_state_dict_post_hooks.values()):
                hook(module, _IncompatibleKeys([], []))


class _ExtraState:
    def __init__(self, module: Module) -> None:
        self.state_dict, self.load_state_dict = module.get_extra_state, module.set_extra_state
