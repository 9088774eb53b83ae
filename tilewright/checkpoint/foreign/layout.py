"""Finds the weights, the optimizers and the rest in what a file holds, flat or nested."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from tilewright.checkpoint.contents import Contents, Entry, Opaque, OptimizerContents
from tilewright.checkpoint.errors import CheckpointError, listed
from tilewright.checkpoint.foreign import tree
from tilewright.checkpoint.foreign.copies import described_copy, first_inert, why_inert
from tilewright.checkpoint.foreign.damage import file_damage
from tilewright.checkpoint.foreign.hints import Hints
from tilewright.checkpoint.foreign.optimizer_state import is_optimizer, read_optimizers, shows_flattened_optimizer
from tilewright.checkpoint.foreign.pickles import Inert, is_inert
from tilewright.checkpoint.foreign.suffixes import owner_of, suffixed_state
from tilewright.checkpoint.foreign.torch_tensors import Strided
from tilewright.checkpoint.foreign.tree import Place, children, dotted, holds_tensors, is_tensor

_STATE_DICT_NAMES = frozenset("state_dict model_state_dict model_state model_dict net_state_dict".split())
_WEIGHTS_NAMES = _STATE_DICT_NAMES | {"model", "module", "net", "network", "weights", "model_weights", "params"}
_OPTIMIZER_NAMES = frozenset(
    stem + ending
    for stem in ("optimizer", "optimiser", "optim", "opt")
    for ending in ("", "s", "_state", "_states", "_dict", "_state_dict", "_state_dicts")
)
_SAVE_A_DICT = "Only its own code could give its weights: save its state_dict() instead"


def contents_of(root: Any, hints: Hints, path: Path, format: str, files: list[Path]) -> Contents:
    layout = _Layout(root, hints, path)
    if not layout.chosen:
        hints.refuse(path, "it has no optimizer state that is keyed by integers", "param_names")
    rest = layout.rest()
    dicts = {name: node for name, node in rest.items() if isinstance(node, Mapping)}
    inert = {name: why_inert(kind) for name, node in dicts.items() if (kind := first_inert(node))}
    state = {name: [tree.as_opaque(node)] for name, node in dicts.items() if name not in inert}
    extra = {name: node for name, node in rest.items() if name not in state}
    return Contents(
        format,
        layout.weights,
        layout.optimizers,
        state,
        extra=Opaque(partial(described_copy, extra)) if extra else None,
        files=files,
        module_metadata=_module_metadata(tree.at(root, layout.place)),
        inert_state=inert,
        damage=partial(file_damage, files),
    )


def _module_metadata(state_dict: Any) -> dict[str, dict[str, Any]]:
    metadata = getattr(state_dict, "_metadata", None)
    return {str(name): described_copy(dict(entry)) for name, entry in children(metadata) if isinstance(entry, Mapping)}


class _Layout:
    def __init__(self, root: Any, hints: Hints, path: Path) -> None:
        self.root, self.hints, self.path = root, hints, path
        self.candidates = {place: tree.at(root, place) for place in _optimizer_places(root, ())}
        if () not in self.candidates and is_optimizer(root) and "param_groups" in root:
            self.candidates[("state",)] = {key: root[key] for key in ("state", "param_groups") if key in root}
        if hints.optimizer_key is not None:
            chosen = tree.select(root, hints.optimizer_key, "optimizer_key", path)
            self.candidates.setdefault(chosen, tree.at(root, chosen))
        self.place = self._place_of_weights()
        nodes: dict[str, Any] = {}
        self.taken: set[Place] = set()
        self._flatten(tree.at(root, self.place), self.place, nodes)
        self._set_apart_flattened_optimizers(nodes)
        self.suffixed = {key: tree.as_entry(node) for key, node in nodes.items() if owner_of(key, nodes)}
        self.weights = _with_ties({key: node for key, node in nodes.items() if key not in self.suffixed})
        if hints.optimizer_key is not None:
            self.chosen = [chosen]
        else:
            usual = [place for place in self.candidates if _name(place) in _OPTIMIZER_NAMES]
            beside = [place for place in usual if place[:-1] == self.place[:-1]]
            self.chosen = beside or usual or list(self.candidates)

    def optimizers(self) -> list[OptimizerContents]:
        found = [dotted(place) for place in self.chosen]
        if self.suffixed and self.hints.optimizer_key is None:
            found.append(next(iter(self.suffixed)))
        if len(found) > 1:
            raise self._error(
                f"{self.path} is ambiguous: there is optimizer state under {listed(found)}. "
                "Select one with optimizer_key="
            )
        if self.chosen:
            return read_optimizers(self.candidates[self.chosen[0]], self.weights, self.hints.param_names, self.path)
        return [suffixed_state(self.suffixed, self.weights, self.path)] if self.suffixed else []

    def rest(self) -> dict[str, Any]:
        """What lies beside the weights, and beside each dict that encloses them. The outermost keeps a shared name."""
        used = self.taken.union(self.chosen) if len(self.chosen) == 1 else self.taken
        rest: dict[str, Any] = {}
        for depth in range(len(self.place) or 1):
            for key, node in children(tree.at(self.root, self.place[:depth])):
                place = (*self.place[:depth], key)
                if place not in used and place != self.place[: depth + 1]:
                    rest[dotted(place) if str(key) in rest else str(key)] = node
        return rest

    def _error(self, message: str) -> CheckpointError:
        return CheckpointError(f"{message}. {tree.top_level_keys(self.root)}")

    def _place_of_weights(self) -> Place:
        if self.hints.weights_key is None:
            return self._usual_place(self.root, ())
        place = tree.select(self.root, self.hints.weights_key, "weights_key", self.path)
        node, hint = tree.at(self.root, place), f"weights_key={self.hints.weights_key!r}"
        if any(place[:depth] in self.candidates for depth in range(len(place) + 1)):
            raise self._error(f"{hint} selects optimizer state in {self.path}")
        if not isinstance(node, Mapping) or not holds_tensors(node):
            raise self._error(f"{hint} is not a dict of tensors in {self.path}")
        return place

    def _usual_place(self, node: Any, place: Place) -> Place:
        if place in self.candidates:
            raise CheckpointError(f"{self.path} holds an optimizer's state and no weights")
        if is_inert(node):
            raise CheckpointError(f"{self.path} holds a pickled {node.name!r}, not a dict of tensors. {_SAVE_A_DICT}")
        if not isinstance(node, Mapping):
            advice = "; select the weights by position, as in weights_key='0'" if isinstance(node, list | tuple) else ""
            kind = "Tensor" if is_tensor(node) else type(node).__name__
            raise CheckpointError(f"{self.path} holds a {kind}, not a dict of tensors{advice}")
        nested = self._dicts_of_tensors(node, place)
        loose = [key for key, child in node.items() if is_tensor(child)]
        # A lone "loss" or "rng_state" beside a model is usual. A dotted key is a weight.
        is_state_dict = any("." in str(key) for key in loose)
        usual = [key for key in nested if _name((key,)) in _WEIGHTS_NAMES]
        pickled = [key for key, child in node.items() if _name((key,)) in _WEIGHTS_NAMES and _is_module(child)]
        if pickled and not usual and not is_state_dict:
            raise self._error(
                f"{self.path} holds a pickled {node[pickled[0]].name!r} under {pickled[0]!r}, not a dict of tensors. "
                f"{_SAVE_A_DICT}, or select other weights with weights_key="
            )
        if not usual and (is_state_dict or (not nested and (loose or not node))):
            return place
        if len(only := usual or nested) == 1 and not is_state_dict:
            inner, child = (*place, only[0]), node[only[0]]
            names = {_name((key,)) for key in self._dicts_of_tensors(child, inner)}
            has_optimizer = any(found[:-1] == inner for found in self.candidates)
            if names & (_WEIGHTS_NAMES if has_optimizer or not usual else _STATE_DICT_NAMES):
                return self._usual_place(child, inner)
            if usual:
                return inner
        if not nested:
            raise self._error(f"{self.path} holds no dict of weights")
        options = [dotted((*place, key)) for key in usual or nested]
        raise self._error(
            f"{self.path} is ambiguous: the weights may be under {listed(options)}. Select them with weights_key=, "
            f"or take all with weights_key={dotted(place)!r}"
        )

    def _dicts_of_tensors(self, node: Mapping[Any, Any], place: Place) -> list[Any]:
        return [
            key for key, child in node.items() if isinstance(child, Mapping) and self._has_weights(child, place, key)
        ]

    def _has_weights(self, node: Any, parent: Place, key: Any) -> bool:
        place = (*parent, key)
        if place in self.candidates or _is_extra_state(key):
            return False
        return is_tensor(node) or any(self._has_weights(child, place, name) for name, child in children(node))

    def _flatten(self, node: Any, parent: Place, into: dict[str, Any]) -> None:
        for key, child in children(node):
            place = (*parent, key)
            if place in self.candidates:
                continue
            if not is_tensor(child) and not _is_extra_state(key):
                if (isinstance(child, Mapping) and holds_tensors(child)) or self._encloses_optimizer(place):
                    self.taken.add(place)
                    self._flatten(child, place, into)
                    continue
                if not parent and "." not in str(key):
                    continue  # The epoch or the like, beside the weights of a flat file.
            name = dotted(place[len(self.place) :])
            if name in into:
                raise CheckpointError(f"{self.path} has two entries that are both named {name!r}")
            into[name] = child
            self.taken.add(place)

    def _encloses_optimizer(self, place: Place) -> bool:
        return any(found[: len(place)] == place for found in self.candidates)

    def _set_apart_flattened_optimizers(self, nodes: dict[str, Any]) -> None:
        """Keys such as "optimizer.state.fc.weight.exp_avg", which a file without nesting has among its weights."""
        prefixes = set()
        for key in nodes:
            head, _, tail = key.partition(".")
            if shows_flattened_optimizer(key) and not owner_of(key, nodes):
                prefixes.add("")
            elif head in _OPTIMIZER_NAMES and shows_flattened_optimizer(tail):
                prefixes.add(f"{head}.")
        for prefix in sorted(prefixes):
            keys = [key for key in nodes if key.startswith((f"{prefix}state.", f"{prefix}param_groups."))]
            place = (*self.place, prefix[:-1] or "state")
            self.candidates[place] = {key.removeprefix(prefix): nodes.pop(key) for key in keys}


def _name(place: Place) -> str:
    return str(place[-1]).lower() if place else ""


def _is_module(node: Any) -> bool:
    return isinstance(node, Inert) and isinstance(node.state, dict) and "_parameters" in node.state


def _is_extra_state(key: Any) -> bool:
    return str(key).rpartition(".")[2] == "_extra_state"


def _optimizer_places(node: Any, place: Place) -> Iterator[Place]:
    """Everything that has an optimizer's form, or has tensors under an optimizer's name."""
    if not isinstance(node, Mapping | list | tuple) or _is_extra_state(_name(place)):
        return
    several = bool(place and node) and all(is_optimizer(child) for _, child in children(node))
    named = _name(place) in _OPTIMIZER_NAMES and (several or holds_tensors(node))
    # An optimizer's "state" and "param_groups" may have been spread beside the model.
    has_model = not place and any(key in _WEIGHTS_NAMES and holds_tensors(child) for key, child in children(node))
    if named or (is_optimizer(node) and not has_model) or (several and not isinstance(node, Mapping)):
        yield place
    else:
        for key, child in children(node):
            yield from _optimizer_places(child, (*place, key))


def _with_ties(nodes: Mapping[str, Any]) -> dict[str, Entry]:
    """Tensors that are the same view of one storage become one object."""
    views: dict[tuple[Any, ...], Entry] = {}
    weights: dict[str, Entry] = {}
    for key, node in nodes.items():
        entry = tree.as_entry(node)
        if isinstance(entry, Strided) and entry.nbytes:
            entry = views.setdefault(entry.view, entry)
        weights[key] = entry
    return weights
