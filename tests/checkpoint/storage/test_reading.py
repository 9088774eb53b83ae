import copy
import itertools
import json
import os
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch

from tests.checkpoint.storage.samples import data_file, edit_manifest, flip, save, save_weights, stamp_of, stamped
from tilewright.checkpoint.boxes import Box
from tilewright.checkpoint.contents import Opaque
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.storage import checksums
from tilewright.checkpoint.storage.manifest import MAX_MANIFEST_BYTES, is_ours
from tilewright.checkpoint.storage.mapped import Stored
from tilewright.checkpoint.storage.reading import read_checkpoint, verify_files

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "version-1"


def read_everything(path):
    contents = read_checkpoint(path)
    entries = [*contents.weights.values(), *contents.rng, *itertools.chain(*contents.state.values()), contents.extra]
    for optimizer in contents.optimizers():
        entries += [entry for state in optimizer.state.values() for entry in state.values()]
        entries += [group.options for group in optimizer.groups]
    return [entry.read(True) if isinstance(entry, Opaque) else entry.read() for entry in entries if entry]


@pytest.mark.parametrize("rewritten", [False, True])
def test_version_1_stays_readable(tmp_path, rewritten):
    path = save(tmp_path, read_checkpoint(VERSION_1)) if rewritten else VERSION_1
    assert verify_files(path) == []
    contents = read_checkpoint(path)
    weights, [optimizer] = contents.weights, contents.optimizers()
    assert list(weights) == ["embed.weight", "head.weight", "norm.bias"]
    assert weights["head.weight"] is weights["embed.weight"]
    assert weights["embed.weight"].read().tolist() == [[0, 1], [2, 3], [4, 5]]
    assert (weights["norm.bias"].dtype, weights["norm.bias"].read().tolist()) == (torch.bfloat16, [0.5, -2])
    assert optimizer.state["embed.weight"]["exp_avg"].read().tolist() == [[0, 0.25], [0.5, 0.75], [1, 1.25]]
    assert (optimizer.kind, optimizer.state["embed.weight"]["step"].read().item()) == ("AdamW", 7)
    [group] = optimizer.groups
    assert (group.keys, group.options.read(True)) == (["embed.weight"], {"lr": 0.001, "betas": (0.9, 0.999)})
    assert {name: [each.read(True) for each in states] for name, states in contents.state.items()} == {
        "scheduler": [{"milestones": Counter({3: 2}), "best": float("inf")}],
        "loader": [{"position": 10}, {"position": 11}],
    }
    assert [each.read(True)["cpu"].tolist() for each in contents.rng] == [[0, 255], [1, 255]]
    assert contents.extra.read(True) == {"epoch": 3, 2**70: b"\x00\xff"}


def test_damage_to_any_byte_is_caught_and_named(tmp_path):
    for file in read_checkpoint(save(tmp_path, stamped(1))).files:
        for position in range(file.stat().st_size):
            flip(file, position)
            [problem] = verify_files(tmp_path)
            assert file.name in problem and is_ours(tmp_path)
            with pytest.raises(CheckpointError, match=file.name):
                read_everything(tmp_path)
            flip(file, position)


def test_files_are_opened_only_when_needed(tmp_path):
    save(tmp_path, stamped(1))
    data_file(tmp_path, "optimizer").unlink()
    os.truncate(data_file(tmp_path, "state"), 100)
    contents = read_checkpoint(tmp_path)
    assert contents.weights["w"].read().sum() == 6
    with pytest.raises(CheckpointError, match=r"optimizer-0.* is missing"):
        contents.optimizers()[0].state["w"]["exp_avg"].read(verify=False)
    with pytest.raises(CheckpointError, match=r"state-0.* has 100 bytes"):
        contents.rng[0].read(False)
    assert len(verify_files(tmp_path)) == 2


def test_a_slice_is_verified_alone(tmp_path):
    x = torch.randn(3, 1 << 20)
    file = data_file(save_weights(tmp_path, x=x), "weights")
    flip(file, file.stat().st_size - 1)
    values = read_checkpoint(tmp_path).weights["x"]
    for box in [Box((0, 0), (2, 1 << 20)), Box((0, 5), (3, 3 << 17))]:
        assert torch.equal(values.read(box), box.of(x))
    with pytest.raises(CheckpointError, match=file.name):
        values.read(Box((0, (1 << 20) - 9), (3, 1)))
    assert (values.read(verify=False) != x).sum() == 1


