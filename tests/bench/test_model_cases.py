import dataclasses

import pytest
import torch

from tests.operators import operators_of
from tilewright.bench.runner import Runner
from tilewright.cases.declaration import benchmark
from tilewright.cases.families import model as family
from tilewright.cases.maker import Maker


def tiny_task(make):
    x = make.randn(4, 8)

    def make_model():
        return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Dropout())

    return family.Task(make_model, lambda model: model(x).float().square().mean(), 4, "rows")


@pytest.mark.parametrize("mixed", [False, True])
def test_a_converted_step_agrees_with_the_stock_one(device, mixed):
    way = family.Way(enables=True, converts=True, mixed=mixed)
    case = benchmark("model-tiny", "", lambda make: family._workload(make, {"": tiny_task(make)}, way, True))
    report = Runner(device, torch.float32, ["eager"], seconds=0).run(case)
    assert (report.failure, list(report.fastest_variants)) == (None, ["tilewright", "eager"])
    ours, stock = (operators_of(each.prepare()) for each in case.workload(Maker(device, torch.float32)).contenders)
    assert {"gemm", "sgd_"} <= set(ours) and not stock
    assert case.workload(Maker(device, torch.float32)).flops == 2 * (2 * 4 * 8 * 8)


def test_a_case_is_skipped_without_its_library(device):
    case = dataclasses.replace(family.CASES[0], needs="no_such_module")
    report = Runner(device, torch.float32, ["eager"], seconds=0).run(case)
    assert report.skipped == {case.name: "it needs no_such_module, which is not installed"}
    assert report.failure is report.as_json()["ratio"] is None
