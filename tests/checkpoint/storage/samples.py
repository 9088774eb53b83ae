"""Small checkpoints for the tests of storage."""

import json

import torch

from tilewright.checkpoint.contents import Contents, Group, OptimizerContents
from tilewright.checkpoint.ranks import Ranks
from tilewright.checkpoint.storage.codec import freeze
from tilewright.checkpoint.storage.manifest import checksum
from tilewright.checkpoint.storage.reading import read_checkpoint, verify_files
from tilewright.checkpoint.storage.writing import write_checkpoint
from tilewright.checkpoint.values import Held


def frozen(value):
    return freeze(value, "value", snapshot=True)


def stamped(stamp):
    """A checkpoint in which every part, and every file, holds the number `stamp`."""

    def filled():
        return torch.full((3, 2), float(stamp))

    optimizer = OptimizerContents({"w": {"exp_avg": Held(filled())}}, [Group(["w"], frozen({"lr": stamp}))], "Adam")
    return Contents("", {"w": Held(filled())}, lambda: [optimizer], {}, [frozen(filled())], frozen(stamp))


def stamp_of(path):
    """The stamp of a checkpoint that must be whole."""
    assert verify_files(path) == []
    contents = read_checkpoint(path)
    [optimizer] = contents.optimizers()
    tensors = [contents.weights["w"].read(), optimizer.state["w"]["exp_avg"].read(), contents.rng[0].read(True)]
    [stamp] = {contents.extra.read(True), *torch.cat(tensors).flatten().tolist()}
    return stamp


def save(path, contents):
    write_checkpoint(path, contents, Ranks())
    return path


def save_weights(path, **tensors):
    return save(path, Contents("", {key: Held(tensor) for key, tensor in tensors.items()}))


def strays(path):
    return sorted(file.name for file in set(path.iterdir()) - set(read_checkpoint(path).files))


def data_file(path, kind):
    [file] = path.glob(f"{kind}-*.safetensors")
    return file


def flip(file, position):
    with open(file, "r+b") as opened:
        opened.seek(position)
        [byte] = opened.read(1)
        opened.seek(position)
        opened.write(bytes([byte ^ 1]))


def edit_manifest(path, change):
    """Keeps the checksum right."""
    manifest = json.loads((path / "manifest.json").read_text())
    change(manifest)
    (path / "manifest.json").write_text(json.dumps(manifest | {"crc32": checksum(manifest)}))
