"""A Hugging Face folder: its shards as one set of weights, and what a Trainer saved beside them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tilewright.checkpoint.contents import Contents, Opaque, OptimizerContents
from tilewright.checkpoint.errors import CheckpointError, refusal
from tilewright.checkpoint.foreign import tree
from tilewright.checkpoint.foreign.hints import Hints
from tilewright.checkpoint.foreign.hub_files import WeightFiles
from tilewright.checkpoint.foreign.layout import contents_of
from tilewright.checkpoint.foreign.optimizer_state import read_optimizers
from tilewright.checkpoint.foreign.signatures import Kind, kind_of
from tilewright.checkpoint.foreign.torch_file import load_torch_file
from tilewright.checkpoint.storage.safetensors_file import read_safetensors

_FORMAT = "Hugging Face folder"
_OPTIMIZER_FILES = ("optimizer.pt", "optimizer.bin")
_STATE_FILES = ("scheduler.bin", "scheduler.pt", "scaler.pt")


def read_hub_folder(folder: Path, found: WeightFiles, hints: Hints) -> Contents:
    optimizer = next(iter(_present(folder, _OPTIMIZER_FILES)), None)
    own_hints = Hints(hints.weights_key) if optimizer else hints
    if found.index or len(found.files) > 1 or kind_of(found.files[0]) is Kind.SAFETENSORS:
        own_hints.refuse(folder, "its weights are not nested", "weights_key", "optimizer_key")
        root, source = _merged(found), found.index or folder
    else:
        root, source = load_torch_file(found.files[0]), found.files[0]
    others = _present(folder, _STATE_FILES)
    files = [file for file in (found.index, *found.files, optimizer, *others) if file]
    contents = contents_of(root, own_hints, source, _FORMAT, files)
    state = {file.stem: [Opaque(partial(_read_state, file))] for file in others}
    optimizers = partial(_read_optimizer_file, optimizer, contents, hints) if optimizer else contents.optimizers
    return replace(contents, optimizers=optimizers, state=state | contents.state)


def _present(folder: Path, names: tuple[str, ...]) -> list[Path]:
    return [folder / name for name in names if (folder / name).exists() or (folder / name).is_symlink()]


def _read_state(file: Path, verify: bool) -> Any:
    return tree.fresh_copy(load_torch_file(file))


def _read_optimizer_file(file: Path, contents: Contents, hints: Hints) -> list[OptimizerContents]:
    root = load_torch_file(file)
    place = tree.select(root, hints.optimizer_key or "", "optimizer_key", file)
    return read_optimizers(tree.at(root, place), contents.weights, hints.param_names, file)


def _merged(found: WeightFiles) -> dict[str, Any]:
    """A key that the index omits is kept, as `from_pretrained` loads it too."""
    merged: dict[str, Any] = {}
    origins: dict[str, Path] = {}
    problems = []
    for file in found.files:
        shard = read_safetensors(file)[0] if kind_of(file) is Kind.SAFETENSORS else load_torch_file(file)
        if not isinstance(shard, Mapping):
            raise CheckpointError(f"{file} holds a {type(shard).__name__}, not a dict of tensors")
        for key, node in shard.items():
            if found.weight_map.get(key, file) != file:
                continue
            if key in merged:
                problems.append(f"{key!r} is in both {origins[key].name} and {file.name}")
            merged[key], origins[key] = node, file
    for key, file in found.weight_map.items():
        if key not in merged:
            problems.append(f"{key!r} is not in {file.name}, where the index puts it")
    if problems:
        raise refusal(f"the shards of {found.index or found.files[0].parent} do not fit together", problems)
    return merged
