import dataclasses

import pytest
import torch

from tests.bench.made_up import made_up_case
from tilewright.bench import ceilings
from tilewright.bench.runner import Runner
from tilewright.cases.declaration import benchmark
from tilewright.cases.maker import Maker
from tilewright.cases.workload import Contender, Workload
from tilewright.common.errors import CompileError


def run(case, device, peers=("eager",)):
    return Runner(device, torch.float32, peers, seconds=0).run(case)


def labels(report):
    return [each.label for each in report.measurements]


def raises(*_):
    raise CompileError("no compiler\nand more")


def test_every_variant_of_the_chosen_peers_is_timed(device):
    case = made_up_case()
    assert labels(run(case, device, [])) == ["tilewright NHWC", "tilewright NCHW"]
    assert labels(run(case, device))[2:] == ["eager NHWC", "eager NCHW"]


@pytest.mark.slow
def test_the_compile_peer_compiles(device):
    torch._dynamo.utils.counters.clear()
    report = run(made_up_case(grad=False), device, ["compile"])
    assert labels(report)[2:] == ["compile NHWC", "compile NCHW"]
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2


def test_each_variant_gets_its_memory_format(device):
    strides = []
    workload = made_up_case(ours=lambda x: strides.append(x.stride()) or x, grad=False).workload(
        Maker(device, torch.half)
    )
    for contender in workload.contenders[:2]:
        contender.prepare()()
    assert strides == [(60, 1, 15, 3), (60, 20, 5, 1)]


WRONG = {
    "result 0 has a relative error of 0.01": lambda x: 1.01 * torch.tanh(x),
    "result 0 has a relative error of nan": lambda x: torch.tanh(x) * torch.nan,
    "result 1 has a relative error": lambda x: torch.tanh(x).detach() + (x - x.detach()),
    "result 0 is (3, 4, 5) torch.float32": lambda x: torch.tanh(x)[0],
    "result 0 is (2, 3, 4, 5) torch.float64": lambda x: torch.tanh(x).double(),
}


@pytest.mark.parametrize("message", WRONG)
def test_a_wrong_result_is_never_timed(device, message):
    report = run(made_up_case(ours=WRONG[message]), device, peers=[])
    assert report.failure.startswith(f"tilewright NHWC disagrees with eager NHWC: {message}")
    assert not report.measurements


def test_wrong_state_shows_although_the_first_call_is_right(device):
    def accumulator(decay):
        total = torch.zeros(4)
        return lambda: [total.mul_(decay).add_(1)]

    contenders = [Contender("tilewright", lambda: accumulator(0.8)), Contender("eager", lambda: accumulator(0.9))]
    assert "disagrees" in run(benchmark("state", "", lambda _: Workload(contenders)), device).failure


def test_our_error_fails_the_case(device):
    assert run(made_up_case(ours=raises), device).failure == "no compiler"


def test_a_peer_that_cannot_run_is_reported_and_left_out(device):
    def build(make):
        workload = made_up_case().workload(make)
        return dataclasses.replace(workload, contenders=[*workload.contenders, Contender("other", raises)])

    report = run(benchmark("made-up", "", build), device, ["other"])
    assert (report.failure, report.skipped, report.ratio) == (None, {"other": "no compiler"}, None)
    assert labels(report) == ["tilewright NHWC", "tilewright NCHW"]


def test_ceilings_count_the_work_of_their_probes(monkeypatch):
    seconds = iter([0.001, 0.002, 0.1, 0.5])
    monkeypatch.setattr(ceilings.Ceilings, "_best_seconds", lambda self, call: next(seconds))
    measured = ceilings.Ceilings(torch.device("meta"), torch.float32)
    assert measured.flops_per_second == 2 * 512**3 / 0.002
    assert measured.bytes_per_second(8000) == 8000 / 0.5


@pytest.mark.parametrize(("vectors", "multiply_adds"), [("avx2", 12 * 8), ("avx512_bf16", 16 * 32)])
def test_a_cpus_ceiling_counts_its_multiply_instructions(monkeypatch, set_threads, vectors, multiply_adds):
    set_threads(2)
    monkeypatch.setenv("TILEWRIGHT_CPU_VECTORS", vectors)
    monkeypatch.setattr(ceilings, "PEAK_TURNS", 32)
    monkeypatch.setattr(ceilings.Ceilings, "_best_seconds", lambda self, call, seconds: 0.5)
    assert ceilings.Ceilings(torch.device("cpu"), torch.bfloat16).flops_per_second == 2 * 2 * 32 * multiply_adds / 0.5


@pytest.mark.parametrize(("reference", "fails"), [(2.0, False), (1.0, True)])
def test_a_peer_with_another_formula_answers_to_its_own_reference(device, reference, fails):
    def giving(value):
        return lambda: lambda: [torch.tensor(value)]

    contenders = [Contender(name, giving(1.0)) for name in ("tilewright", "eager")]
    contenders.append(Contender("other", giving(2.0), reference=giving(reference)))
    report = run(benchmark("formulas", "", lambda _: Workload(contenders)), device, ["other"])
    assert (report.failure or "").startswith("other disagrees with its reference") == fails
    assert labels(report) == ([] if fails else ["tilewright", "other"])
