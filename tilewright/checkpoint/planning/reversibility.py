"""An export undoes renames. What else a module's code does to a checkpoint, nothing can run backwards."""

from __future__ import annotations

from tilewright.checkpoint.errors import refusal
from tilewright.checkpoint.planning.weights import WeightsPlan


def refuse_irreversible(weights: WeightsPlan) -> None:
    """Batch norm's count may be left behind, since only training uses it."""
    if (migration := weights.migration) is None:
        return
    model, problems = migration.handover.model, []
    kept = {row.key for row in weights.plan.rows if row.action == "keep" and not row.lines}
    for key in model.entries:
        if key in migration.computed:
            problems.append(f"its module's loading code computes {key!r}")
        elif key in migration.reshaped:
            problems.append(f"{key!r} has another shape or dtype there, to which its module's loading code changes it")
        elif key in kept and key.rpartition(".")[2] != "num_batches_tracked":
            problems.append(f"{key!r} has no place there, though its module loads without it")
    if problems:
        remedy = "leave these out with skip=[...], or give like= a checkpoint that the model saved"
        raise refusal(f"Nothing was exported, since the original's layout cannot hold the model; {remedy}", problems)
