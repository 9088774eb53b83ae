"""Optimizer state that lies beside the weights, under a weight's key and a suffix."""

from __future__ import annotations

from collections.abc import Collection, Container, Mapping
from pathlib import Path

from tilewright.checkpoint.contents import Entry, OptimizerContents
from tilewright.checkpoint.errors import CheckpointError
from tilewright.common.state_names import MASTER

# No module gives a parameter one of these names, so they show optimizer state wherever they stand.
MOMENTS = frozenset(
    "exp_avg exp_avg_sq max_exp_avg_sq exp_inf momentum_buffer square_avg acc_delta grad_avg exp_avg_sq_row "
    "exp_avg_sq_col".split()
)
_PADDLE = {
    "moment1_0": "exp_avg",
    "moment2_0": "exp_avg_sq",
    "moment2_max_0": "max_exp_avg_sq",
    "velocity_0": "momentum_buffer",
    "beta1_pow_acc_0": "beta1_pow_acc_0",
    "beta2_pow_acc_0": "beta2_pow_acc_0",
}
_SAME_NAME = MOMENTS | {"step", "sum", "row_var", "col_var", "variance", "mu_product", MASTER}
_STATE_NAMES = {name: name for name in _SAME_NAME} | _PADDLE | {"w_0": MASTER}
# Paddle also joins its accumulators to the parameter's name with an underscore.
_UNDERSCORED = tuple(f"_{suffix}" for suffix in _PADDLE)


def owner_of(key: str, keys: Container[str]) -> tuple[str, str] | None:
    """The weight that `key` is state of, and torch's name for that state."""
    stem, _, suffix = key.rpartition(".")
    if key.endswith(_UNDERSCORED):
        suffix = next(ending for ending in _UNDERSCORED if key.endswith(ending))[1:]
        stem = key[: -len(suffix) - 1]
    if suffix not in _STATE_NAMES or stem not in keys:
        return None
    # The moments of a master copy belong to the weight itself.
    outer = owner_of(stem, keys)
    return outer[0] if outer else stem, _STATE_NAMES[suffix]


def suffixed_state(state: Mapping[str, Entry], weights: Collection[str], path: Path) -> OptimizerContents:
    """`state` by weight and name. Each of its keys is a weight's with a known suffix."""
    keys = {*state, *weights}
    sources: dict[tuple[str, str], str] = {}
    result: dict[str, dict[str, Entry]] = {}
    for key, entry in state.items():
        owner = owner_of(key, keys)
        if owner is None or owner[0] not in weights:
            raise CheckpointError(f"{path}: the optimizer's {key!r} is not a weight's key with a known suffix")
        if sources.setdefault(owner, key) != key:
            raise CheckpointError(f"{path}: {sources[owner]!r} and {key!r} are both the {owner[1]} of {owner[0]!r}")
        result.setdefault(owner[0], {})[owner[1]] = entry
    return OptimizerContents(result)
