from functools import partial

import pytest
import torch

from tilewright.bench.runner import Runner
from tilewright.cases.declaration import benchmark
from tilewright.cases.families import large

TIERED = {"keys": 2000, "ids": 100, "steps": 3}
BUILDS = {
    "speed": (partial(large.tiered_speed, **TIERED), "untiered"),
    "memory": (partial(large.tiered_memory, **TIERED), "untiered"),
    "load": (partial(large.loading, keys=1000), "full-save"),
    "increment": (partial(large.increments, earlier_saves=2, keys=1000, saves_a_call=1), "full-save"),
}


def run(name, device):
    build, peer = BUILDS[name]
    return Runner(device, torch.float32, [peer], seconds=0).run(benchmark("large-small", "", build))


@pytest.mark.parametrize("name", BUILDS)
def test_both_sides_agree_and_are_timed(device, name):
    report = run(name, device)
    assert (report.failure, report.skipped) == (None, {})
    assert list(report.fastest_variants) == ["tilewright", BUILDS[name][1]]


def test_an_increment_that_loses_a_change_is_not_timed(device, monkeypatch):
    save = large.FlexCheckpoint.save
    monkeypatch.setattr(large.FlexCheckpoint, "save", lambda *given, incremental=False: incremental or save(*given))
    assert run("increment", device).failure.startswith("tilewright disagrees")
