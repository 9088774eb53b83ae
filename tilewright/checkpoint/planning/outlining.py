"""Describes a live model to a reader that has to work out which parameter a number stands for."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from tilewright.checkpoint.contents import Outline, OutlinedWeight
from tilewright.checkpoint.live import LiveModel
from tilewright.checkpoint.planning.transforms import Step, is_renamed_only, sources_of
from tilewright.checkpoint.planning.weights import WeightsPlan
from tilewright.checkpoint.tensors import local_box, local_tensor
from tilewright.checkpoint.values import Values, same_bits

# Hugging Face's Trainer exempts these names from weight decay, and all that is in a LayerNorm.
_UNDECAYED = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)", re.IGNORECASE)


def outline(model: LiveModel, module: nn.Module, weights: WeightsPlan, optimizers: Sequence[Optimizer]) -> Outline:
    positions = {id(param): position for position, param in enumerate(module.parameters())}
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    homes = {id(param): number for number, group in enumerate(groups) for param in group["params"]}
    normed = {id(param) for each in module.modules() if isinstance(each, nn.LayerNorm) for param in each.parameters()}
    entries = {key: entry for key, entry in model.entries.items() if isinstance(entry, Tensor)}
    entries |= {f"{key}.weight".removeprefix("."): table.weight for key, table in model.tables.items()}
    keys: dict[Tensor, list[str]] = {}
    for key, tensor in entries.items():
        keys.setdefault(tensor, []).append(key)

    def described(tensor: Tensor) -> OutlinedWeight:
        steps = (weights.values.get(key) for key in keys[tensor])
        origins = [sources_of(step)[0].key for step in steps if isinstance(step, Step) and is_renamed_only(step)]
        decays = id(tensor) not in normed and not _UNDECAYED.search(keys[tensor][0])
        group = homes.get(id(tensor)) if tensor.requires_grad else None
        return OutlinedWeight(keys[tensor], origins, decays, group, partial(_equals, keys[tensor][0], tensor))

    orders = [[positions.get(id(param), -1) for param in group["params"]] for group in groups]
    return Outline(
        parameters=[described(param) for param in module.parameters() if param in keys],
        buffers=[described(tensor) for tensor in keys if id(tensor) not in positions],
        model_types={str(getattr(getattr(each, "config", None), "model_type", "")) for each in module.modules()},
        group_sizes=[len(order) for order in orders],
        groups_keep_order=all(order == sorted(order) for order in orders),
    )


def _equals(key: str, tensor: Tensor, stored: Values) -> bool | None:
    """In the narrower of the two dtypes, and only the part that this rank holds."""
    if is_lazy(tensor) or tensor.shape != stored.shape or (own := local_tensor(tensor)).is_meta or not own.numel():
        return None
    dtype = min(own.dtype, stored.dtype, key=lambda each: each.itemsize)
    return same_bits(own.detach().to("cpu", dtype), stored.read(local_box(tensor, key), verify=False).to(dtype))
