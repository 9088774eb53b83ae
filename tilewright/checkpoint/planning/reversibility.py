"""An export undoes wrappers and renames. What else a module's code does to a checkpoint, nothing can run backwards."""

from __future__ import annotations

from tilewright.checkpoint.errors import refusal
from tilewright.checkpoint.planning.weights import WeightsPlan


def refuse_irreversible(weights: WeightsPlan) -> None:
    plan, migration = weights.plan, weights.migration
    assert migration is not None
    # New keys can follow the others only if one prefix is all that sets those apart from the model's.
    prefixes = {row.sources[0].removesuffix(row.key) for row in plan.rows if row.action == "load" and row.sources}
    unclear = weights.wrapped if len(prefixes) > 1 and not plan.problems else ()
    problems = []
    for key, action, _, _, lines in plan.rows:
        if key in migration.computed:
            problems.append(f"its module's loading code computes {key!r}")
        elif key in migration.reshaped:
            problems.append(f"{key!r} has another shape or dtype there, to which its module's loading code changes it")
        elif action == "keep" and not lines:
            # Batch norm's count may stay behind, since only training uses it.
            if key.rpartition(".")[2] != "num_batches_tracked":
                problems.append(f"{key!r} has no place there, though its module loads without it")
        elif action in ("keep", "missing") and key.startswith(unclear):
            problems.append(f"only the model has {key!r}, and it is unclear which wrapper's prefix it should get")
    if problems:
        remedy = "leave these out with skip=[...], or give like= a checkpoint that has the model's own keys"
        raise refusal(f"Nothing was exported, since the original's layout cannot hold the model; {remedy}", problems)
