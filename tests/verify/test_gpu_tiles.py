"""The kernels and tiles that each card would get, run on the CPU."""

import functools

import pytest
import torch

from tilewright import ops
from tilewright.cases.catalog import checked_cases
from tilewright.kernels.dense.gemm import gemm
from tilewright.runtime.launch import observing
from tilewright.runtime.settings import tiles_for
from tilewright.runtime.targets import GPU_TARGETS, Target
from tilewright.verify.audit import record_case
from tilewright.verify.check import Draw, judge

RUNNABLE = {case.name: case for case in checked_cases() if not case.compile_only}


def what_the_cpu_would_run(records):
    return tuple((record.name, record.grid, repr(record.arguments)) for record in records)


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNNABLE)
def test_values_with_each_cards_tiles(name):
    case, done = RUNNABLE[name], set()
    dtype = case.dtypes[0]
    draw = functools.cache(functools.partial(Draw, case, dtype, torch.device("cpu")))
    for target in GPU_TARGETS.values():
        if (launches := what_the_cpu_would_run(record_case(case, dtype, target))) not in done:
            done.add(launches)
            with tiles_for(target), case.settings():
                assert judge(draw).failure is None, target.name


@pytest.mark.parametrize("target", GPU_TARGETS)
def test_the_cases_that_run_include_split_k_and_tma(target):
    products = [case for case in RUNNABLE.values() if case.precision == "matmul"]
    records = [record for case in products for record in record_case(case, case.dtypes[0], GPU_TARGETS[target])]
    assert any(record.name == "gemm_kernel" and record.arguments["splits"] > 1 for record in records)
    assert any(record.name == "persistent_gemm_kernel" for record in records) == (target in ("sm_90", "sm_100"))


def launched(function, *inputs):
    names = []
    with observing(lambda kernel, *_: names.append(kernel.__name__)):
        return function(*inputs), names


@pytest.mark.parametrize("transposed", [(False, False), (False, True), (True, False), (True, True)])
def test_tma_on_ragged_edges(transposed):
    a, b = (torch.randint(-3, 4, shape).bfloat16() for shape in ((200, 72), (72, 136)))
    a, b = (x.t().contiguous().t() if flip else x for x, flip in zip((a, b), transposed, strict=True))
    bias = torch.randint(-3, 4, (200, 1)).bfloat16()
    with tiles_for(GPU_TARGETS["sm_90"]), gemm.pinned(persistent=True):
        out, names = launched(ops.addmm, bias, a, b)
    assert names == ["persistent_gemm_kernel"]
    assert torch.equal(out, torch.addmm(bias.float(), a.float(), b.float()).bfloat16())


def test_what_tma_cannot_address_takes_the_pointer_path():
    x = torch.randint(-3, 4, (65, 64)).bfloat16()
    with tiles_for(GPU_TARGETS["sm_90"]), gemm.pinned(persistent=True):
        for a, b in [(x.view(-1)[1:4097].view(64, 64), x[:64]), (x, x[:64, :63]), (x[:1].expand(64, 64), x[:64])]:
            out, names = launched(ops.matmul, a, b)
            assert names == ["gemm_kernel"]
            assert torch.equal(out, (a.float() @ b.float()).bfloat16())


def test_a_card_without_tf32_does_not_round_to_it():
    x, turing = torch.tensor([[1024.75]]), Target("sm_75", 40, 65_536, 32)
    with tiles_for(turing), checked_cases(["conv2d-tf32"])[0].settings():
        assert ops.conv2d(x[None], torch.ones(1, 1, 1, 1)).item() == 1024.75


def test_tf32_rounds_to_nearest_and_only_when_allowed():
    x = torch.tensor([[1024.75], [-1024.25], [torch.inf], [torch.nan]])
    with tiles_for(GPU_TARGETS["sm_90"]):
        exact = ops.matmul(x, torch.ones(1, 1))
        with checked_cases(["matmul-tf32"])[0].settings():
            rounded = ops.matmul(x, torch.ones(1, 1))
    torch.testing.assert_close(exact, x, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(rounded, x.round(), rtol=0, atol=0, equal_nan=True)
