"""Decides what becomes of each module, and changes nothing."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.nn import Module
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from tilewright.nn.conversion import adapters, formulas, fusion, probing, twins
from tilewright.nn.conversion.derived import Derived, derive
from tilewright.nn.conversion.obstacles import lacking_tensor, obstacle, own_code
from tilewright.nn.conversion.registering import REGISTERED, Registered, disagreement

_ABSORBING = (formulas.BatchesThenActivation, *formulas.GATED)


class Verdict(NamedTuple):
    """The class that a module should have, or the reason to leave it. With neither, it is ours already."""

    becomes: type | None = None
    reason: str | None = None
    was_tried: bool = False


def judge(model: Module) -> dict[int, Verdict]:
    """A verdict for each module, by its id."""
    if not isinstance(model, Module):
        raise TypeError(f"Expected a torch.nn.Module, not a {type(model).__name__}")
    modules = list(model.modules())
    encoder_layers = [each for each in modules if isinstance(each, torch.nn.TransformerEncoderLayer)]
    gets_nested = {id(child) for layer in encoder_layers for child in layer.children()}
    verdicts = {id(each): _verdict(each, id(each) in gets_nested) for each in modules}
    for module in modules:
        if isinstance(module, torch.nn.MultiheadAttention) and not own_code(module, torch.nn.MultiheadAttention):
            verdicts[id(module.out_proj)] = Verdict(reason="its parent reads its weights and never calls it")
    for module in modules:
        if verdicts[id(module)].becomes and isinstance(module, torch.nn.Sequential):
            if not any(fusable_pairs(module, verdicts)):
                verdicts[id(module)] = Verdict(reason="it has nothing to fuse")
    return verdicts


def fusable_pairs(parent: Module, verdicts: dict[int, Verdict]) -> Iterator[tuple[Module, Module]]:
    """The children that `parent` fuses once the verdicts are carried out, unless they have hooks."""
    if not isinstance(parent, torch.nn.Sequential) or verdicts[id(parent)].reason:
        return
    for layer, follower in itertools.pairwise(parent):
        first, second = (_fusing_class(each, verdicts) for each in (layer, follower))
        if first and second and fusion.pair_name(layer, first, follower, second):
            yield layer, follower


def lone_activations(model: Module, verdicts: dict[int, Verdict]) -> set[int]:
    """The ids of the activations and dropouts to be converted that have some place where they are not fused."""
    places = Counter([id(model), *(id(child) for each in model.modules() for child in each._modules.values())])
    places.subtract(id(follower) for each in model.modules() for _, follower in fusable_pairs(each, verdicts))
    absorbing = [each for each in model.modules() if issubclass(verdicts[id(each)].becomes or type(each), _ABSORBING)]
    places.subtract(
        id(child) for each in absorbing for child in each.children() if not isinstance(child, torch.nn.Dropout)
    )
    return {key for key, (cls, *_) in verdicts.items() if cls and issubclass(cls, twins.POINTWISE) and places[key] > 0}


def _fusing_class(module: Module | None, verdicts: dict[int, Verdict]) -> type | None:
    if module is None or verdicts[id(module)].reason:
        return None
    return verdicts[id(module)].becomes or (type(module) if fusion.is_ours(module) else None)


def _verdict(module: Module, gets_nested: bool) -> Verdict:
    if isinstance(module, torch.jit.ScriptModule):
        return Verdict(reason="it is TorchScript")
    if isinstance(module, Derived):
        return Verdict(reason=own_code(module, derive(*module._recipe)) or lacking_tensor(module))
    if (verdict := _checked_verdict(module)) is not None:
        return verdict._replace(was_tried=True)
    for base in type(module).__mro__:
        if base.__module__.startswith("tilewright."):
            has_twin = issubclass(base, twins.WITH_TWINS)
            return Verdict(reason=own_code(module, base) or (lacking_tensor(module) if has_twin else None))
        if stand_in := fusion.Sequential if base is torch.nn.Sequential else twins.stand_in_for(base):
            if reason := obstacle(module, base, stand_in):
                return Verdict(reason=reason)
            try:
                return Verdict(_new_class(module, base, stand_in, gets_nested))
            except TypeError as error:
                return Verdict(reason=f"its class cannot be subclassed: {error}")
    if getattr(module, "cls_to_become", None) and twins.stand_in_for(module.cls_to_become):  # type: ignore[arg-type]
        return Verdict(reason="it is lazy: run the model once, then convert")
    if type(module).__module__.startswith("torch.") or not module._modules:
        return Verdict(reason="Tilewright has no such layer")
    return Verdict(reason="its own forward uses its parameters")


def _checked_verdict(module: Module) -> Verdict | None:
    """For a class with a forward pass of its own that we may be able to stand in for."""
    cls = type(module)
    if not (cls in REGISTERED or (probing.is_from_a_known_library(cls) and _has_own_forward(cls))):
        return None
    replacement, choices = REGISTERED.get(cls), probing.candidates(module)
    if replacement is None and not choices:
        return Verdict(reason="it has the parts of no formula of ours") if cls in REGISTERED else None
    if reason := own_code(module, cls) or lacking_tensor(module):
        return Verdict(reason=reason)
    if replacement is not None:
        reason = disagreement(module, replacement)
        return Verdict(reason=reason) if reason else Verdict(derive(cls.__name__, Registered, cls))
    if formula := probing.matching(module, choices):
        return Verdict(derive(cls.__name__, formula, cls))
    return Verdict(reason="its forward computes something other than our formulas")


def _has_own_forward(cls: type) -> bool:
    owner = next(base for base in cls.__mro__ if "forward" in vars(base))
    return not owner.__module__.startswith("torch.") and twins.stand_in_for(owner) is None


def _new_class(module: Module, original: type, stand_in: type, gets_nested: bool) -> type:
    own = type_before_parametrizations(module)
    if not issubclass(stand_in, original):
        bases = [stand_in, own]
    else:
        # A subclass comes first, so that what it overrides, such as `reset_parameters`, still counts.
        bases = [stand_in] if own is original else [own, stand_in]
    if gets_nested and not issubclass(own, torch.nn.Sequential):
        bases.insert(0, adapters.OverNestedRows)
    new = bases[0] if len(bases) == 1 else derive(own.__name__, *bases)
    if is_parametrized(module):
        # Torch keeps the properties in a class for this module alone, and goes back to its first base on removal.
        return type(type(module).__name__, (new,), dict(vars(type(module))))
    return new
