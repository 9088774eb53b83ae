"""Files that torch.save wrote, read without running any code of theirs."""

from __future__ import annotations

import pickle
import re
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.foreign.signatures import Kind, kind_of
from tilewright.checkpoint.foreign.tree import Place, children, dotted

_DEEPEST = 64


def load_torch_file(path: Path) -> Any:
    kind = kind_of(path)
    if kind not in (Kind.TORCH_ZIP, Kind.TORCH_LEGACY):
        raise CheckpointError(f"{path} is not a torch.save file")
    if path.suffix == ".safetensors":
        # torch would go by the name, and hand the file to safetensors.
        with path.open("rb") as file:
            return load_safely(file, str(path))
    return load_safely(path, str(path), mmap=kind is Kind.TORCH_ZIP)


def load_safely(source: Path | IO[bytes], label: str, *, mmap: bool = False) -> Any:
    try:
        root = torch.load(source, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise CheckpointError(f"{label} {_why_unreadable(error)}") from error
    _require_plain_tensors(root, (), label)
    return root


def _why_unreadable(error: Exception) -> str:
    message = str(error)
    if "TorchScript" in message:
        return "is a TorchScript archive; save the module's state_dict() instead"
    if isinstance(error, pickle.UnpicklingError):
        if refused := re.search(r"GLOBAL (\S+)|but got <class '(\S+)'>", message):
            return (
                f"holds a pickled {refused[1] or refused[2]}, which torch.load(weights_only=True) refuses as it could "
                "run code. Save only state dicts and plain values, or, if you trust the file, allow the class with "
                "torch.serialization.safe_globals"
            )
        if reason := re.search(r"WeightsUnpickler error:\s*(.+)", message):
            return f"is damaged, or is a pickle that torch.load(weights_only=True) refuses: {reason[1]}"
    first_line = re.sub(r"^\[enforce fail.*?\] \. ", "", message).partition("\n")[0]
    reason_given = first_line.partition(". ")[0] or type(error).__name__
    return f"is truncated or damaged, or torch.save did not write it: {reason_given}"


def _require_plain_tensors(node: Any, place: Place, label: str) -> None:
    if len(place) > _DEEPEST:
        raise CheckpointError(f"{label} contains itself, or is nested more than {_DEEPEST} deep")
    if isinstance(node, Tensor):
        if node.is_meta:
            raise CheckpointError(f"{label}: {dotted(place)!r} was saved from the meta device and has no values")
        if type(node).__name__ == "DTensor":
            raise CheckpointError(
                f"{label}: {dotted(place)!r} is one rank's part of a DTensor; save a full state dict, or use "
                "torch.distributed.checkpoint"
            )
    for key, child in children(node):
        _require_plain_tensors(child, (*place, key), label)
