import dataclasses

import pytest
import torch

from tilewright.cases.case import Case, Size
from tilewright.cases.catalog import checked_cases
from tilewright.runtime.settings import tiles_for
from tilewright.runtime.targets import GPU_TARGETS
from tilewright.verify.accuracy import measure
from tilewright.verify.check import planned_checks

CPU = torch.device("cpu")
DOUBLING = Case("double", lambda x: x * 2, lambda x: x + x, lambda make: [make.randn(50)])


def failure_with(ours, **changes):
    (check,) = planned_checks([dataclasses.replace(DOUBLING, ours=ours, **changes)], CPU)
    return check().failure


def test_check_catches_each_kind_of_wrong_answer():
    assert failure_with(DOUBLING.ours) is None
    assert "our error" in failure_with(lambda x: x * 2.00001)
    assert "our error" in failure_with(lambda x: x + x.detach())
    assert "NaN" in failure_with(lambda x: x * 2 + torch.empty(50))
    assert "float64" in failure_with(lambda x: x.double() * 2)
    assert "ZeroDivisionError" in failure_with(lambda x: 1 / 0)


def values_of(cases, seed):
    return [check() for check in planned_checks(cases, CPU, seed)]


def as_tf32(x):
    """The gradient passes as it is."""
    return x + (((x.detach().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32) - x.detach())


def summed_in_16_bits(a, b):
    """As a kernel with a 16-bit accumulator would, in steps of 16."""
    return sum(a[:, at : at + 16] @ b[at : at + 16] for at in range(0, a.shape[1], 16))


def one_element_off(a, b):
    product = a @ b
    product[3, 3] += 0.01
    return product


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("name", "dtype", "plant"),
    [
        ("matmul-tiny", torch.float32, lambda a, b: as_tf32(a) @ as_tf32(b)),
        ("matmul-medium", torch.float32, lambda a, b: as_tf32(a) @ as_tf32(b)),
        ("matmul-medium", torch.float32, one_element_off),
        ("matmul-long", torch.float32, lambda a, b: summed_in_16_bits(a.half(), b.half()).float()),
        ("matmul-few-rows", torch.bfloat16, summed_in_16_bits),
        ("matmul-split", torch.float16, summed_in_16_bits),
    ],
)
def test_a_planted_loss_of_precision_is_caught(name, dtype, plant, seed):
    (case,) = checked_cases([name])
    sound = dataclasses.replace(case, dtypes=[dtype], derivatives=0)
    outcomes = values_of([sound, dataclasses.replace(sound, ours=plant)], seed)
    assert outcomes[0].failure is None and "error is" in outcomes[1].failure


def test_the_real_kernel_is_caught_when_it_rounds_to_tf32():
    (case,) = checked_cases(["matmul-long"])
    with tiles_for(GPU_TARGETS["sm_90"]):
        assert "error is" in values_of([dataclasses.replace(case, allows_tf32=True)], 0)[0].failure


def test_a_loss_that_hides_under_the_largest_value_is_caught():
    def inputs(make):
        return [torch.cat([make.randn(10_000), torch.tensor([200.0])])]

    assert "root-mean-square" in failure_with(lambda x: x * 2 + 1e-5, inputs=inputs, derivatives=0)


def test_the_verdict_on_the_noisiest_cases_is_the_same_for_any_seed():
    cases = checked_cases(["sparse_attention-odd", "sparse_matrix-odd-addmm", "linear_cross_entropy-odd"])
    assert [outcome for seed in range(20) for outcome in values_of(cases, seed) if outcome.failure] == []


def test_check_compares_second_derivatives():
    def right_to_first_order(x):
        return 2 * x * x.detach() - x.detach() ** 2

    assert failure_with(right_to_first_order, theirs=torch.square) is None
    assert failure_with(right_to_first_order, theirs=torch.square, derivatives=2) is not None


def test_infinities_must_match_in_place_and_sign():
    exact = torch.tensor([1, torch.inf, torch.nan], dtype=torch.float64)
    assert measure(exact.float(), exact.float(), exact).failure is None
    for wrong in ([1, -torch.inf, torch.nan], [1, torch.inf, 0], [torch.nan, torch.inf, torch.nan]):
        assert measure(torch.tensor(wrong), exact.float(), exact).failure is not None


@pytest.mark.parametrize("place", [0, 70_000, -1])
@pytest.mark.parametrize("neighbour", [1, torch.inf])
def test_one_wrong_element_of_a_large_result_is_found(place, neighbour):
    theirs = torch.ones(100_001)
    theirs[place + 1] = neighbour
    ours = theirs.clone()
    ours[place] = 1.5
    assert measure(ours, theirs, theirs.double()).ours == 0.5
    ours[place] = torch.nan
    assert "NaN" in measure(ours, theirs, theirs.double()).failure


def test_a_case_leaves_torchs_precision_settings_as_they_were():
    (case,) = checked_cases(["conv2d-tf32"])
    before = torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision
    with case.settings():
        assert (torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision) == ("ieee", "tf32")
    assert (torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision) == before


@pytest.mark.gpu
def test_streams_graphs_and_second_card():
    checks = planned_checks([case for case in checked_cases() if case.size == Size.SMALL], torch.device("cuda"))
    assert [outcome for check in checks if (outcome := check()).failure] == []
