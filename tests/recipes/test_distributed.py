import contextlib
import dataclasses
import functools
import json
import multiprocessing
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.recipes.idx_files import first_digits, write_folder
from tilewright.recipes.errors import DataError, DeviceError, TrainingError
from tilewright.recipes.launch import train
from tilewright.recipes.mnist.settings import MnistSettings
from tilewright.recipes.ranks import Rank
from tilewright.recipes.settings import Engine

pytestmark = pytest.mark.slow


@pytest.fixture
def uneven(tmp_path):
    """Batches of 15 split as 8 and 7, and each epoch's last has one image, so rank 1 gets none."""
    folder = write_folder(tmp_path, first_digits(train=46, test=25))
    return MnistSettings(data=folder, epochs=2, batch_size=15, lr=0.01, device="cpu")


def assert_matches_one_rank(result, settings):
    alone = train(settings)
    assert result["losses"] == pytest.approx(alone.losses, abs=1e-4)
    assert result.get("metrics", result)["accuracy"] == alone.metrics["accuracy"]
    first, second = result["weight_digests"]
    assert first == second


@pytest.mark.parametrize("engine", Engine)
def test_two_ranks_match_one_and_end_identical(uneven, engine):
    settings = dataclasses.replace(uneven, engine=engine)
    assert_matches_one_rank(dataclasses.asdict(train(dataclasses.replace(settings, nproc=2))), settings)


def test_every_worker_runs_inside_the_setup(uneven):
    relative = dataclasses.replace(uneven, data=Path(), engine=Engine.TORCH, nproc=2)
    assert train(relative, worker_setup=functools.partial(contextlib.chdir, uneven.data)).train_samples == 46


def test_two_compiled_ranks_of_tilewright_match_one(uneven):
    result = train(dataclasses.replace(uneven, nproc=2, compile=True))
    assert_matches_one_rank(dataclasses.asdict(result), uneven)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_match_one(uneven):
    settings = dataclasses.replace(uneven, device="cuda")
    assert_matches_one_rank(dataclasses.asdict(train(dataclasses.replace(settings, nproc=2))), settings)


def test_under_torchrun_one_rank_prints_the_result(uneven):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    command = "-m tilewright train mnist --engine torch --device cpu --epochs 2 --batch-size 15 --lr 0.01 --json --data"
    output = subprocess.check_output(
        [sys.executable, *launcher.split(), *command.split(), uneven.data],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert_matches_one_rank(json.loads(output), dataclasses.replace(uneven, engine=Engine.TORCH))


def test_different_weights_have_different_digests(uneven):
    settings = dataclasses.replace(uneven, engine=Engine.TORCH)
    slower = dataclasses.replace(settings, lr=0.00999)
    assert train(settings).weight_digests != train(slower).weight_digests


def test_an_error_in_the_ranks_reaches_the_caller(tmp_path):
    with pytest.raises(DataError, match="lacks train-images"):
        train(MnistSettings(data=tmp_path, nproc=2, device="cpu"))
    assert multiprocessing.active_children() == []


def test_the_death_of_a_rank_ends_the_run(uneven):
    def kill_rank_1(_):
        for child in multiprocessing.active_children():
            if child.name == "rank 1":
                child.kill()
                child.join()

    with pytest.raises(TrainingError, match="rank 1 was ended by signal 9"):
        train(dataclasses.replace(uneven, engine=Engine.TORCH, nproc=2, epochs=1000), kill_rank_1)
    assert multiprocessing.active_children() == []


def test_each_rank_gets_a_gpu_of_its_own(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert Rank(3, 4, local_index=1, local_count=2).choose_device("auto") == torch.device("cuda", 1)
    with pytest.raises(DeviceError, match="cannot share cuda:1"):
        Rank(0, 2, 0, 2).choose_device("cuda:1")
    with pytest.raises(DeviceError, match="3 ranks need a GPU each, and PyTorch sees 2"):
        Rank(0, 3, 0, 3).choose_device("cuda")
