"""Saves that are killed, and saves from several ranks."""

import dataclasses
import itertools
import os
import random
import resource
import shutil
import signal

import pytest
import torch
import torch.distributed as dist

from tests.checkpoint.storage.samples import frozen, save, save_weights, stamp_of, stamped, strays
from tests.ranks import run_processes, run_ranks
from tilewright.checkpoint.boxes import Box
from tilewright.checkpoint.contents import Contents, Group, OptimizerContents
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.ranks import Ranks
from tilewright.checkpoint.storage.manifest import is_ours
from tilewright.checkpoint.storage.reading import read_checkpoint, verify_files
from tilewright.checkpoint.storage.shares import Shard
from tilewright.checkpoint.storage.writing import write_checkpoint
from tilewright.checkpoint.values import Held

RANKS = 3
CHANGING_CALLS = ["open", "write", "fsync", "replace", "unlink", "mkdir", "rmdir"]


def killed_save(path, stamp, calls):
    """Saves in a child that is killed after so many system calls. False if it finished first."""
    if child := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (0, -signal.SIGKILL)
        return code != 0

    def counted(real):
        def call(*args, **options):
            if next(made) == calls:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*args, **options)

        return call

    made, code = itertools.count(), 1
    try:
        for name in CHANGING_CALLS:
            setattr(os, name, counted(getattr(os, name)))
        save(path, stamped(stamp))
        code = 0
    finally:
        os._exit(code)


def stamp_if_any(path):
    if (path / "manifest.json").exists():
        return stamp_of(path)
    with pytest.raises(CheckpointError, match="no complete checkpoint"):
        read_checkpoint(path)
    assert is_ours(path) or not list(path.glob("*"))
    return None


def kill_everywhere(_, folder):
    path = folder / "checkpoint"
    for old in (None, 1):
        outcomes = []
        for calls in itertools.count():
            if old is None:
                shutil.rmtree(path, ignore_errors=True)
            killed = killed_save(path, 2, calls)
            outcomes.append(stamp_if_any(path))
            # A second kill falls in the clearing up after the first.
            killed_save(path, 3, calls % 16)
            assert stamp_if_any(path) == outcomes[-1]
            assert not strays(save(path, stamped(1)))
            if not killed:
                break
        switch = outcomes.index(2)
        assert switch > 20 and outcomes == [old] * switch + [2] * (len(outcomes) - switch)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
    with pytest.raises(CheckpointError, match="too large"):
        save_weights(path, x=torch.ones(1 << 17))
    assert (stamp_of(path), strays(path)) == (1, [])


def shard(whole, box):
    return Shard(whole.shape, box, Held(box.of(whole)))


def uneven_shards(path, ranks):
    rng, wholes, weights = random.Random(0), {}, {}
    for key in map(str, range(40)):
        whole = wholes[key] = torch.randn([rng.randrange(6) for _ in range(rng.randint(1, 3))])
        axis = rng.randrange(whole.ndim)
        cuts = [0, *sorted(rng.randint(0, whole.shape[axis]) for _ in range(RANKS - 1)), whole.shape[axis]]
        start, stop = cuts[ranks.index : ranks.index + 2]
        weights[key] = shard(whole, Box.whole(whole.shape).along(axis, start, stop - start))
    wholes["replicas"], wholes["whole"] = torch.randn(4), torch.randn(2)
    weights["replicas"] = shard(wholes["replicas"], Box((ranks.index % 2 * 2,), (2,)))
    weights["whole"] = Held(wholes["whole"])
    optimizer = OptimizerContents({key: {"m": x} for key, x in weights.items()}, [Group(list(weights), frozen({}))])
    state = {"same": [frozen(torch.ones(2))], "own": [frozen(torch.tensor(ranks.index))]}
    own = frozen(ranks.index)
    write_checkpoint(path, Contents("", weights | {"tie": weights["0"]}, lambda: [optimizer], state, [own], own), ranks)

    contents = read_checkpoint(path)
    [optimizer] = contents.optimizers()
    assert verify_files(path) == [] and not strays(path) and contents.weights["tie"] is contents.weights["0"]
    for key, whole in wholes.items():
        assert torch.equal(contents.weights[key].read(), whole)
        assert torch.equal(optimizer.state[key]["m"].read(), whole)
    files = [file.read_bytes() for file in contents.files if file.name.startswith(("weights", "shards"))]
    stored = sum(len(data) - 8 - int.from_bytes(data[:8], "little") for data in files)
    assert stored == sum(whole.nbytes for whole in wholes.values())
    assert [group.keys for group in optimizer.groups] == [list(weights)]
    assert len(contents.state["same"]) == 1 and contents.extra.read(True) == 0
    assert [each.read(True) for each in contents.state["own"] + contents.rng] == [0, 1, 2] * 2


def pipeline_stages(path, ranks):
    key, values = f"stage.{ranks.index}", Held(torch.tensor(ranks.index))
    optimizer = OptimizerContents({key: {"m": values}}, [Group([key], frozen({"lr": ranks.index}))])
    write_checkpoint(path, Contents("", {key: values}, lambda: [optimizer]), ranks)
    contents = read_checkpoint(path)
    assert {key: x.read() for key, x in contents.weights.items()} == {f"stage.{n}": n for n in range(RANKS)}
    groups = [(group.keys, group.options.read(True)) for group in contents.optimizers()[0].groups]
    assert groups == [([f"stage.{n}"], {"lr": n}) for n in range(RANKS)] and not strays(path)


def failures(path, ranks):
    write_checkpoint(path, stamped(1), ranks)
    last = ranks.index == RANKS - 1
    elsewhere = path.with_name("elsewhere")
    elsewhere.mkdir(exist_ok=True)
    for target, values, message in [
        (path, Held(torch.ones(2 + last)), r"\[2\] on rank 0 and .*\[3\] on rank 2"),
        (path, Held(torch.ones(2, dtype=torch.half if last else torch.float)), "float16"),
        (path, shard(torch.ones(4), Box((ranks.index,), (1,))), "leave part of it out"),
        (path, shard(torch.ones(4), Box((ranks.index,), (2,))), "overlap"),
        (path, shard(torch.ones(3, device="meta" if last else "cpu"), Box((ranks.index,), (1,))), "On rank 2"),
        (elsewhere if last else path, Held(torch.ones(2)), "shared file system"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            write_checkpoint(target, dataclasses.replace(stamped(2), weights={"w": values}), ranks)
        dist.barrier()
        assert (stamp_of(path), strays(path), os.listdir(elsewhere)) == (1, [], [])


def run_rank(rank, folder):
    torch.manual_seed(0)
    for scenario in (uneven_shards, pipeline_stages, failures):
        scenario(folder / "checkpoint", Ranks.of())


@pytest.mark.slow
def test_a_kill_at_any_system_call_leaves_old_or_new(tmp_path):
    run_processes(1, kill_everywhere, tmp_path)


@pytest.mark.slow
def test_three_ranks(tmp_path):
    run_ranks(RANKS, run_rank, tmp_path)