def test_touched_chunks_are_exact(monkeypatch):
    monkeypatch.setattr(checksums, "CHUNK_BYTES", 16)
    rng = random.Random(0)
    for _ in range(500):
        shape = [rng.randint(1, 9) for _ in range(rng.randrange(5))]
        start = [rng.randrange(n) for n in shape]
        box = Box(tuple(start), tuple(rng.randint(1, n - first) for n, first in zip(shape, start, strict=True)))
        stored = Stored(shape, torch.int16, None, 2 * rng.randrange(20))
        places = torch.arange(stored.offset, stored.offset + stored.nbytes, 2).view(shape)
        assert list(checksums.touched_chunks(stored, box)) == (box.of(places) // 16).unique().tolist()


def test_reformatting_the_manifest_is_harmless(tmp_path):
    file = save(tmp_path, stamped(1)) / "manifest.json"
    text = json.dumps(json.loads(file.read_text()), indent=4, sort_keys=True)
    file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert is_ours(tmp_path) and stamp_of(tmp_path) == 1


@pytest.mark.parametrize("name", ["../x", "/x", "a/b", "a\\b", "..", "", "a\0", 3])
def test_names_stay_in_the_folder(tmp_path, name):
    edit_manifest(save(tmp_path, stamped(1)), lambda manifest: manifest["files"]["weights-0"].update(name=name))
    with pytest.raises(CheckpointError, match="outside the folder"):
        read_checkpoint(tmp_path)


def test_links_lead_only_to_where_the_manifest_is(tmp_path):
    path, blobs = save(tmp_path / "snapshot", stamped(1)), tmp_path / "blobs"
    blobs.mkdir()
    manifest, *files = read_checkpoint(path).files
    for number, file in enumerate(files):
        file.symlink_to(file.rename(blobs / str(number)))
    with pytest.raises(CheckpointError, match="leads outside"):
        read_everything(path)
    manifest.symlink_to(manifest.rename(blobs / "manifest"))
    assert stamp_of(path) == 1


def test_unusable_manifests(tmp_path):
    file = save(tmp_path, stamped(1)) / "manifest.json"
    for spoil, message in [
        (lambda: edit_manifest(tmp_path, lambda manifest: manifest.update(version=2)), "version 2"),
        (lambda: os.truncate(file, MAX_MANIFEST_BYTES + 1), "limit"),
        (lambda: file.write_text("[" * 100_000), "nested too deeply"),
        (lambda: file.write_bytes(b"\xff\xfe\xfd"), "damaged"),
        (file.unlink, "no complete checkpoint"),
    ]:
        spoil()
        with pytest.raises(CheckpointError, match=message):
            read_checkpoint(tmp_path)


def test_a_missing_shard(tmp_path):
    path = shutil.copytree(VERSION_1, tmp_path / "copy")
    edit_manifest(path, lambda manifest: manifest["weights"]["embed.weight"]["shards"].pop())
    with pytest.raises(CheckpointError, match=r"shard of 'embed\.weight' is missing"):
        read_checkpoint(path)


def test_a_malformed_manifest_raises_only_our_error(tmp_path):
    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            yield node, key
            yield from places(node[key])

    def spoil(manifest):
        manifest.clear()
        manifest.update(copy.deepcopy(original))
        node, key = rng.choice(list(places(manifest)))
        node[key] = rng.choice([None, True, -1, 10**30, 1.5, "x", [], [[]], [10**30], {}, {"x": 1}])
        if rng.random() < 0.2:
            del node[key]

    path, rng, refused = shutil.copytree(VERSION_1, tmp_path / "copy"), random.Random(0), 0
    original = json.loads((path / "manifest.json").read_text())
    for _ in range(800):
        edit_manifest(path, spoil)
        try:
            read_everything(path)
        except CheckpointError:
            refused += 1
    assert refused > 600


def test_what_is_not_ours(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "tilewright-checkpoint"}')
    (tmp_path / "empty").mkdir()
    assert not any(map(is_ours, [tmp_path, tmp_path / "manifest.json", tmp_path / "empty", tmp_path / "absent"]))
