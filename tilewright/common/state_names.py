"""Names in the state of optimizers and layers, which tables and checkpoints must spell as those do."""

from collections.abc import Sequence

MOMENTS = ("exp_avg", "exp_avg_sq")
SUM, ROW_SUM, FTRL_STATE = "sum", "row_sum", ("accumulator", "linear")
# A hash table holds one of these groups for its optimizer, with a row for each key. That of ROW_SUM is one number.
TABLE_STATES = (MOMENTS, (SUM,), (ROW_SUM,), FTRL_STATE)
TABLE_STATE = tuple(name for group in TABLE_STATES for name in group)
MASTER = "master_weight"
# Beside a sparse convolution's pointwise weight, which spconv stores under the same shape in another order.
ROW_MAJOR = "weight_is_row_major"


def state_shape(name: str, weight: Sequence[int]) -> tuple[int, ...]:
    return (weight[0], 1) if name == ROW_SUM and len(weight) > 1 else tuple(weight)
