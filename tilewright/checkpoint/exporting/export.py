"""One export, from the model to the disk."""

from __future__ import annotations

from pathlib import Path

import torch

from tilewright.checkpoint.contents import Contents
from tilewright.checkpoint.errors import CheckpointError, refusal
from tilewright.checkpoint.exporting.configuration import changed_configuration
from tilewright.checkpoint.exporting.folder import write_folder
from tilewright.checkpoint.exporting.original import Original
from tilewright.checkpoint.exporting.transformers_model import Blueprint
from tilewright.checkpoint.exporting.weights import ModelWeights
from tilewright.checkpoint.exporting.weights_file import is_file_target, write_weights
from tilewright.checkpoint.live import LiveModel
from tilewright.checkpoint.planning.weights import WeightsPlan
from tilewright.checkpoint.ranks import Ranks

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LOADING_REMEDY = (
    "Give the rules by which it loads. Added rows need `KEY -> KEY, resize=0`, a weight that only the model has needs "
    "`_ -> KEY`, one that only the original has needs `KEY -> _`, and adapters need merging first"
)


class Export:
    """`weights` is the plan by which `original` loads. `gather` is collective, and `write` is for the first rank."""

    def __init__(
        self,
        path: Path,
        like: Path,
        model: LiveModel,
        original: Contents,
        weights: WeightsPlan,
        dtype: torch.dtype | None,
    ) -> None:
        if dtype is not None and dtype not in _DTYPES:
            raise CheckpointError(f"dtype= must be one of {', '.join(map(str, _DTYPES))}, not {dtype!r}")
        if weights.plan.problems:
            raise refusal(
                f"Nothing was exported, because {like} does not load. {_LOADING_REMEDY}", weights.plan.problems
            )
        if {row.action for row in weights.plan.rows} == {"missing", "unexpected"}:
            raise CheckpointError(f"Nothing was exported, because no key of {like} fits the model. {_LOADING_REMEDY}")
        self._path, self._model, self._dtype = path, model, dtype
        self._is_file = is_file_target(path)
        self._original = Original(like, original)
        self._weights = ModelWeights(model, self._original, weights, dtype)

    def gather(self, ranks: Ranks) -> None:
        self._weights.gather(ranks)

    def write(self) -> Path:
        original = self._original
        if self._is_file:
            write_weights(self._path, self._weights.exported(None).entries, original.contents.files)
            return self._path
        blueprint = Blueprint.of(self._model, original, self._weights.keys, self._weights.loaded)
        weights = self._weights.exported(blueprint)
        configuration = changed_configuration(self._model, original, weights, blueprint, self._dtype)
        file = self._path / original.weights_name
        write_folder(file, weights.entries, original.other_files(self._path) | configuration, original.contents.files)
        return file
