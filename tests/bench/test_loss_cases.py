from functools import partial

import torch

import tilewright as tw
from tilewright.bench.runner import Runner
from tilewright.cases.declaration import benchmark
from tilewright.cases.families.loss import fused_against_apart


def test_the_slow_linear_cross_entropy_case_is_called_four_times(monkeypatch):
    calls, function = [], tw.ops.linear_cross_entropy
    monkeypatch.setattr(tw.ops, "linear_cross_entropy", lambda *inputs: calls.append(1) or function(*inputs))
    runner = Runner(torch.device("cpu"), torch.float32, ["eager", "chunked"], seconds=1)
    monkeypatch.setattr(runner, "_cost_of", lambda _: None)
    report = runner.run(benchmark("loss-small", "", partial(fused_against_apart, 32, 16, 100)))
    assert (report.failure, len(calls)) == (None, 4)
    peers = ["eager", "chunked"] if hasattr(torch.nn, "LinearCrossEntropyOptions") else ["eager"]
    assert list(report.fastest_variants) == ["tilewright", *peers]
    assert all(each.timing.spread >= 0 for each in report.measurements)
