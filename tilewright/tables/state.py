"""A table as named tensors that do not depend on its row numbers or its capacity."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from tilewright.common.state_names import TABLE_STATE, TABLE_STATES, state_shape

# Each group is there whole or not at all, and its tensors have one entry for each key. Only the first must be there.
ADMITTED = ("keys", "weight", "counts", "last_used")
WAITING = ("waiting_keys", "waiting_counts", "waiting_last_used")
BLOOM = ("bloom_counters", "bloom_hashes")
SCALARS = ("seed", "steps")
REQUIRED = (*ADMITTED, *SCALARS)
NAMES = (*REQUIRED, *TABLE_STATE, *WAITING, *BLOOM)


def problem_with(state: Mapping[str, object], width: int, padding_key: int | None) -> str | None:
    """Why this state cannot load into a table, if it cannot."""
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    return problem_with_layout(state, width) or _problem_with_values(tensors, padding_key)


def problem_with_layout(state: Mapping[str, object], width: int) -> str | None:
    """Looks at names, shapes and dtypes only."""
    for group in (REQUIRED, *TABLE_STATES, WAITING, BLOOM):
        if (lacking := [name for name in group if name not in state]) and (group is REQUIRED or lacking != list(group)):
            return f"it lacks {lacking[0]!r}"
    if len(held := [group[0] for group in TABLE_STATES if group[0] in state]) > 1:
        return f"it has the state of two optimizers, {held[0]!r} and {held[1]!r}"
    tensors = {name: value for name in NAMES if isinstance(value := state.get(name), Tensor)}
    if others := [name for name in NAMES if name in state and name not in tensors]:
        return f"{others[0]!r} is not a tensor"
    for name, tensor in tensors.items():
        count = tensors["waiting_keys" if name in WAITING else name if name in BLOOM else "keys"].numel()
        is_rows = name in ("weight", *TABLE_STATE)
        shape = (
            [*state_shape(name, (count, width))] if is_rows else [] if name in (*SCALARS, "bloom_hashes") else [count]
        )
        if list(tensor.shape) != shape:
            return f"{name!r} has the shape {list(tensor.shape)}, not {shape}"
        dtype = torch.int32 if name == "bloom_counters" else torch.int64
        if not (tensor.is_floating_point() if is_rows else tensor.dtype == dtype):
            return f"{name!r} cannot be {tensor.dtype}"
    return None


def _problem_with_values(tensors: Mapping[str, Tensor], padding_key: int | None) -> str | None:
    if any((tensors[name] < 0).any() for name in ("counts", "waiting_counts", "steps") if name in tensors):
        return "it has a negative count"
    if "bloom_hashes" in tensors and not (tensors["bloom_counters"].numel() and tensors["bloom_hashes"] > 0):
        return "its Bloom filter is empty"
    problems = (problem_with_keys(tensors[name], padding_key) for name in ("keys", "waiting_keys") if name in tensors)
    return next(filter(None, problems), None)


def problem_with_keys(keys: Tensor, padding_key: int | None) -> str | None:
    if not (keys[1:] > keys[:-1]).all():
        ordered = keys.sort().values
        if len(repeats := ordered[1:][ordered[1:] == ordered[:-1]]):
            return f"the key {int(repeats[0])} is there twice"
    if padding_key is not None and (keys == padding_key).any():
        return f"{padding_key} is the padding key, which has no row"
    return None
