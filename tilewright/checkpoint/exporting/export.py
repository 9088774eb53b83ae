"""One export, from the model to the disk."""

from __future__ import annotations

from pathlib import Path

import torch

from tilewright.checkpoint.arguments import Request
from tilewright.checkpoint.errors import CheckpointError, refusal
from tilewright.checkpoint.exporting.configuration import changed_configuration
from tilewright.checkpoint.exporting.folder import write_folder
from tilewright.checkpoint.exporting.original import Original
from tilewright.checkpoint.exporting.transformers_model import Blueprint
from tilewright.checkpoint.exporting.weights import ModelWeights
from tilewright.checkpoint.exporting.weights_file import is_file_target, write_weights
from tilewright.checkpoint.planning.weights import WeightsPlan, plan_weights

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LOADING_REMEDY = (
    "Give the rules by which it loads. Added rows need `KEY -> KEY, resize=0`, a weight that only the model has needs "
    "`_ -> KEY`, one that only the original has needs `KEY -> _`, and adapters need merging first"
)


class Export:
    """All ranks make one and gather its `weights`. Then the first rank calls `write`."""

    def __init__(self, path: Path, original: Original, request: Request, dtype: torch.dtype | None) -> None:
        model, like = request.model, original.path
        model.refuse_lazy(request.selection)
        weights = plan_weights(original.contents, request)
        _refuse_irreversible(weights)
        if dtype is not None and dtype not in _DTYPES:
            raise CheckpointError(f"dtype= must be one of {', '.join(map(str, _DTYPES))}, not {dtype!r}")
        if weights.plan.problems:
            raise refusal(
                f"Nothing was exported, because {like} does not load. {_LOADING_REMEDY}", weights.plan.problems
            )
        if {row.action for row in weights.plan.rows} == {"missing", "unexpected"}:
            raise CheckpointError(f"Nothing was exported, because no key of {like} fits the model. {_LOADING_REMEDY}")
        self._path, self._model, self._original, self._dtype = path, model, original, dtype
        self._is_file = is_file_target(path)
        self.weights = ModelWeights(model, original, weights, dtype)

    def write(self) -> Path:
        original = self._original
        if self._is_file:
            write_weights(self._path, self.weights.exported(None).entries, original.contents.files)
            return self._path
        blueprint = Blueprint.of(self._model, original, self.weights.keys, self.weights.loaded)
        weights = self.weights.exported(blueprint)
        configuration = changed_configuration(self._model, original, weights, blueprint, self._dtype)
        file = self._path / original.weights_name
        write_folder(file, weights.entries, original.other_files(self._path) | configuration, original.contents.files)
        return file


def _refuse_irreversible(weights: WeightsPlan) -> None:
    """An export can undo wrappers and renames, but nothing else that a module's loading code does."""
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
