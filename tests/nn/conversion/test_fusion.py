import pickle
import re

import pytest
import torch
from torch import nn
from torch.nn.modules import module as global_hooks

import tilewright as tw
from tests.nn.conversion.support import assert_same_function, converted_copy
from tests.operators import operators_of

FUSED, APART = ["gemm"], ["linear", "relu"]
HOOKS = ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.ReLU())


class Reversed(nn.Sequential):
    def forward(self, x):
        return self[0](self[1](x))


@pytest.fixture
def x():
    return torch.randn(3, 4, requires_grad=True)


@pytest.fixture
def pair():
    return tw.nn.convert(nn.Sequential(nn.Linear(4, 4), nn.ReLU()))


@pytest.mark.parametrize(
    ("activation", "operators"),
    [
        (nn.ReLU(inplace=True), FUSED),
        (nn.ReLU6(), FUSED),
        (nn.LeakyReLU(), FUSED),
        (nn.LeakyReLU(0.2), ["linear", "activation"]),
        (nn.GELU(), FUSED),
        (nn.GELU("tanh"), FUSED),
        (nn.SiLU(), FUSED),
        (nn.Sigmoid(), FUSED),
        (nn.Tanh(), FUSED),
        (nn.ELU(), FUSED),
        (nn.ELU(0.5), ["linear", "activation"]),
        (nn.Hardswish(), FUSED),
        (nn.Softsign(), ["linear"]),
    ],
    ids=str,
)
def test_each_activation(activation, operators, x):
    model = nn.Sequential(nn.Linear(4, 4), activation)
    ours = converted_copy(model)
    assert operators_of(ours, x) == operators
    assert_same_function(ours, model, 4 * x)


@pytest.mark.parametrize("layer", [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(2)], ids=str)
def test_other_layers(layer):
    model, images = nn.Sequential(layer, nn.ReLU()), torch.randn(3, 2, 6, 6)
    assert "relu" not in operators_of(converted_copy(model), images)
    assert_same_function(converted_copy(model), model, images)


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("index", [0, 1])
def test_a_hook_added_later_is_called(pair, x, hook, index):
    calls = []
    with getattr(pair[index], f"register_{hook}")(lambda module, *_: calls.append(module)):
        pair(x).sum().backward()
    assert calls == [pair[index]]
    assert operators_of(pair, x) == FUSED


@pytest.mark.parametrize("hook", HOOKS)
def test_a_global_hook_sees_every_module(pair, x, hook):
    calls = []
    with getattr(global_hooks, f"register_module_{hook}")(lambda module, *_: calls.append(module)):
        pair(x).sum().backward()
    assert set(calls) == set(pair.modules())


def test_children_alone_sliced_and_shared_are_not_activated(pair, x):
    plain = torch.nn.functional.linear(x, pair[0].weight, pair[0].bias)
    assert (plain < 0).any()
    for found in (pair[0](x), pair[:1](x)):
        torch.testing.assert_close(found, plain)
    assert torch.equal(pair[1:](x), x.relu())
    twice = tw.nn.convert(nn.Sequential(pair[0], pair[1], pair[0]))
    torch.testing.assert_close(twice(x), pair[0](plain.relu()))


def test_later_edits_count(pair, x):
    plain = pair[0](x)
    pair[1].forward = torch.neg
    assert torch.equal(pair(x), -plain)
    pair[1] = type("Doubled", (tw.nn.ReLU,), {"forward": lambda self, x: 2 * x})()
    assert torch.equal(pair(x), 2 * plain)
    del pair[1]
    assert torch.equal(pair(x), plain)


def test_a_later_subclass_of_a_converted_subclass_is_called(x):
    model = tw.nn.convert(nn.Sequential(type("Mine", (nn.Linear,), {})(4, 4), nn.ReLU()))
    assert operators_of(model, x) == FUSED
    model[0].__class__ = type("Skipped", (type(model[0]),), {"forward": lambda self, x: x})
    assert torch.equal(model(x), x.relu())


@pytest.mark.parametrize("cls", [nn.Linear, type("Mine", (nn.Linear,), {})])
def test_a_parametrized_layer_is_fused(cls, x):
    torch.compiler.reset()
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(cls(4, 4)), nn.ReLU())
    expected = model(x)
    assert operators_of(tw.nn.convert(model, pointwise=False), x) == FUSED
    for call in (model, torch.compile(model, fullgraph=True, backend="eager")):
        torch.testing.assert_close(call(x), expected)


def test_synchronizing_a_fused_batch_norm_keeps_the_activation(x):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.ReLU()).eval()
    ours = nn.SyncBatchNorm.convert_sync_batchnorm(converted_copy(model))
    assert type(ours[0]) is nn.SyncBatchNorm
    assert_same_function(ours, model, x)


def test_a_layer_with_its_own_activation_keeps_it(x):
    model = nn.Sequential(tw.nn.Linear(4, 4, activation="tanh"), nn.ReLU())
    assert_same_function(converted_copy(model), model, x)


def test_subclasses_of_sequential(x):
    block = pickle.loads(pickle.dumps(tw.nn.convert(Block())))
    assert isinstance(block, Block) and operators_of(block, x) == FUSED
    assert operators_of(tw.nn.convert(Reversed(nn.Linear(4, 4), nn.ReLU())), x) == APART[::-1]


def test_without_pointwise_only_fused_activations_are_ours(x):
    shared = nn.Tanh()
    model = nn.Sequential(shared, nn.Linear(4, 4), shared, nn.Linear(4, 4), nn.ReLU(), nn.GELU())
    ours = converted_copy(model, pointwise=False)
    assert operators_of(ours, x) == ["linear", "gemm"]
    assert list(tw.nn.coverage(ours).not_ours) == ["0", "5"]
    assert_same_function(ours, model, x)


def test_it_fuses_in_one_compiled_graph(x):
    torch.compiler.reset()
    model = tw.nn.convert(nn.Sequential(Block(), nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4), nn.LeakyReLU()))
    model[3].register_forward_hook(lambda module, inputs, output: -output)
    graphs = []
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    assert torch.equal(compiled(x), model(x))
    assert re.findall(r"tilewright\.(\w+)", graphs[0]) == ["gemm", "gemm", "linear", "leaky_relu"]
