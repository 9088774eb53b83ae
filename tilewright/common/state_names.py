"""Names in an optimizer's state, which tables and checkpoints must spell as the optimizers do."""

MOMENTS = ("exp_avg", "exp_avg_sq")
MASTER = "master_weight"
