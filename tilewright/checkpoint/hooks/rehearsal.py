"""Finds out what modules' own code makes of a checkpoint, and changes nothing."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from tilewright.checkpoint import interrupts
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.filling import Fill
from tilewright.checkpoint.hooks import walking
from tilewright.checkpoint.hooks.handover import Arrival, Handover, fitted
from tilewright.checkpoint.hooks.sandbox import Copies, sandbox
from tilewright.checkpoint.hooks.stand_ins import StandIn, realized
from tilewright.checkpoint.live import is_plain_entry, prefixed_modules
from tilewright.checkpoint.planning.rewriting import Supply
from tilewright.checkpoint.planning.transforms import Source, Step
from tilewright.checkpoint.tensors import local_box, local_tensor
from tilewright.checkpoint.values import Held, same_bits
from tilewright.common.tensors import is_distributed


@dataclass
class Migration:
    """What a rehearsal showed. Keys are the model's, except in `taken`, `used` and `eager`, which are supplied ones."""

    handover: Handover
    # What reaches each key, in place of the supplies that were `taken`.
    supplies: dict[str, Supply] = field(default_factory=dict)
    taken: set[str] = field(default_factory=set)
    # Those of `taken` that reach a key as they are.
    used: set[str] = field(default_factory=set)
    # What the code needs as real tensors. The rest is streamed.
    eager: set[str] = field(default_factory=set)
    # The new shape and dtype of tensors that the code changes, as tensors on `meta`.
    reshaped: dict[str, Tensor] = field(default_factory=dict)
    # Values that only the code can give, each with whether it may have made them of stored ones.
    computed: dict[str, bool] = field(default_factory=dict)
    # Keys whose dtype the code converts.
    converted: set[str] = field(default_factory=set)
    # Keys that their module does without.
    excused: set[str] = field(default_factory=set)
    extra_states: dict[str, Any] = field(default_factory=dict)
    # What the code reports of names that are neither supplied nor the model's.
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def rehearse(handover: Handover) -> Migration:
    result = Migration(handover)
    model = handover.model.module
    if model is not None and handover.roots:
        # Ctrl-C could strike on the way out of the sandbox.
        with interrupts.held(), sandbox(model) as copies:
            _Rehearsal(result, model, copies).run()
    return result


