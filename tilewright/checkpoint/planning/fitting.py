"""Finds saved optimizer state that cannot belong to the weight that it is filed under."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, optim
from torch.optim import Optimizer

from tilewright.checkpoint.boxes import Shape
from tilewright.checkpoint.contents import Entry, Opaque
from tilewright.checkpoint.tables.entries import Keyed
from tilewright.checkpoint.values import Values
from tilewright.common.state_names import MASTER, ROW_SUM, state_shape

# These have one value for each element of the weight.
_ELEMENTWISE = frozenset(
    "exp_avg exp_avg_sq max_exp_avg_sq exp_inf momentum_buffer square_avg acc_delta grad_avg sum prev step_size ax "
    "variance".split()
) | {MASTER}
# Adafactor averages over one of two axes: the last two, or in timm's convolutions the first two.
_KEEPS_AXIS = {"row_var": -1, "col_var": -2}
_DROPS_AXIS = {"exp_avg_sq_row": (-1, 1), "exp_avg_sq_col": (-2, 0)}


def fits(name: str, shape: Shape, weight: Shape) -> bool:
    """State of an unknown name may have any shape."""
    if name in _ELEMENTWISE:
        return shape == weight
    if name == ROW_SUM:
        return shape == state_shape(name, weight)
    if name in _KEEPS_AXIS:
        return len(weight) > 1 and shape == _with_axis(weight, _KEEPS_AXIS[name], (1,))
    if name in _DROPS_AXIS:
        return len(weight) > 1 and any(shape == _with_axis(weight, axis, ()) for axis in _DROPS_AXIS[name])
    return True


def is_layerwise(name: str, shape: Shape) -> bool:
    """NovoGrad and its kin keep one second moment for a whole weight."""
    return name == "exp_avg_sq" and shape in ((), (1,))


def _with_axis(shape: Shape, axis: int, replacement: Shape) -> Shape:
    axis %= len(shape)
    return (*shape[:axis], *replacement, *shape[axis + 1 :])


class Receiver(NamedTuple):
    """The live optimizer that is to get some state, and what it has for that parameter now."""

    optimizer: Optimizer
    state: Mapping[str, Any]


class StateFit:
    """`states` is one saved optimizer's, by stored weight. `kind` is its class, where the format records that."""

    def __init__(self, states: Mapping[Entry, Mapping[str, Entry]], kind: str) -> None:
        self._states = states
        # Our format stores state by name, so it cannot be misfiled. Another library's optimizer may give it any shape.
        self._allows_any_shape = bool(kind) and not hasattr(optim, kind)
        self._shuffled = set() if kind else _shuffled_names(states)

    def misfits(self, key: str, weight: Entry, receiver: Receiver | None) -> Iterator[str]:
        for name, entry in self._states.get(weight, {}).items():
            if (shape := _shape_of(entry)) is None:
                continue
            if isinstance(weight, Values):
                is_misplaced = name in self._shuffled and shape != weight.shape
                if is_misplaced or not (
                    fits(name, shape, weight.shape) or self._is_library_shape(name, shape, receiver)
                ):
                    yield f"{name!r} of shape {list(shape)} does not fit {key!r} of shape {list(weight.shape)}"
            elif isinstance(weight, Keyed) and len(shape) > 0 and shape != (1,):
                yield f"{name!r} of shape {list(shape)} does not fit the hash table {key!r}"

    def _is_library_shape(self, name: str, shape: Shape, receiver: Receiver | None) -> bool:
        """Whether an optimizer of another library gives a usual name to state of an unusual shape."""
        if receiver is not None and is_torchs_kind(receiver.optimizer):
            return False
        present = receiver.state.get(name) if receiver else None
        return (
            self._allows_any_shape
            or is_layerwise(name, shape)
            or (isinstance(present, Tensor) and present.shape == shape)
        )


def is_torchs_kind(optimizer: Optimizer) -> bool:
    """Whether it is one of torch's optimizers or derives from one, as ours do."""
    # Accelerate hands out a wrapper.
    inner = getattr(optimizer, "optimizer", optimizer)
    return any(kind is not Optimizer and kind.__module__.startswith("torch.optim.") for kind in type(inner).__mro__)


def _shape_of(entry: Entry) -> Shape | None:
    if isinstance(entry, Values):
        return entry.shape
    # A sparse gradient leaves a sparse momentum buffer.
    value = entry.read(True) if isinstance(entry, Opaque) and not isinstance(entry, Keyed) else None
    return tuple(value.shape) if isinstance(value, Tensor) else None


def _shuffled_names(states: Mapping[Entry, Mapping[str, Entry]]) -> set[str]:
    """State of any name whose shapes are those of the weights, but in another order."""
    pairs: dict[str, list[tuple[Shape, Shape]]] = {}
    for weight, state in states.items():
        for name, entry in state.items():
            if isinstance(weight, Values) and isinstance(entry, Values):
                pairs.setdefault(name, []).append((entry.shape, weight.shape))
    return {
        name
        for name, shapes in pairs.items()
        if any(own != weight for own, weight in shapes)
        and Counter(own for own, _ in shapes) == Counter(weight for _, weight in shapes)
    }
