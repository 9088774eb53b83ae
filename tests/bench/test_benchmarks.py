import functools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tilewright.bench import runner
from tilewright.bench.runner import Runner, select_peers
from tilewright.cases.catalog import benchmarks
from tilewright.cases.declaration import benchmark
from tilewright.cases.families import collection
from tilewright.cases.maker import Maker
from tilewright.cases.workload import BenchError

# The cheapest of each kind of workload. `tilewright bench` checks all the others whenever it times them.
SAMPLE = [
    "train-mnist",
    "gemm16-bfloat16",
    "conv-mnist-1-fwdbwd",
    "elementwise-relu-small",
    "elementwise-small-relu-fwdbwd",
    "linear-small-fwdbwd",
    "embedding-bag-sum-fwdbwd",
    "hash-train-zipf",
    "optim-adamw-many",
    "optim-adamw-small",
    "sparse_adam-step-small",
    "sparse_conv-cached-fwdbwd",
    "sparse_matrix-density-1-fwd",
    "sparse_attention-window-fwd",
]


@functools.cache
def shared_runner(device):
    """Measures the ceilings once for all cases."""
    return Runner(device, torch.float32, ["eager"], seconds=0)


def test_peers_are_those_named_or_those_installed(monkeypatch):
    monkeypatch.setattr(runner, "PEERS", {"eager": "torch", "compile": "torch", "rare": "no_such_module"})
    assert select_peers("all") == select_peers("eager, compile") == ["eager", "compile"]
    assert select_peers("none") == []
    with pytest.raises(BenchError, match="needs the module no_such_module"):
        select_peers("rare")
    with pytest.raises(BenchError, match="unknown peer 'jax'"):
        select_peers("eager,jax")


@pytest.mark.parametrize("case", [case for case in benchmarks() if not case.own_workload], ids=lambda case: case.name)
def test_a_declared_benchmark_has_a_cost_and_gives_its_twins_shapes(case):
    """On the meta device, where real sizes cost nothing."""
    make = Maker(torch.device("meta"), torch.float32, blank=True)
    workload, inputs = case.workload(make), case.inputs(make)
    assert workload.flops or workload.bytes_moved or workload.host_bound
    assert case.ours(*inputs).shape == case.theirs(*inputs).shape


@pytest.mark.parametrize("case", benchmarks(SAMPLE), ids=lambda case: case.name)
def test_tilewright_agrees_with_eager_and_is_timed(device, case):
    report = shared_runner(device).run(case)
    assert (report.failure, report.skipped) == (None, {})
    assert list(report.fastest_variants) == ["tilewright", "eager"]


@pytest.mark.parametrize("case", benchmarks(["gemm-tall-tn", "linear-gelu"]), ids=lambda case: case.name)
def test_onednn_is_a_variant_of_eager_on_a_cpu(case):
    report = shared_runner(torch.device("cpu")).run(case)
    assert (report.failure, report.skipped) == (None, {})
    assert [each.variant for each in report.measurements if each.contender == "eager"] == ["", "oneDNN"]


# torch's counter ignores groups in a convolution's weight gradient, so grouped layers are checked forward only.
COUNTED = ["train", "gemm-qkv", "gemm-bmm", "linear-gelu", "conv-*-fwd", "conv-mnist", "conv-resnet-stem", "conv-1x1"]


@pytest.mark.parametrize("case", benchmarks(COUNTED), ids=lambda case: case.name)
def test_flop_counts_equal_torchs(case):
    workload = case.workload(Maker(torch.device("meta"), torch.float32, blank=True))
    call = next(each for each in workload.contenders if each.name == "eager").prepare()
    with FlopCounterMode(display=False) as counter:
        call()
    assert workload.flops == counter.get_total_flops()


@pytest.mark.parametrize("workload", [collection.with_adam, collection.with_adagrad])
@pytest.mark.parametrize("is_hashed", [False, True])
def test_a_small_collection_agrees_with_its_reference(device, workload, is_hashed):
    case = benchmark("collection-small", "", functools.partial(workload, 8, 50, is_hashed))
    assert shared_runner(device).run(case).failure is None
