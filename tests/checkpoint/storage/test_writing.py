import errno
import fcntl
import itertools
import os
import threading

import pytest
import safetensors.torch
import torch

from tests.checkpoint.storage.samples import (
    data_file,
    edit_manifest,
    flip,
    frozen,
    save,
    save_weights,
    stamp_of,
    stamped,
    strays,
)
from tilewright.checkpoint.contents import Contents, OptimizerContents
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.storage import manifest
from tilewright.checkpoint.storage.reading import read_checkpoint
from tilewright.checkpoint.storage.transaction import Transaction
from tilewright.checkpoint.values import Held, same_bits


def listing(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def test_the_weights_file_is_a_state_dict(tmp_path):
    tied = Held(torch.ones(2))
    save(tmp_path, Contents("", {"a.w": tied, "b/w": Held(torch.arange(3)), "c": tied, "d": frozen([torch.ones(1)])}))
    loaded = safetensors.torch.load_file(data_file(tmp_path, "weights"))
    assert {key: x.tolist() for key, x in loaded.items()} == {"a.w": [1, 1], "b/w": [0, 1, 2]}
    assert read_checkpoint(tmp_path).weights["d"].read(True) == [torch.ones(1)]


def test_awkward_names_and_dtypes(tmp_path):
    tensors = {"__metadata__": torch.ones(1), "": torch.zeros(0), "wide": torch.randn(2, 3, dtype=torch.complex128)}
    names = ["a", "a/b", "b", "a%2Fb", "a.b", "b/b", "0", "b/0"]
    numbers = {pair: number for number, pair in enumerate(itertools.product(names, names))}
    state = {key: {name: Held(torch.tensor(numbers[key, name])) for name in names} for key in names}
    save(tmp_path, Contents("", {key: Held(x) for key, x in tensors.items()}, lambda: [OptimizerContents(state)] * 2))
    contents = read_checkpoint(tmp_path)
    assert all(same_bits(contents.weights[key].read(), x) for key, x in tensors.items())
    assert {(key, name): contents.optimizers()[1].state[key][name].read() for key, name in numbers} == numbers
    assert sum(len(safetensors.torch.load_file(file)) for file in contents.files[1:]) == 3 + 2 * len(numbers)


def test_converting_in_place_keeps_unrelated_files(tmp_path):
    others = ["notes.txt", "mine.safetensors", "weights-0-0123456789abcdef.safetensors"]
    for name in others:
        (tmp_path / name).write_text(name)
    save(tmp_path, read_checkpoint(save(tmp_path, stamped(1))))
    assert (stamp_of(tmp_path), strays(tmp_path)) == (1, sorted(others))


def test_a_manifest_cannot_have_other_files_deleted(tmp_path):
    (save(tmp_path, stamped(1)) / "notes.txt").touch()
    edit_manifest(tmp_path, lambda manifest: manifest["files"].update(more={"name": "notes.txt"}))
    assert strays(save(tmp_path, stamped(2))) == ["notes.txt"]


def test_damage_is_not_copied_under_a_new_checksum(tmp_path):
    file = data_file(save(tmp_path, stamped(1)), "state")
    flip(file, file.stat().st_size - 1)
    before = listing(tmp_path)
    with pytest.raises(CheckpointError, match=file.name):
        save(tmp_path, read_checkpoint(tmp_path))
    assert listing(tmp_path) == before


@pytest.mark.parametrize(
    "name", ["manifest.json", "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", ".metadata"]
)
def test_other_peoples_checkpoints_are_refused(tmp_path, name):
    (tmp_path / name).write_text('{"a": 1}')
    for path, message in [(tmp_path, name), (tmp_path / name, "is a file"), (tmp_path / name / "below", "Cannot save")]:
        with pytest.raises(CheckpointError, match=message):
            save(path, stamped(1))
    assert listing(tmp_path) == {name: b'{"a": 1}'}


def test_a_newer_version_is_not_overwritten(tmp_path):
    edit_manifest(save(tmp_path, stamped(1)), lambda manifest: manifest.update(version=2))
    before = listing(tmp_path)
    with pytest.raises(CheckpointError, match="version 2"):
        save(tmp_path, stamped(2))
    assert listing(tmp_path) == before


@pytest.mark.parametrize(("kept", "left"), [(-20, 0), (0, 3)])
def test_saving_over_a_damaged_manifest(tmp_path, kept, left):
    file = save(tmp_path, stamped(1)) / "manifest.json"
    file.write_bytes(file.read_bytes()[:kept])
    assert (stamp_of(save(tmp_path, stamped(2))), len(strays(tmp_path))) == (2, left)


def test_a_manifest_over_the_limit_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "MAX_MANIFEST_BYTES", 100)
    with pytest.raises(CheckpointError, match="limit is 100"):
        save_weights(tmp_path / "new" / "folder", x=torch.ones(1))
    assert not listing(tmp_path)


@pytest.mark.parametrize("call", ["write", "fsync", "replace"])
def test_a_disk_that_fills_at_any_point(tmp_path, monkeypatch, call):
    def failing(*args):
        if next(calls) >= 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*args)

    real = getattr(os, call)
    for allowed in itertools.count():
        before, calls = listing(save(tmp_path, stamped(1))), itertools.count(-allowed)
        assert not strays(tmp_path)
        try:
            with monkeypatch.context() as patch:
                patch.setattr(os, call, failing)
                save(tmp_path, stamped(2))
            break
        except CheckpointError as error:
            assert "No space left" in str(error)
        if stamp_of(tmp_path) == 1:
            assert listing(tmp_path) == before
        else:
            # Only the sync after the rename failed. A power cut could bring back the old manifest.
            assert call == "fsync" and before.keys() <= listing(tmp_path).keys()
    assert allowed and stamp_of(tmp_path) == 2


def test_everything_is_synced_before_the_rename(tmp_path, monkeypatch):
    events, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: (events.append(os.fstat(fd).st_ino), fsync(fd)))
    monkeypatch.setattr(os, "replace", lambda *paths: (events.append("rename"), replace(*paths)))
    path = save(tmp_path / "a" / "b", stamped(1))
    assert events[-3:] == [path.stat().st_ino, "rename", path.stat().st_ino]
    assert {each.stat().st_ino for each in [tmp_path, path.parent, *path.iterdir()]} <= set(events[:-3])


def test_savers_of_one_path_take_turns(tmp_path):
    done = []

    def work(stamp):
        done.extend(save(tmp_path / "shared", stamped(stamp)) for _ in range(5))

    threads = [threading.Thread(target=work, args=(stamp,)) for stamp in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(done) == 15 and stamp_of(done[0]) in range(3) and not strays(done[0])


@pytest.mark.parametrize("step", ["prepare", "commit", "close"])
def test_without_locks_the_later_save_wins(tmp_path, monkeypatch, step):
    def unsupported(*args):
        raise OSError(errno.ENOLCK, "No locks available")

    def overtaken(*args):
        monkeypatch.setattr(Transaction, step, real)
        save(tmp_path, stamped(3))
        real(*args)

    real = getattr(Transaction, step)
    monkeypatch.setattr(fcntl, "flock", unsupported)
    save(tmp_path, stamped(1))
    monkeypatch.setattr(Transaction, step, overtaken)
    if step == "close":
        save(tmp_path, stamped(2))
    else:
        with pytest.raises(CheckpointError, match="Another save"):
            save(tmp_path, stamped(2))
    assert (stamp_of(tmp_path), strays(tmp_path)) == (3, [])
