"""Tells what a file is from its first bytes."""

from __future__ import annotations

import codecs
import enum
import stat
from pathlib import Path, PurePosixPath

from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.foreign.archive import ZIP_SIGNATURE

# torch.save's older format begins with this number, pickled.
_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_OTHER_FORMATS = {
    b"GGUF": "a GGUF file",
    b"\x89HDF": "an HDF5 file",
    b"\x93NUMPY": "a NumPy array",
    b"\x1f\x8b": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\x80": "a pickle that is cut short or that torch.save did not write",
}


class Kind(enum.Enum):
    SAFETENSORS = enum.auto()
    TORCH_ZIP = enum.auto()
    TORCH_LEGACY = enum.auto()
    JSON = enum.auto()


def kind_of(path: Path) -> Kind:
    head = first_bytes(path)
    # The length of a safetensors header can begin with any byte, so this test comes first.
    if head[4:8] == bytes(4) and head[8:].lstrip().startswith(b"{"):
        return Kind.SAFETENSORS
    if head.startswith(ZIP_SIGNATURE):
        return Kind.TORCH_ZIP
    if head.startswith(b"\x80") and _TORCH_MAGIC.to_bytes(10, "little") in head[:32]:
        return Kind.TORCH_LEGACY
    if head.startswith(b"L%dL" % _TORCH_MAGIC):  # Protocols 0 and 1 write it as text.
        return Kind.TORCH_LEGACY
    if _as_text(head).startswith(("{", "[")) or path.suffix == ".json":
        return Kind.JSON
    for signature, description in _OTHER_FORMATS.items():
        if head.startswith(signature) and len(head) > 8:
            raise CheckpointError(f"{path} is {description}; only safetensors and torch.save files can be read")
    raise CheckpointError(f"{path} is neither a safetensors file nor a torch.save file, or it is truncated or damaged")


def first_bytes(path: Path) -> bytes:
    """Refuses what a failed download leaves in a file's place."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise CheckpointError(f"{path} is not a regular file")
        with path.open("rb") as file:
            head = file.read(512)
    except FileNotFoundError:
        problem = f"is a link to {path.readlink()}, which does not exist" if path.is_symlink() else "does not exist"
        raise CheckpointError(f"{path} {problem}") from None
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    if not head:
        raise CheckpointError(f"{path} is empty")
    text = _as_text(head).lower()
    if text.startswith("version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself; fetch it with `git lfs pull`")
    if text.startswith(("<!doctype", "<html", "<head", "<body", "<?xml", "<!--")):
        raise CheckpointError(f"{path} is an HTML or XML page, not a checkpoint; download the file again")
    return head


def member(folder: Path, name: str, listed_in: Path) -> Path:
    """The file `name` of `folder`. Links are not resolved, as the Hugging Face cache is made of them."""
    relative = PurePosixPath(name)
    if relative.is_absolute() or ".." in relative.parts or not relative.parts or "\0" in name:
        raise CheckpointError(f"{listed_in} names {name!r}, which is outside its folder")
    return folder / relative


def _as_text(head: bytes) -> str:
    wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return head.decode("utf-16" if wide else "utf-8-sig", "replace").lstrip()
