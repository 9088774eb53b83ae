"""What holds for every operator, tested on the small cases that declare it."""

import dataclasses

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tilewright.cases.case import Size, is_float
from tilewright.cases.catalog import checked_cases
from tilewright.cases.maker import Maker
from tilewright.common.dtypes import dtype_name
from tilewright.runtime.launch import checked_mode
from tilewright.verify.check import compare

SMALL = [case for case in checked_cases() if case.size == Size.SMALL]
# A name's first word is the function.
FIRST_OF_EACH_FUNCTION = list({case.name.partition("-")[0]: case for case in reversed(SMALL)}.values())[::-1]


def for_each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


@pytest.fixture(autouse=True)
def as_check_runs_them(request, set_threads):
    """Then `tilewright check` and these tests share their compiled kernels."""
    set_threads(2)
    with checked_mode(False), request.getfixturevalue("case").settings():
        yield


def results_of(case, function, device):
    make = Maker(device, case.dtypes[0])
    return case.evaluate(function, case.inputs(make), make.like)


@pytest.mark.parametrize("checked", [True, False], ids=["checked", "optimised"])
@pytest.mark.parametrize(
    ("case", "dtype"),
    [pytest.param(case, dtype, id=f"{case.name}-{dtype_name(dtype)}") for case in SMALL for dtype in case.dtypes],
)
def test_values_and_gradients(case, dtype, checked, device):
    with checked_mode(checked):
        assert compare(case, dtype, device).failure is None


@for_each(FIRST_OF_EACH_FUNCTION)
def test_inputs_with_gaps(case, device):
    """The gaps hold NaN, so a kernel that reads one fails even where it stays within the tensor."""

    def with_gaps(x):
        return torch.stack([x, torch.full_like(x, torch.nan)], -1)[..., 0] if is_float(x) else x

    strided = dataclasses.replace(case, inputs=lambda make: [with_gaps(x) for x in case.inputs(make)])
    with checked_mode():
        assert compare(strided, case.dtypes[0], device).failure is None


@for_each(SMALL)
def test_the_result_has_the_twins_strides(case, device):
    ours, theirs = (results_of(case, function, device)[0] for function in (case.ours, case.theirs))
    assert ours.squeeze().stride() == theirs.squeeze().stride()


@for_each(SMALL)
def test_no_input_or_incoming_gradient_is_overwritten(case, device):
    make, given = Maker(device, case.dtypes[0]), []

    def watched(x):
        if isinstance(x, torch.Tensor):
            given.append((x, x.clone()))
        return x

    case.evaluate(case.ours, [watched(x) for x in case.inputs(make)], lambda output: watched(make.like(output)))
    assert given and all(torch.equal(now, before) for now, before in given)


def first_calls(case, device):
    """For each of our operators that the case reaches, a copy of its first arguments.

    They require the gradients that they did, unless the call belongs to the last derivative that the case takes.
    """
    make, calls, passes = Maker(device, case.dtypes[0]), {}, []

    def cotangent(output):
        passes.append(output)
        return make.like(output)

    def copy(x):
        is_differentiated = case.derivatives > min(len(passes), 2)
        return x.detach().clone().requires_grad_(x.requires_grad and is_differentiated)

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "tilewright" and function not in calls:
                calls[function] = tree_map_only(torch.Tensor, copy, args)
            return function(*args, **(kwargs or {}))

    with Recorder():
        case.evaluate(case.ours, case.inputs(make), cotangent)
    return calls


@for_each(SMALL)
def test_opcheck(case, device):
    if not (calls := first_calls(case, device)):
        pytest.skip("it launches kernels without an operator")
    for operator, arguments in calls.items():
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}, operator


@pytest.mark.parametrize(
    ("case", "dynamic"),
    [
        pytest.param(case, shapes == "dynamic", id=f"{case.name}-{shapes}")
        for shapes, cases in (("dynamic", SMALL), ("static", FIRST_OF_EACH_FUNCTION))
        for case in cases
        if case.is_traceable
    ],
)
def test_compiled_as_one_graph(case, dynamic, device):
    torch.compiler.reset()
    # A compiled graph has no second derivative.
    case = dataclasses.replace(case, derivatives=min(case.derivatives, 1))
    compiled = torch.compile(lambda *inputs: case.ours(*inputs), fullgraph=True, dynamic=dynamic, backend="aot_eager")
    found, expected = (results_of(case, function, device) for function in (compiled, case.ours))
    torch.testing.assert_close(found, expected)
    assert found[0].stride() == expected[0].stride()
