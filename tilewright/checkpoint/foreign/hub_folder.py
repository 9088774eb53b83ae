"""A Hugging Face folder: its shards as one set of weights, and what a Trainer saved beside them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tilewright.checkpoint.contents import Contents, Opaque, OptimizerContents, Outline
from tilewright.checkpoint.errors import CheckpointError, refusal
from tilewright.checkpoint.foreign import tree
from tilewright.checkpoint.foreign.copies import Unread
from tilewright.checkpoint.foreign.dcp_shards import join_ranks, read_whole_tensors
from tilewright.checkpoint.foreign.hints import Hints
from tilewright.checkpoint.foreign.hub_files import WeightFiles
from tilewright.checkpoint.foreign.layout import contents_of
from tilewright.checkpoint.foreign.optimizer_state import read_optimizers
from tilewright.checkpoint.foreign.signatures import Kind, kind_of
from tilewright.checkpoint.foreign.torch_file import load_torch_file
from tilewright.checkpoint.foreign.torch_tensors import Strided
from tilewright.checkpoint.foreign.trainer_order import TrainerOrder
from tilewright.checkpoint.values import Values

_FORMAT = "Hugging Face folder"
_OPTIMIZER_FILES = ("optimizer.pt", "optimizer.bin")
_STATE_FILES = ("scheduler.bin", "scheduler.pt", "scaler.pt")


def read_hub_folder(folder: Path, found: WeightFiles, hints: Hints, verify: bool) -> Contents:
    optimizer = next(iter(_present(folder, _OPTIMIZER_FILES)), None)
    own_hints = Hints(hints.weights_key) if optimizer else hints
    index_faults: list[str] = []
    if found.index or len(found.files) > 1 or kind_of(found.files[0]) is Kind.SAFETENSORS:
        own_hints.refuse(folder, "its weights are not nested", "weights_key", "optimizer_key")
        root, source = _merged(folder, found, verify), found.index or folder
        index_faults = _total_size_faults(found, root)
    else:
        root, source = load_torch_file(found.files[0], verify), found.files[0]
    others = _present(folder, _STATE_FILES)
    files = [file for file in (found.index, *found.files, optimizer, *others) if file]
    contents = contents_of(root, own_hints, source, _FORMAT, files)
    state: dict[str, list[Opaque]] = {file.stem: [Unread.of(partial(_load_state, file, verify))] for file in others}
    contents = replace(contents, state=state | contents.state, index_faults=index_faults)
    if optimizer is None:
        return contents

    def for_model(model: Outline | None) -> Contents:
        order = TrainerOrder(folder, contents.weights, keys_keep_order=source == found.files[0], model=model)
        return replace(contents, optimizers=partial(_read_optimizer_file, optimizer, order, hints, verify))

    return replace(for_model(None), for_model=for_model if hints.param_names is None else None)


def _present(folder: Path, names: tuple[str, ...]) -> list[Path]:
    return [folder / name for name in names if (folder / name).exists() or (folder / name).is_symlink()]


def _load_state(file: Path, may_verify: bool, verify: bool) -> Any:
    return load_torch_file(file, may_verify and verify)


def _read_optimizer_file(file: Path, order: TrainerOrder, hints: Hints, verify: bool) -> list[OptimizerContents]:
    root = load_torch_file(file, verify)
    place = tree.select(root, hints.optimizer_key or "", "optimizer_key", file)
    return read_optimizers(tree.at(root, place), order.weights, hints.param_names, file, order)


def _merged(folder: Path, found: WeightFiles, verify: bool) -> dict[str, Any]:
    """A key that the index omits is kept, as `from_pretrained` loads it too."""
    if found.by_rank:
        return join_ranks(folder, found.files)
    merged: dict[str, Any] = {}
    origins: dict[str, Path] = {}
    problems = []
    for file in found.files:
        shard = read_whole_tensors(file) if kind_of(file) is Kind.SAFETENSORS else load_torch_file(file, verify)
        if not isinstance(shard, Mapping):
            raise CheckpointError(f"{file} does not hold a dict of tensors")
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
        raise refusal(f"the shards of {found.index or folder} do not fit together", problems)
    return merged


def _total_size_faults(found: WeightFiles, merged: Mapping[str, Any]) -> list[str]:
    """Writers count in several ways: a tie once or twice, a bool as a bit or a byte, the headers or not."""
    tensors = [node for node in merged.values() if isinstance(node, Values)]
    # Nothing says how anything but a tensor was counted.
    if found.total_size is None or len(tensors) < len(merged):
        return []
    counts = {sum(file.stat().st_size for file in found.files)}
    for counted in (tensors, [merged[key] for key in found.weight_map]):
        storages = {each.storage if isinstance(each, Strided) else each for each in counted}
        bools = sum(values.nbytes for values in counted if values.dtype == torch.bool)
        for nbytes in (sum(values.nbytes for values in counted), sum(each.nbytes for each in storages)):
            counts |= {nbytes, nbytes - bools * 7 // 8}
    if math.ceil(found.total_size) in counts:
        return []
    return [
        f"{found.index} gives a total_size of {found.total_size:,} bytes, but the tensors in its shards have "
        f"{sum(values.nbytes for values in tensors):,}. A shard may come from another save. If the index is what "
        "is wrong, remove its total_size, or load with verify=False"
    ]
