"""Our operators are ordinary ones to torch: whatever its dispatcher does for others, it does for them."""

import sys
import warnings

import pytest
import torch
from torch.overrides import TorchFunctionMode

import tilewright as tw
from tests.operators import operators_of
from tilewright.ops.library import define
from tilewright.runtime.launch import checked_mode

probe = define("library_probe(Tensor x) -> Tensor", run=lambda x: x * 2, fake=torch.empty_like)


@pytest.mark.parametrize("device_types", ["cpu", None])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_registered_kernel_is_used_until_it_is_removed(device_types, requires_grad):
    x = torch.tensor([-1.0, 2.0], requires_grad=requires_grad)
    assert tw.ops.relu(x).tolist() == [0, 2]
    with torch.library._scoped_library("tilewright", "FRAGMENT") as library, warnings.catch_warnings(action="ignore"):
        torch.library.register_kernel("tilewright::relu", device_types, lambda x: x + 10, lib=library)
        assert tw.ops.relu(x).tolist() == [9, 12]
        assert tw.ops.relu(x).requires_grad == requires_grad
    assert tw.ops.relu(x).tolist() == [0, 2]


def test_the_profiler_times_the_path_of_an_ordinary_call():
    def python_calls():
        names = []
        sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
        try:
            tw.ops.relu(x)
        finally:
            sys.setprofile(None)
        return names

    x = torch.ones(2)
    with checked_mode(False):
        tw.ops.relu(x)
        ordinary = python_calls()
        with torch.autograd.profiler.profile() as profile:
            assert python_calls() == ordinary
    assert [event.name for event in profile.function_events] == ["tilewright::relu"]
    assert "redispatch" not in ordinary


def test_lazy_negation_is_resolved():
    assert tw.ops.relu(torch.tensor([1.0, -2.0])._neg_view()).tolist() == [0, 2]


def test_modes_see_the_operator():
    class Names(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            names.append(str(function))
            return function(*args, **(kwargs or {}))

    x, names = torch.ones(2), []
    assert operators_of(tw.ops.relu, x) == ["relu"]
    with Names():
        tw.ops.relu(x)
    assert "tilewright.relu.default" in names


def test_a_meta_tensor_takes_the_fake():
    assert tw.ops.relu(torch.ones(2, device="meta")).is_meta


def test_dynamo_does_not_trace_an_operator_that_runs_between_graphs():
    graphs = []

    @torch.compiler.disable(recursive=False)
    def between(x):
        return probe(x)

    torch.compiler.reset()
    compiled = torch.compile(lambda x: between(x + 1), backend=lambda graph, _: graphs.append(graph) or graph)
    assert compiled(torch.ones(2)).tolist() == [4, 4]
    assert not any("mul" in graph.code for graph in graphs)
