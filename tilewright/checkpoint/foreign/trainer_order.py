"""Works out which weight each number stands for in the optimizer of a Hugging Face Trainer.

The Trainer goes through the model's trainable parameters in order, and puts those with weight decay in a first group
and the rest in a second. Its folder does not record that order, as safetensors sorts the keys. So the order comes from
the live model, and the shapes of the saved state must then leave only one way to match the two.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tilewright.checkpoint.boxes import Shape
from tilewright.checkpoint.contents import Entry, Outline, OutlinedWeight
from tilewright.checkpoint.errors import CheckpointError, listed
from tilewright.checkpoint.planning.fitting import fits, is_layerwise
from tilewright.checkpoint.values import Values

Names = dict[str, str]


class Slot(NamedTuple):
    """A numbered parameter, and the shape of each of its state's tensors."""

    number: str
    shapes: tuple[tuple[str, Shape], ...]

    def suits(self, weight: Shape) -> bool:
        return all(fits(name, shape, weight) or is_layerwise(name, shape) for name, shape in self.shapes)


class _Candidate(NamedTuple):
    key: str
    shape: Shape
    decays: bool | None = None
    live_group: int | None = None
    # Whether the live weight has the stored values, if that can be told.
    is_unchanged: Callable[[], bool | None] = lambda: None


class UnknownOrderError(CheckpointError):
    """An optimizer numbers its parameters, and nothing tells their names."""


@dataclass(frozen=True)
class TrainerOrder:
    """`keys_keep_order` if the weights come from one pickled state dict, which is in the model's order."""

    folder: Path
    weights: Mapping[str, Entry]
    keys_keep_order: bool
    model: Outline | None

    def names(self, groups: list[list[Slot]], splits_by_decay: bool) -> Names:
        """The key for each number. An UnknownOrderError has only the reason, to which the caller adds context."""
        firsts: dict[Entry, str] = {}
        for key, entry in self.weights.items():
            firsts.setdefault(entry, key)
        shapes = {
            key: entry.shape
            for entry, key in firsts.items()
            if isinstance(entry, Values) and (entry.dtype.is_floating_point or entry.dtype.is_complex)
        }
        choices = _choices(groups, shapes)
        settled = {number: keys[0] for number, keys in choices.items() if len(keys) == 1}
        if len(set(settled.values())) == len(choices):
            return settled
        if not all(choices.values()):
            raise UnknownOrderError("some of its state fits none of the weights")
        if self.keys_keep_order and splits_by_decay and self.model is None:
            in_file = [_Candidate(key, shape) for key, shape in shapes.items()]
            if names := _in_turn(groups, in_file):
                return names
        if self.model is None:
            raise UnknownOrderError("only the model can tell the order of weights of equal shape")
        candidates, accounted = self._in_models_order(self.model)
        # The state of a weight that the model lacks, such as an old head, is known by its shape or not at all.
        apart = {number: key for number, key in settled.items() if self.weights[key] not in accounted}
        stateful = {slot.number for slots in groups for slot in slots if slot.shapes}
        open_keys = {key for number in stateful - apart.keys() for key in choices[number]}
        if unplaced := sorted(key for key in open_keys if self.weights[key] not in accounted):
            raise UnknownOrderError(f"the model does not show where {listed(unplaced)} stood")
        sizes = [len(slots) for slots in groups]
        groups = [[slot for slot in slots if slot.number not in apart] for slots in groups]
        names = _matched(groups, candidates, splits_by_decay, self.model, sizes == self.model.group_sizes)
        _check_frozen(candidates, set(names.values()), {names[number] for number in stateful - apart.keys()})
        return apart | names

    def _in_models_order(self, model: Outline) -> tuple[list[_Candidate], set[Entry]]:
        """The stored parameters, and all the stored weights that the model has a place for."""
        kind = _model_type(self.folder)
        if kind and kind not in model.model_types:
            raise UnknownOrderError(f"it was made for transformers' {kind!r}, whose order this model need not have")
        candidates: dict[Entry, _Candidate] = {}
        accounted: set[Entry] = set()
        for position, weight in enumerate([*model.parameters, *model.buffers]):
            keys = self._stored_keys(weight, is_same_model=bool(kind))
            accounted.update(self.weights[key] for key in keys)
            if keys and position < len(model.parameters) and isinstance(entry := self.weights[keys[0]], Values):
                # peft keeps a frozen original before the copy that it trains.
                if entry not in candidates or candidates[entry].live_group is None:
                    is_unchanged = partial(weight.equals, entry)
                    candidates[entry] = _Candidate(keys[0], entry.shape, weight.decays, weight.group, is_unchanged)
        return list(candidates.values()), accounted

    def _stored_keys(self, weight: OutlinedWeight, is_same_model: bool) -> list[str]:
        """A rule may move a weight anywhere, so it counts only if it leaves the weight's place recognisable."""
        return [key for key in weight.keys if key in self.weights] or [
            origin
            for origin in weight.origins
            if origin in self.weights and any(_is_same_place(origin, key, is_same_model) for key in weight.keys)
        ]


