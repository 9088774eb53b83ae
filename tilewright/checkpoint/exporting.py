"""Writes weights for other programs: one safetensors file, alone or in a Hugging Face folder."""

from __future__ import annotations

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from tilewright.checkpoint.contents import Contents, Entry
from tilewright.checkpoint.errors import CheckpointError, refusal
from tilewright.checkpoint.live import LiveModel, is_plain_entry
from tilewright.checkpoint.planning.inverse import invert
from tilewright.checkpoint.planning.transforms import Step
from tilewright.checkpoint.planning.weights import WeightsPlan
from tilewright.checkpoint.ranks import Ranks
from tilewright.checkpoint.storage.manifest import is_ours
from tilewright.checkpoint.storage.safetensors_file import read_safetensors, write_safetensors
from tilewright.checkpoint.tables.exporting import as_tensors, exported_tables
from tilewright.checkpoint.tensors import check_dense
from tilewright.checkpoint.values import Held, Values
from tilewright.common.tensors import is_distributed

SUFFIX = ".safetensors"
# `from_pretrained` asks for the format. The writer's name tells a file that may be replaced.
_METADATA = {"format": "pt", "writer": "tilewright"}
_COMPANIONS = ("*config.json", "tokenizer.*", "*.model", "vocab.*", "merges.txt", "*tokens*.json", "*.jinja")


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
        self._like, self._original, self._model, self._dtype = like, original, model, dtype
        self._file = path if path.suffix == SUFFIX else path / _file_name(original)
        self._is_folder = self._file != path
        if weights.plan.problems:
            raise refusal(f"Nothing was exported, because {like} does not load by these rules", weights.plan.problems)
        self._loaded = {
            key: value
            for key, value in weights.values.items()
            if isinstance(value, Step) and is_plain_entry(key, model.entries[key])
        }
        for key in self._loaded:
            check_dense(model.entries[key], key)
            if model.entries[key].is_meta:
                raise CheckpointError(f"{key!r} is on the meta device, and has no values to export")
        self._live: dict[str, Values] = {}
        self._tables = exported_tables(model, weights)

    def gather(self, ranks: Ranks) -> None:
        for key in self._loaded:
            tensor = self._model.entries[key].detach()
            if is_distributed(tensor):
                tensor = tensor.full_tensor()
                tensor = tensor.cpu() if ranks.index == 0 else tensor.to("meta")
            self._live[key] = Held(tensor)

    def write(self) -> Path:
        restored, tests = invert(self._loaded, self._live)
        if problems := [problem for test in tests if (problem := test())]:
            raise refusal("Nothing was exported", problems)
        weights: dict[str, Entry] = {key: restored.get(entry, entry) for key, entry in self._original.weights.items()}  # type: ignore[arg-type]
        weights |= {key: self._tables[e] for key, e in self._original.weights.items() if e in self._tables}
        if self._is_folder:
            _check_folder(self._file.parent)
        write_weights(self._file, weights, self._original.files)
        if self._is_folder and self._like.is_dir():
            _copy_companions(self._like, self._file.parent)
        return self._file


def write_weights(file: Path, weights: Mapping[str, Entry], protected: Sequence[Path]) -> None:
    """Replaces only a file that this function wrote, and none of the `protected` ones."""
    weights = as_tensors(weights)
    tensors = {key: entry for key, entry in weights.items() if isinstance(entry, Values)}
    if others := [key for key in weights if key not in tensors]:
        raise CheckpointError(f"{others[0]!r} is not a tensor, so a safetensors file cannot hold it")
    if file.exists() and (not _is_export(file) or any(each.exists() and file.samefile(each) for each in protected)):
        raise CheckpointError(f"{file} exists, and is a source or was written by another program. Choose a new path")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CheckpointError(f"Cannot make the folder {file.parent}: {error.strerror}") from error
    write_safetensors(file, tensors, _METADATA)


def _is_export(file: Path) -> bool:
    try:
        return read_safetensors(file)[1] == _METADATA
    except CheckpointError:
        return False


def _file_name(original: Contents) -> str:
    """Diffusers and PEFT look for names of their own."""
    stems = ("diffusion_pytorch_model", "adapter_model")
    return next((stem for stem in stems for file in original.files if file.name.startswith(stem)), "model") + SUFFIX


def _check_folder(folder: Path) -> None:
    """Another checkpoint there could be loaded in place of the export."""
    if is_ours(folder) or any(any(folder.glob(name)) for name in ("*.index.json", "pytorch_model*.bin", ".metadata")):
        raise CheckpointError(f"{folder} holds another checkpoint. Export to a new folder")


def _copy_companions(original: Path, folder: Path) -> None:
    """The configuration and the tokenizer. A file that is there already stays."""
    for file in (file for pattern in _COMPANIONS for file in original.glob(pattern)):
        if file.is_file() and not (folder / file.name).exists():
            try:
                shutil.copyfile(file, folder / file.name)
            except OSError as error:
                (folder / file.name).unlink(missing_ok=True)
                raise CheckpointError(f"Cannot copy {file} to {folder}: {error.strerror}") from error
