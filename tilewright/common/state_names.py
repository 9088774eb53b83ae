"""Names in the state of optimizers and layers, which tables and checkpoints must spell as those do."""

MOMENTS = ("exp_avg", "exp_avg_sq")
MASTER = "master_weight"
# Beside a sparse convolution's pointwise weight, which spconv stores under the same shape in another order.
ROW_MAJOR = "weight_is_row_major"