def _matched(
    groups: list[list[Slot]], candidates: list[_Candidate], splits_by_decay: bool, model: Outline, is_twin: bool
) -> Names:
    """`is_twin` if the live optimizer has groups of the saved sizes, and so was probably built in the same way."""
    if is_twin and not model.groups_keep_order:
        raise UnknownOrderError("the optimizer may have had this one's order, which is not the model's")
    if not splits_by_decay and not is_twin:
        raise UnknownOrderError("its groups are neither the Trainer's nor this optimizer's")
    trained = [each for each in candidates if each.live_group is not None]
    # What was frozen shows in the shapes, or else it must be what is frozen now.
    for pool in [candidates, *([trained] if len(trained) == sum(map(len, groups)) else [])]:
        splits = [[[each for each in pool if each.decays is decays] for decays in (True, False)]]
        if is_twin:
            splits.append([[each for each in trained if each.live_group == number] for number in (0, 1)])
        found = [names for split in splits if splits_by_decay and (names := _side_by_side(groups, split))]
        if found and found[0] != found[-1]:
            raise UnknownOrderError("the Trainer's groups and this optimizer's both fit, and they differ")
        if names := found[0] if found else _in_turn(groups, pool):
            return names
    raise UnknownOrderError(
        f"they do not match the {len(trained)} that are trained now in just one way, as when others were frozen then"
    )


def _check_frozen(candidates: list[_Candidate], named: set[str], stepped: set[str]) -> None:
    """The folder does not record what was frozen. But a weight that was never trained still has its first values."""
    for shape in dict.fromkeys(each.shape for each in candidates if each.key not in named):
        alike = [each for each in candidates if each.shape == shape]
        still = next((each for each in alike if each.key in stepped and each.is_unchanged()), None)
        if still is None:
            continue
        if moved := next((each for each in alike if each.key not in named and each.is_unchanged() is False), None):
            raise UnknownOrderError(
                f"others seem to have been frozen then: the saved {still.key!r} equals the model's, although it is "
                f"trained now, and the saved {moved.key!r} differs, although it is frozen now"
            )


def _side_by_side(groups: list[list[Slot]], pools: list[list[_Candidate]]) -> Names | None:
    names: Names = {}
    for slots, pool in zip(groups, pools, strict=True):
        if (found := _only_match(slots, pool)) is None:
            return None
        names |= found
    return names


def _in_turn(groups: list[list[Slot]], pool: list[_Candidate]) -> Names | None:
    """Whatever rule made the groups, each takes its weights from those that the earlier ones left."""
    names: Names = {}
    for slots in groups:
        taken = set(names.values())
        if (found := _only_match(slots, [each for each in pool if each.key not in taken])) is None:
            return None
        names |= found
    return names


def _only_match(slots: Sequence[Slot], pool: Sequence[_Candidate]) -> Names | None:
    """There is just one match in order if the earliest is also the latest."""
    earliest = _earliest_match(slots, pool)
    return earliest if earliest == _earliest_match(slots[::-1], pool[::-1]) else None


def _earliest_match(slots: Sequence[Slot], pool: Sequence[_Candidate]) -> Names | None:
    remaining, names = iter(pool), {}
    for slot in slots:
        if (found := next((each for each in remaining if slot.suits(each.shape)), None)) is None:
            return None
        names[slot.number] = found.key
    return names


def _choices(groups: list[list[Slot]], shapes: Mapping[str, Shape]) -> dict[str, list[str]]:
    """For each number, the keys that its state would fit."""
    alike = {slot.shapes: slot for slots in groups for slot in slots}
    keys = {form: [key for key, shape in shapes.items() if slot.suits(shape)] for form, slot in alike.items()}
    return {slot.number: keys[slot.shapes] for slots in groups for slot in slots}


def _is_same_place(stored: str, live: str, is_same_model: bool) -> bool:
    """Wrappers and peft add segments to a key. transformers saves some models under older names, but equal numbers."""
    shorter, longer = sorted((stored.split("."), live.split(".")), key=len)
    if is_same_model and [*filter(str.isdecimal, shorter)] == [*filter(str.isdecimal, longer)]:
        return True
    segments = iter(longer)
    return all(segment in segments for segment in shorter)


def _model_type(folder: Path) -> str:
    file = folder / "config.json"
    try:
        return str(json.loads(file.read_bytes()).get("model_type", "")) if file.is_file() else ""
    except (OSError, ValueError, AttributeError, RecursionError) as error:
        raise UnknownOrderError(f"{file} cannot be read ({error})") from error
