"""The shapes that an optimizer's state can have beside a weight of a given shape."""

from __future__ import annotations

from tilewright.checkpoint.boxes import Shape
from tilewright.common.state_names import MASTER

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
