"""An ordinary eager call skips the dispatcher. Anything that the dispatcher would have acted on must still reach it."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

import tilewright as tw
from tests.operators import operators_of
from tilewright.ops.library import define

seen = []


def _run(x, sizes, scale):
    seen.append(
        (torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutogradFunctionality), sizes, scale)
    )
    return x * scale


probe = define(
    "shortcut_probe(Tensor x, SymInt[] sizes, float scale) -> Tensor",
    run=_run,
    fake=lambda x, *_: torch.empty_like(x),
    backward=lambda ctx, grad: grad * 7,
)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_an_ordinary_call_goes_straight_to_the_code_with_the_same_arguments(requires_grad):
    x = torch.ones(2, requires_grad=requires_grad)
    results = probe(x, x.shape, 3), probe(x, x.shape, scale=3)
    direct, dispatched = seen[-2:]
    assert (direct[0], dispatched[0]) == (False, True)
    assert repr(direct[1:]) == repr(dispatched[1:]) == "([2], 3.0)"
    for result in results:
        assert result.tolist() == [3, 3]
        assert not requires_grad or torch.autograd.grad(result.sum(), x)[0].tolist() == [7, 7]


@pytest.mark.parametrize("args", [([2], "3"), ([2],), (None, 3.0)])
def test_arguments_that_contradict_the_schema(args):
    with pytest.raises(RuntimeError, match="shortcut_probe"):
        probe(torch.ones(2), *args)


def test_lazy_negation_is_resolved():
    assert tw.ops.relu(torch.tensor([1.0, -2.0])._neg_view()).tolist() == [0, 2]


def test_modes_and_the_profiler_see_the_operator():
    class Names(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            names.append(str(function))
            return function(*args, **(kwargs or {}))

    x, names = torch.ones(2), []
    assert operators_of(tw.ops.relu, x) == ["activation"]
    with Names():
        tw.ops.relu(x)
    assert "tilewright.activation.default" in names
    with torch.autograd.profiler.profile() as profile:
        tw.ops.relu(x)
    assert "tilewright::activation" in [event.name for event in profile.function_events]


def test_a_meta_tensor_takes_the_fake():
    assert tw.ops.relu(torch.ones(2, device="meta")).is_meta


def test_dynamo_does_not_trace_a_launcher_that_runs_between_graphs():
    graphs = []

    @torch.compiler.disable(recursive=False)
    def between(x):
        return probe(x, [1], 2.0)

    torch.compiler.reset()
    compiled = torch.compile(lambda x: between(x + 1), backend=lambda graph, _: graphs.append(graph) or graph)
    assert compiled(torch.ones(2)).tolist() == [4, 4]
    assert not any("mul" in graph.code for graph in graphs)