class _Rehearsal:
    def __init__(self, result: Migration, model: Module, copies: Copies) -> None:
        self._result, self._handover, self._copies = result, result.handover, copies
        self._model = self._handover.model
        self._arrivals: dict[str, Arrival] = {}
        self._lazy = {key for key, value in self._model.entries.items() if is_lazy(value)}
        self._states, self._values = self._handover.states({})
        self._unread = {key for key, value in self._values.items() if isinstance(value, StandIn)}
        walking.mute_wrappers_post_hooks(model)
        for key, owner in self._model.extra_state_owners().items():
            # `set_extra_state` could change anything. The load calls it separately, and undoes that if it fails.
            vars(owner)["set_extra_state"] = functools.partial(self._note_extra_state, key)

    def run(self) -> None:
        handover, result = self._handover, self._result
        run_root = handover.walk(self._values, self._deliver)
        missing: list[str] = []
        unexpected: list[str] = []
        failed = False
        for root, state in self._states.items():
            try:
                with self._copies:
                    walk = run_root(root, state)
                    if (walk.missing or walk.unexpected) and not handover.by_override:
                        walking.run_post_hooks(handover.roots[root], walk.missing, walk.unexpected)
            except CheckpointError:
                raise
            except Exception as error:
                result.problems.append(f"{self._name(root)} refused what was saved: {type(error).__name__}: {error}")
                failed = True
            else:
                result.problems += [f"{self._name(root)} refused what was saved: {each}" for each in walk.errors]
                missing += walk.missing
                unexpected += walk.unexpected
        if not failed:
            self._conclude(missing, list(dict.fromkeys(map(handover.clean, unexpected))))

    def _name(self, root: str) -> str:
        name = self._handover.clean(root)[:-1]
        return f"the loading code of {name!r}" if name else "the model's loading code"

    def _note_extra_state(self, key: str, state: Any) -> None:
        if key not in self._handover.spared:
            self._result.extra_states[key] = realized(state)

    def _deliver(self, arrival: Arrival) -> bool:
        key, target, value, _ = arrival
        if not isinstance(value, StandIn) and is_distributed(value):
            return False
        if value is target and arrival.origin is None:
            return True
        fits = _can_copy(value, target)
        if fits and value is not target:
            # Not a reference to a tensor that a later hook may change in place.
            kept = arrival if isinstance(value, StandIn) else arrival._replace(value=value.detach().clone())
            self._copies.write_later(target, lambda copy: self._write(kept, copy))
        self._arrivals[key] = arrival
        # The plan reports a wrong shape for the keys that it lists, and torch reports it for any other.
        return fits or key in self._model.entries

    def _write(self, arrival: Arrival, copy: Tensor) -> None:
        Fill(arrival.key, copy, self._handover.step_of(arrival._replace(target=copy))).run(verify=True)

    def _conclude(self, missing: list[str], unexpected: list[str]) -> None:
        handover, result, entries = self._handover, self._result, self._model.entries
        was_read = {key for key in self._unread if not isinstance(self._values[key], StandIn)}
        result.taken = handover.given.keys() - set(unexpected)
        result.unexpected = [key for key in unexpected if key not in handover.given and key not in entries]
        result.problems += [
            f"the model's state dict makes {key!r} anew, and no loading code takes it back"
            for key in unexpected
            if key in handover.given and key in self._model.made_by_hooks
        ]
        places = {
            handover.clean(path + name): (handover.key_of(path + name, tensor), tensor)
            for path, module in self._modules()
            for name, tensor in walking.own_tensors(module).items()
        }
        lacking = dict.fromkeys(places[key][0] if key in places else key for key in map(handover.clean, missing))
        known = {key for key, _ in places.values()}
        result.missing = [key for key in lacking if key not in entries and key not in known]
        for key, tensor in places.values():
            if key in entries and not is_lazy(tensor):
                self._settle(key, tensor, bool(was_read))
        for key in filter(self._is_listed_as_stored, result.taken & entries.keys()):
            self._supply(key, key)
            result.computed.pop(key, None)
            result.reshaped.pop(key, None)
        owners = (handover.clean(f"{path}_extra_state") for path, _ in self._modules())
        result.excused = {key for key in (*known, *owners) if key in entries and key not in lacking}
        streamed = {
            each.origin for key, each in self._arrivals.items() if key in entries and each.value is not each.target
        }
        result.eager = was_read | (handover.given.keys() - self._unread) | (result.taken - streamed)

    def _is_listed_as_stored(self, key: str) -> bool:
        """Whether the model's code both makes this entry of its state dict, in the stored form, and takes it back."""
        entry, value = self._model.entries[key], self._handover.given[key].value
        if not is_plain_entry(key, entry):
            return key in self._result.extra_states or not key.endswith("_extra_state")
        return key in self._model.made_by_hooks and (not isinstance(value, Step) or value.shape == entry.shape)

    def _modules(self) -> list[tuple[str, Module]]:
        if self._handover.by_override:
            return prefixed_modules(self._handover.roots[""], remove_duplicate=False)
        return [pair for root, module in self._handover.roots.items() for pair in walking.descendants(module, root)]

    def _settle(self, key: str, tensor: Tensor, may_be_derived: bool) -> None:
        """Works out where the values that `tensor` ends with came from."""
        result, given, entry = self._result, self._handover.given, self._model.entries[key]
        now, arrival = self._copies.latest(tensor), self._arrivals.get(key)
        is_reshaped = key in self._lazy or (now.shape, now.dtype) != (entry.shape, entry.dtype)
        is_used = self._copies.was_used(tensor) and not now.is_meta
        if arrival is None and not is_reshaped and not (is_used and not _same(now, entry)):
            if not (is_used and key in result.taken and self._holds(now, key)):
                return
        if key in self._handover.spared:
            if key not in self._model.made_by_hooks:
                result.problems.append(f"its module's loading code would change {key!r}, which is to be left alone")
            return
        if is_reshaped:
            result.reshaped[key] = torch.empty(now.shape, dtype=now.dtype, device="meta")
        fits = arrival is None or _can_copy(arrival.value, now)
        final = now if arrival is None or (is_used and fits) else arrival.value
        origin = arrival.origin if arrival is not None and arrival.origin is not None else key
        if origin in given and (isinstance(final, StandIn) or self._holds(final, origin)):
            self._supply(key, origin)
            if arrival is None or arrival.origin is None:
                result.converted.add(key)
        else:
            values = torch.empty(final.shape, dtype=now.dtype, device="meta")
            result.supplies[key], result.computed[key] = Supply(Source(key, Held(values))), may_be_derived

    def _supply(self, key: str, origin: str) -> None:
        self._result.supplies[key] = self._handover.given[origin]
        self._result.used.add(origin)

    def _holds(self, tensor: Tensor, key: str) -> bool:
        """Whether `tensor` has the values that are supplied as `key`."""
        step = self._handover.given[key].value
        if not isinstance(step, Step) or tensor.is_meta or (step := fitted(step, tensor.shape)).shape != tensor.shape:
            return False
        return step.has_gaps or same_bits(local_tensor(tensor), step.read(local_box(tensor, key)).to(tensor.dtype))


def _same(first: Tensor, second: Tensor) -> bool:
    return not second.is_meta and same_bits(local_tensor(first), local_tensor(second))


def _can_copy(value: Tensor, target: Tensor) -> bool:
    """Whether torch would load `value` into `target`."""
    return value.shape == target.shape or (value.shape == (1,) and not target.shape)
