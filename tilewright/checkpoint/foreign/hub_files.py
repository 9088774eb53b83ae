"""Which files of a Hugging Face folder hold its weights."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilewright.checkpoint.errors import CheckpointError, listed
from tilewright.checkpoint.foreign.dcp_shards import RANK_FILE
from tilewright.checkpoint.foreign.signatures import first_bytes, member
from tilewright.checkpoint.storage.disk import reading

LARGEST_INDEX = 64 << 20

_USUAL_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model", "adapter_model")
_WEIGHTS = re.compile(r"([^.].*)\.(safetensors|bin|pt|pth|ckpt)")
_INDEX = re.compile(r"([^.].*)\.(safetensors|bin)\.index(\.[^.]+)?\.json")
_SHARD = re.compile(r"-([0-9]{1,6})-of-([0-9]{1,6})(?=\.)")
_TRAINER_FILE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state)(_\d+)?\.\w+")


@dataclass(frozen=True)
class WeightFiles:
    """`weight_map` and `total_size` are what an index claims: the file of each key, and the bytes of all.

    With `by_rank`, each file has one rank's parts of the tensors.
    """

    files: list[Path]
    index: Path | None = None
    weight_map: dict[str, Path] = field(default_factory=dict)
    total_size: int | float | None = None
    by_rank: bool = False


def choose_files(folder: Path, names: list[str]) -> WeightFiles:
    # Shards and their index are filed under the name that the unsharded file would have.
    models: dict[tuple[str, str], list[str]] = {}
    for name in names:
        if RANK_FILE.fullmatch(name):
            continue
        if index := _INDEX.fullmatch(name):
            models.setdefault((index[1] + (index[3] or ""), index[2]), []).append(name)
        elif (match := _WEIGHTS.fullmatch(_SHARD.sub("", name))) and not _TRAINER_FILE.fullmatch(name):
            if not (folder / name).is_dir():
                models.setdefault((match[1].removesuffix(f".{match[2]}"), match[2]), []).append(name)
    of_ranks = [folder / name for name in names if RANK_FILE.fullmatch(name)]
    if of_ranks and not any(stem.partition(".")[0] in _USUAL_STEMS for stem, _ in models):
        return WeightFiles(of_ranks, by_rank=True)
    if not models:
        raise CheckpointError(f"{folder} holds no checkpoint. Its entries: {listed(names)}")
    ranks = {model: _rank(*model, files) for model, files in models.items()}
    first = min(ranks.values())
    best = [files for model, files in models.items() if ranks[model] == first]
    if len(best) > 1:
        raise _ambiguous(folder, [next(filter(_INDEX.fullmatch, files), files[0]) for files in best])
    indexes = [name for name in best[0] if _INDEX.fullmatch(name)]
    shards = [name for name in best[0] if _SHARD.search(name)]
    single = [name for name in best[0] if name not in {*indexes, *shards}]
    if len(indexes) == 1:
        indexed = read_index(folder / indexes[0])
        if all(folder / name in indexed.files for name in single):
            return indexed
    elif not indexes and not single:
        return WeightFiles(_all_shards(folder, shards))
    elif len(best[0]) == 1:
        return WeightFiles([folder / single[0]])
    raise _ambiguous(folder, single + (indexes or shards))


def _rank(stem: str, suffix: str, files: list[str]) -> tuple[bool, ...]:
    """Lowest first: the usual names, without a variant such as ".fp16", and safetensors before pickles."""
    base, _, variant = stem.partition(".")
    if base in _USUAL_STEMS:
        return (False, bool(variant), suffix != "safetensors")
    return (True, not any(map(_INDEX.fullmatch, files)), suffix != "safetensors")


def _ambiguous(folder: Path, candidates: list[str]) -> CheckpointError:
    return CheckpointError(f"{folder} is ambiguous: it holds {listed(candidates)}. Give the path of one file or index")


def _all_shards(folder: Path, names: list[str]) -> list[Path]:
    matches = [match for match in map(_SHARD.search, names) if match]
    totals = {int(match[2]) for match in matches}
    numbers = {int(match[1]) for match in matches}
    if len(totals) > 1 or len(numbers) < len(names):
        raise CheckpointError(f"{folder} is ambiguous: it has no index, and shards of several saves: {listed(names)}")
    total, sample = totals.pop(), matches[0]
    # A few models count from zero, and then the second number may be the last shard's.
    expected = range(total) if 0 in numbers else range(1, total + 1)
    missing = [
        f"{sample.string[: sample.start(1)]}{number:0{len(sample[1])}}{sample.string[sample.end(1) :]}"
        for number in expected
        if number not in numbers
    ]
    if missing:
        raise CheckpointError(f"{folder} lacks the shards {listed(missing)}")
    return [folder / name for name in names]


def read_index(path: Path) -> WeightFiles:
    first_bytes(path)
    with reading(path) as file:
        data = file.read(LARGEST_INDEX + 1)
    if len(data) > LARGEST_INDEX:
        raise CheckpointError(f"{path} is larger than the limit for an index, {LARGEST_INDEX >> 20} MiB")
    try:
        index = json.loads(data, object_pairs_hook=_without_conflicts)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON, or is truncated: {error}") from error
    names = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(names, dict) or not names or not all(isinstance(name, str) for name in names.values()):
        raise CheckpointError(f"{path} is JSON, but no index: it needs a 'weight_map' from keys to the names of files")
    files = {name: member(path.parent, name, path) for name in set(names.values())}
    if missing := sorted(name for name, file in files.items() if not file.exists()):
        raise CheckpointError(f"{path} names files that do not exist: {listed(missing)}")
    weight_map = {key: files[name] for key, name in names.items()}
    match index:
        # Tools that do not count write zero.
        case {"metadata": {"total_size": int(total_size) | float(total_size)}} if 0 < total_size < 2**63:
            return WeightFiles(sorted(set(files.values())), path, weight_map, total_size)
    return WeightFiles(sorted(set(files.values())), path, weight_map)


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if result.setdefault(key, value) is not value and result[key] != value:
            raise ValueError(f"{key!r} has two values")
    return result
