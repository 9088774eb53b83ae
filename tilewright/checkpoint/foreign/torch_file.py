"""Files that torch.save wrote, read without running any code of theirs.

`torch.load` will not do: it refuses a whole file for one unknown object, compares no checksum, and maps the bytes of
a compressed record as if they were values.
"""

from __future__ import annotations

import ast
import contextlib
import io
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tilewright.checkpoint.errors import CheckpointError, reported
from tilewright.checkpoint.foreign.archive import PICKLE, Archive
from tilewright.checkpoint.foreign.pickles import DEEPEST, PLAIN_DATA, Inert, TooDeepError, stand_in, unpickle
from tilewright.checkpoint.foreign.signatures import Kind, kind_of
from tilewright.checkpoint.foreign.torch_tensors import TENSORS, Storage, Strided
from tilewright.checkpoint.foreign.tree import Place, children, dotted, holds_tensors
from tilewright.checkpoint.storage.disk import reading
from tilewright.checkpoint.storage.mapped import map_whole

_LEGACY_VERSION = 1001
_COUNT_BYTES = 8
_WITHOUT_VALUES = {
    "_rebuild_meta_tensor_no_storage": "was saved from the meta device and has no values",
    "DTensor": "is one rank's part of a DTensor; save a full state dict, or use torch.distributed.checkpoint",
}


def load_torch_file(path: Path, verify: bool = True) -> Any:
    """What the file holds, with its tensors unread and its unknown objects inert."""
    kind = kind_of(path)
    if kind is Kind.TORCH_ZIP:
        return load_archive(map_whole(path), str(path), verify)
    if kind is not Kind.TORCH_LEGACY:
        raise CheckpointError(f"{path} is not a torch.save file")
    with _parsing(str(path)):
        return _usable(_load_legacy(path), str(path))


def open_archive(memory: memoryview, label: str, verify: bool = True) -> Archive:
    with _parsing(label):
        return Archive(memory, label, verify)


def load_archive(memory: memoryview, label: str, verify: bool) -> Any:
    archive = open_archive(memory, label, verify)
    if "constants.pkl" in archive.records:
        raise CheckpointError(f"{label} is a TorchScript archive; save the module's state_dict() instead")
    order = archive.checked("byteorder") if "byteorder" in archive.records else b"little"
    if order not in (b"little", b"big"):
        raise CheckpointError(f"{label} has the unknown byte order {order[:20]!r}")

    def storage(key: str, nbytes: int) -> Storage:
        name = f"data/{key}"
        if name not in archive.records or archive.records[name].file_size != nbytes:
            raise ValueError(f"its record {name!r} is missing, or does not have {nbytes:,} bytes")
        return Storage(nbytes, partial(archive.read, name), (partial(archive.check, name),), order == b"big")

    with _parsing(label):
        return _usable(unpickle(io.BytesIO(archive.checked(PICKLE)), TENSORS, _Storages(storage).find), label)


def _load_legacy(path: Path) -> Any:
    """Five pickles, then each storage after its length. It is little-endian on every machine, and has no checksums."""
    memory = map_whole(path)
    data: dict[str, memoryview] = {}
    storages = _Storages(lambda key, nbytes: Storage(nbytes, lambda: data[key]))
    with reading(path) as file:
        _magic, version, _machine = (unpickle(file, PLAIN_DATA) for _ in range(3))
        if version != _LEGACY_VERSION:
            raise ValueError(f"its version is {version!r}")
        root = unpickle(file, TENSORS, storages.find)
        keys, position = unpickle(file, PLAIN_DATA), file.tell()
    if sorted(keys) != sorted(storages.found):
        raise ValueError("its list of storages does not match its tensors")
    for key in keys:
        whole, start = storages.found[key], position + _COUNT_BYTES
        count, position = int.from_bytes(memory[position:start], "little"), start + whole.nbytes
        if position > len(memory) or (count,) != whole.shape:
            raise ValueError("a storage is cut short")
        data[key] = memory[start:position]
    return root


class _Storages:
    """Answers the references by which a pickle names its storages. Each is given as a flat tensor."""

    def __init__(self, make: Callable[[str, int], Storage]) -> None:
        self._make = make
        self.found: dict[str, Strided] = {}

    def find(self, reference: Any) -> Any:
        if isinstance(reference, str):
            # Protocol 0 keeps only the text of the reference.
            reference = ast.literal_eval(re.sub(r"<class ('[^']*')>", r"\1", reference))
        match reference:
            case ("module", kind, *_):
                return stand_in(kind) if isinstance(kind, str) else kind
            case ("storage", kind, str(key), _, int(count), *rest):
                dtype = _dtype_of(kind if isinstance(kind, str) else kind.name)
                if key not in self.found:
                    self.found[key] = Strided(self._make(key, count * dtype.itemsize), dtype, 0, (count,), (1,))
                # The oldest files can name a part of a storage.
                _, start, length = rest[0] if rest and rest[0] else (key, 0, count)
                return Strided(self.found[key].storage, dtype, start, (length,), (1,))
        raise ValueError("it has a reference to something other than a storage")


def _dtype_of(storage_class: str) -> torch.dtype:
    name = storage_class.rpartition(".")[2]
    return torch.uint8 if name == "UntypedStorage" else torch.serialization.StorageType(name).dtype


@contextlib.contextmanager
def _parsing(label: str) -> Iterator[None]:
    """A damaged pickle or archive can raise almost anything."""
    with reported(f"{label} is truncated or damaged, or torch.save did not write it"):
        try:
            yield
        except TooDeepError:
            raise CheckpointError(f"{label} contains itself, or is nested more than {DEEPEST} deep") from None


def _usable(root: Any, label: str) -> Any:
    """Refuses tensors without values. A dict of an unknown class becomes a plain one if there are tensors in it."""
    seen: dict[Inert, Any] = {}

    def visit(node: Any, place: Place) -> Any:
        if len(place) > DEEPEST:
            raise TooDeepError
        if isinstance(node, Inert):
            if reason := _WITHOUT_VALUES.get(node.name.rpartition(".")[2]):
                raise CheckpointError(f"{label}: {dotted(place)!r} {reason}")
            if node not in seen:
                seen[node] = node  # It may contain itself.
                if holds_tensors(plain := visit(dict(node.items), place)):
                    seen[node] = plain
            return seen[node]
        for key, child in list(children(node)):
            if (usable := visit(child, (*place, key))) is not child and not isinstance(node, tuple):
                node[key] = usable
        return node

    return visit(root, ())
