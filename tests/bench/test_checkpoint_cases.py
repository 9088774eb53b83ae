import os
import tempfile
from functools import partial

import pytest
import torch

from tilewright.bench.runner import Runner
from tilewright.cases.declaration import benchmark
from tilewright.cases.families import checkpoint
from tilewright.cases.maker import Maker

SMALL = {"size": 100_000, "width": 16}
BUILDS = {
    "unverified": partial(checkpoint.loading, verify=False, **SMALL),
    "verified": partial(checkpoint.loading, verify=True, **SMALL),
    "save": partial(checkpoint.saving, **SMALL),
}


@pytest.fixture(autouse=True)
def leaves_no_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield
    assert list(tmp_path.glob("tilewright-*")) == []


def run(build, device, dtype=torch.float32):
    return Runner(device, dtype, ["dcp"], seconds=0).run(benchmark("checkpoint-small", "", build))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", BUILDS)
def test_both_sides_give_the_saved_weights_and_report_memory(device, name, dtype):
    report = run(BUILDS[name], device, dtype)
    assert (report.failure, report.skipped) == (None, {})
    assert list(report.fastest_variants) == ["tilewright", "dcp"]
    assert all(each.extra_bytes is not None for each in report.measurements)
    assert 25_000 <= report.memory_landmarks["largest tensor"] < 50_000


def test_a_load_that_does_nothing_is_not_timed(device, monkeypatch):
    monkeypatch.setattr(checkpoint.FlexCheckpoint, "load", lambda *_, **__: None)
    assert run(BUILDS["verified"], device).failure.startswith("tilewright disagrees with what is expected")


def test_an_interrupted_case_removes_its_folders(device, monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint.FlexCheckpoint, "load", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(BUILDS["verified"], device)


def test_every_save_reaches_the_disk(device, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", synced.append)
    make = Maker(device, torch.float32)
    for contender in BUILDS["save"](make).contenders:
        synced.clear()
        contender.prepare()()
        assert len(synced) >= 2, contender.label
    make.close()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_full_model_has_its_size_and_tensors_of_all_sizes(dtype):
    model = checkpoint.transformer(Maker(torch.device("meta"), dtype), checkpoint.MODEL_BYTES, checkpoint.WIDTH)
    sizes = [each.nbytes for each in model.parameters()]
    assert sum(sizes) == pytest.approx(512e6, rel=1e-4)
    assert min(sizes) < 4e3 and 128e6 <= max(sizes) < 160e6


def test_planning_maps_every_key_and_counts_them(device, monkeypatch):
    report = run(partial(checkpoint.planning, keys=120), device)
    assert (report.failure, report.cost.amount, report.cost.rate_unit) == (None, 120, "keys/s")
    monkeypatch.setattr(checkpoint, "RULES", checkpoint.RULES[1:])
    assert run(partial(checkpoint.planning, keys=120), device).failure.startswith("the plan does not fit the model")
