import functools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tilewright.bench import registry
from tilewright.bench.case import BenchError, Setup
from tilewright.bench.registry import CASES, select_cases, select_peers
from tilewright.bench.runner import Runner

# The cheapest case of each kind. `tilewright bench` checks all the others whenever it times them.
SAMPLE = [
    "train-mnist",
    "gemm-few-rows-tt",
    "gemm-bmm-small-nn",
    "gemm16-bfloat16",
    "linear-gelu-fwd",
    "conv-mnist-1-fwdbwd",
    "elementwise-relu-small",
    "elementwise-swiglu-fwd",
    "elementwise-bias-gelu-fwdbwd",
    "softmax-log-1024-fwd",
    "loss-cross-entropy-mnist-fwdbwd",
    "pool-global-fwdbwd",
    "embedding-bag-sum-fwd",
    "hash-train-zipf",
    "norm-layer-768-fwd",
    "batch_norm-eval-fwd",
    "optim-adamw-many",
    "sparse_adam-step-small",
    "sparse_conv-cached-fwdbwd",
    "sparse_matrix-density-1-fwd",
    "sparse_attention-window-fwd",
]


@functools.cache
def shared_runner(device):
    """Measures the ceilings once for all cases."""
    return Runner(device, torch.float32, ["eager"], seconds=0)


def names(*patterns):
    return [case.name for case in select_cases(patterns)]


def test_each_name_selects_only_its_own_case():
    assert [names(case.name) for case in CASES] == [[case.name] for case in CASES]


def test_cases_are_selected_by_family_first_words_or_glob():
    squares = [f"gemm-1024-{layout}" for layout in ("nn", "nt", "tn", "tt")]
    assert names("gemm-1024") == names("GEMM-1024-??") == squares
    assert names("gemm-1024-tt", "train", "gemm-1024") == ["train-mnist", *squares]
    assert names("conv-mnist*-fwd") == ["conv-mnist-1-fwd", "conv-mnist-2-fwd"]
    assert select_cases([]) == CASES


def test_a_pattern_that_matches_nothing_is_an_error():
    with pytest.raises(BenchError, match=r"no case matches 'gem'; did you mean gemm\?"):
        select_cases(["conv", "gem"])


def test_peers_are_those_named_or_those_installed(monkeypatch):
    monkeypatch.setattr(registry, "PEERS", {"eager": "torch", "compile": "torch", "rare": "no_such_module"})
    assert select_peers("all") == select_peers("eager, compile") == ["eager", "compile"]
    assert select_peers("none") == []
    with pytest.raises(BenchError, match="needs the module no_such_module"):
        select_peers("rare")
    with pytest.raises(BenchError, match="unknown peer 'jax'"):
        select_peers("eager,jax")


def test_the_sample_covers_every_family():
    # The checkpoint and model cases are too large for it, and have tests of their own.
    assert {case.family for case in select_cases(SAMPLE)} == {case.family for case in CASES} - {"checkpoint", "model"}


@pytest.mark.parametrize("case", select_cases(SAMPLE), ids=lambda case: case.name)
def test_tilewright_agrees_with_eager_and_is_timed(device, case):
    report = shared_runner(device).run(case)
    assert (report.failure, report.skipped) == (None, {})
    assert list(report.fastest_variants) == ["tilewright", "eager"]


# torch's counter ignores groups in a convolution's weight gradient, so grouped layers are checked forward only.
COUNTED = ["train", "gemm-qkv", "gemm-bmm", "linear", "conv-*-fwd", "conv-mnist", "conv-resnet-stem", "conv-1x1"]


@pytest.mark.parametrize("case", select_cases(COUNTED), ids=lambda case: case.name)
def test_flop_counts_equal_torchs(case):
    workload = case.build(Setup(torch.device("meta"), torch.float32))
    call = next(each for each in workload.contenders if each.name == "eager").prepare()
    with FlopCounterMode(display=False) as counter:
        call()
    assert workload.flops == counter.get_total_flops()
