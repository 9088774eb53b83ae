"""The part of a checkpoint that goes through modules' own code, in a rehearsal and again in the load."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from tilewright.checkpoint.contents import Contents
from tilewright.checkpoint.filling import Fill
from tilewright.checkpoint.hooks import walking
from tilewright.checkpoint.hooks.stand_ins import StandIn, realized
from tilewright.checkpoint.hooks.versions import Versions
from tilewright.checkpoint.hooks.walking import State, Walk
from tilewright.checkpoint.live import LiveModel, is_plain_entry
from tilewright.checkpoint.planning.rewriting import Supply, Whole
from tilewright.checkpoint.planning.transforms import Reshaped, Source, Step
from tilewright.checkpoint.tables.entries import Keyed
from tilewright.checkpoint.values import Held
from tilewright.checkpoint.wrappers import spelled
from tilewright.common.tensors import is_distributed


class Arrival(NamedTuple):
    """What the hooks left for one tensor of a module. `origin` is its key, if it is what the checkpoint supplied."""

    key: str
    target: Tensor
    value: Tensor
    origin: str | None


class Handover:
    """`roots` are the outermost modules with code of their own, by prefix. `given` is what is supplied within them.

    For the keys of the model that are `spared`, hooks see the model's own values, and nothing is written.
    """

    def __init__(
        self,
        model: LiveModel,
        supplies: Mapping[str, Supply],
        spared: Collection[str],
        contents: Contents,
        by_override: bool,
    ) -> None:
        self.model, self.spared, self.by_override = model, spared, by_override
        absent = {key for key in model.entries if key not in supplies and key not in spared}
        self._versions = Versions(contents, model, supplies, absent)
        self.roots: dict[str, Module] = {}
        if (top := model.module) is not None and "" not in model.tables:
            mismatched = bool(absent) or any(key not in model.entries for key in supplies)
            is_whole = by_override or any(key in supplies and key not in spared for key in model.made_by_hooks)
            self.roots = {"": top} if is_whole else dict(self._outermost(top, "", absent, mismatched))
        self._places: dict[str, tuple[str, str]] = {}
        for key in (*model.entries, *supplies) if self.roots else ():
            self._place(key, supplies.get(key))
        wanted = {root for key, (root, _) in self._places.items() if key in model.entries and key not in spared}
        unwanted = {root for key, (root, _) in self._places.items() if key in spared} - wanted
        self.roots = {root: module for root, module in self.roots.items() if root not in unwanted}
        self._places = {key: place for key, place in self._places.items() if place[0] in self.roots}
        self.given = {key: supplies[key] for key in self._places if key in supplies and key not in spared}

    def read(self, key: str) -> Any:
        """A value of `given`, which the caller may keep and change."""
        value = self.given[key].value
        if isinstance(value, Whole):
            return value.stored.read(True)
        assert value is not None
        own = self.model.entries.get(key)
        if value.has_gaps and isinstance(own, Tensor) and not own.is_meta and own.shape == value.shape:
            filled = own.detach().to(value.dtype, copy=True)
            Fill(key, filled, value).run(verify=True)
            return filled
        return value.read().clone()

    def states(self, ready: dict[str, Any]) -> tuple[dict[str, State], dict[str, Any]]:
        """The state dict of each root, and the same values by key. They are taken out of `ready`, or are stand-ins."""
        states: dict[str, State] = {root: {} for root in self.roots}
        devices = {root: _device_of(module) for root, module in self.roots.items()}
        values = {}
        for key, (root, spelling) in self._places.items():
            if key in self.spared:
                states[root][spelling] = self._own(key)
            elif key in self.given:
                step = self.given[key].value
                if key in ready:
                    value = ready.pop(key)
                    value = value.to(devices[root]) if isinstance(step, Step) else value
                elif isinstance(step, Step):
                    value = StandIn.of(step.shape, step.dtype, devices[root], functools.partial(self.read, key))
                else:
                    value = self.read(key)
                states[root][spelling] = values[key] = value
        return states, values

    def walk(self, values: Mapping[str, Any], deliver: Callable[[Arrival], bool]) -> Callable[[str, State], Walk]:
        """Gives a function that runs one root. Torch copies only what `deliver` says that it did not deal with."""
        origins = {id(value): key for key, value in values.items() if isinstance(value, Tensor)}

        def before_copy(module: Module, state: State, prefix: str) -> None:
            for name, target in walking.own_tensors(module).items():
                if isinstance(value := state.get(prefix + name), Tensor) and not is_lazy(target):
                    key = self.key_of(prefix + name, target)
                    if key in self.spared or deliver(Arrival(key, target, value, origins.get(id(value)))):
                        read = functools.partial(_values_of, value, target.shape)
                        state[prefix + name] = StandIn.of(target.shape, value.dtype, target.device, read, target)

        def metadata_of(prefix: str, module: Module) -> dict[str, Any]:
            return self._versions.of(self.clean(prefix)[:-1], module)

        def run(root: str, state: State) -> Walk:
            walk = Walk(metadata_of, before_copy)
            if self.by_override:
                walk.through_override(self.roots[root], state)
            else:
                walk.through(self.roots[root], root, state)
            return walk

        return run

    def clean(self, spelling: str) -> str:
        """The key for what a walk calls `spelling`."""
        return self.model.clean_path(spelling) if self.by_override else self.model.clean_key(spelling)

    def key_of(self, spelling: str, tensor: Tensor) -> str:
        """A hook of `state_dict()` may list a tensor under another name."""
        key = self.clean(spelling)
        return key if key in self.model.entries else self.model.keys_by_object.get(id(tensor), key)

    def step_of(self, arrival: Arrival) -> Step:
        """The arriving values, in the target's shape if torch would accept them."""
        step = self.given[arrival.origin].value if arrival.origin and isinstance(arrival.value, StandIn) else None
        if not isinstance(step, Step):
            step = Source(arrival.key, Held(realized(arrival.value)))
        return fitted(step, arrival.target.shape)

    def _outermost(
        self, module: Module, prefix: str, absent: set[str], mismatched: bool
    ) -> Iterator[tuple[str, Module]]:
        if walking.is_plain_batch_norm(module):
            has_code = self.model.clean_key(f"{prefix}num_batches_tracked") in absent
        else:
            has_code = walking.has_loading_code(module)
        # A post-hook may excuse missing and unexpected keys.
        if has_code or (mismatched and walking.has_post_hooks(module)):
            yield prefix, module
        else:
            for child_prefix, child in walking.children(module, prefix):
                yield from self._outermost(child, child_prefix, absent, mismatched)

    def _place(self, key: str, supply: Supply | None) -> None:
        value = None if supply is None else supply.value
        is_table = key in self.model.tables or (isinstance(value, Whole) and isinstance(value.stored, Keyed))
        if is_table or key in self._places or (supply is not None and value is None):
            return
        spelling = self.model.raw_keys.get(key) or spelled(self.model.module, key)
        prefixes = ("", *(spelling[: cut + 1] for cut, char in enumerate(spelling) if char == "."))
        if (root := next((prefix for prefix in prefixes if prefix in self.roots), None)) is not None:
            self._places[key] = root, spelling

    def _own(self, key: str) -> Any:
        own = self.model.entries[key]
        if not is_plain_entry(key, own):
            return copy.deepcopy(own)
        if is_lazy(own) or is_distributed(own):
            return own
        return StandIn.of(own.shape, own.dtype, own.device, lambda: own)


def fitted(step: Step, shape: tuple[int, ...]) -> Step:
    """Torch takes one element for a scalar, which is how its oldest releases saved those."""
    return Reshaped(step, ()) if step.shape == (1,) and not shape else step


def _values_of(value: Tensor, shape: tuple[int, ...]) -> Tensor:
    return (value.read() if isinstance(value, StandIn) else value).reshape(shape)


def _device_of(module: Module) -> torch.device:
    """Where `torch.load` would most likely have put a module's tensors, so that hooks can mix them with its own."""
    devices = (each.device for tensors in (module.parameters(), module.buffers()) for each in tensors)
    return next((device for device in devices if device.type != "meta"), torch.device("cpu"))
