import dataclasses

import pytest
import torch

from tilewright.verify.accuracy import measure
from tilewright.verify.case import Case, Size
from tilewright.verify.cases import all_cases, select_cases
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


def test_case_names_are_unique_and_select():
    names = [case.name for case in all_cases()]
    assert len(set(names)) == len(names)
    assert [case.name for case in select_cases(["conv2d-odd"])] == [
        name for name in names if name.startswith("conv2d-odd")
    ]


def test_a_case_leaves_torchs_precision_settings_as_they_were():
    (case,) = select_cases(["conv2d-tf32"])
    before = torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision
    with case.precision_settings():
        assert (torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision) == ("ieee", "tf32")
    assert (torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision) == before


@pytest.mark.gpu
def test_streams_graphs_and_second_card():
    checks = planned_checks([case for case in all_cases() if case.size == Size.SMALL], torch.device("cuda"))
    assert [outcome for check in checks if (outcome := check()).failure] == []
