"""A converted model works with the tools that its original works with."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrize
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tests.nn.conversion.support import assert_same_function, converted_copy
from tests.operators import operators_of


class Mine(nn.Linear):
    pass


@pytest.fixture
def model():
    images = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.ConvTranspose2d(4, 4, 2), nn.InstanceNorm2d(4)
    pooled = nn.Upsample(scale_factor=2), nn.MaxPool2d(2), nn.GroupNorm(2, 4), nn.AdaptiveAvgPool2d(2), nn.Flatten()
    return nn.Sequential(*images, *pooled, Mine(16, 8), nn.GELU(), nn.LayerNorm(8), nn.Dropout(), nn.Softmax(1)).eval()


@pytest.fixture
def x():
    return torch.randn(2, 3, 6, 6)


def per_sample_gradients(model, x):
    def loss(parameters, sample):
        return torch.func.functional_call(model, parameters, sample[None])[0, 0]

    return torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)


def tangent(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.flip(0)))).tangent


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("tool", [per_sample_gradients, tangent, lambda model, x: model(x.as_subclass(Tagged))])
def test_transforms_and_subclasses_get_the_twins_results(model, x, tool):
    torch.testing.assert_close(tool(converted_copy(model), x), tool(model, x), rtol=0, atol=0)


def steps(traced):
    return [(node.op, node.target) for node in traced.graph.nodes]


def test_fx_makes_the_same_nodes(model, x):
    ours, theirs = (torch.fx.symbolic_trace(each) for each in (converted_copy(model), model))
    assert steps(ours) == steps(theirs)
    assert "conv2d" in operators_of(ours, x)
    torch.testing.assert_close(ours(x), model(x))


def test_fx_traces_into_the_root(x):
    layer = nn.Conv2d(3, 4, 3)
    assert steps(torch.fx.symbolic_trace(converted_copy(layer))) == steps(torch.fx.symbolic_trace(layer))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_has_only_torchs_operators(model, x, strict):
    program = torch.export.export(converted_copy(model), (x,), strict=strict)
    assert "torch.ops.tilewright" not in str(program.graph)
    torch.testing.assert_close(program.module()(x), model(x))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_jit_trace_has_only_torchs_operators(model, x):
    traced = torch.jit.trace(converted_copy(model), x)
    assert "tilewright::" not in str(traced.inlined_graph)
    torch.testing.assert_close(traced(x), model(x))


def test_a_weight_that_becomes_a_subclass_is_left_to_its_class():
    ours, x = converted_copy(nn.Sequential(nn.Linear(4, 4), nn.ReLU())), torch.randn(3, 4)
    expected = ours(x)
    ours[0].weight = nn.Parameter(ours[0].weight.detach().as_subclass(Tagged))
    assert operators_of(ours, x) == []
    torch.testing.assert_close(ours(x).as_subclass(torch.Tensor), expected)
    assert tw.nn.coverage(ours).not_ours == {"0": "its weight is a Tagged, not a plain tensor"}


@pytest.mark.parametrize("layer", [nn.Upsample(scale_factor=2), nn.MaxPool2d(2), nn.ReLU()], ids=str)
def test_integers_go_to_the_twin(layer):
    mask = torch.randint(9, (1, 1, 4, 4), dtype=torch.uint8)
    assert torch.equal(converted_copy(layer)(mask), layer(mask))


def flops(function, *inputs):
    with FlopCounterMode(display=False) as counter:
        function(*inputs).sum().backward()
    return counter.get_total_flops()


def test_flops_are_counted_as_torchs(model, x):
    assert flops(converted_copy(model), x.requires_grad_()) == flops(model, x) > 0
    layers = nn.Sequential(nn.Conv3d(2, 3, 2), nn.Linear(2, 5))
    volume = torch.randn(1, 2, 3, 3, 3)
    assert flops(converted_copy(layers), volume) == flops(layers, volume)


def test_flops_of_attention_experts_and_the_fused_loss():
    q, x, experts = (torch.randn(shape, requires_grad=True) for shape in ((2, 3, 5, 8), (10, 8), (2, 8, 6)))
    assert flops(tw.ops.scaled_dot_product_attention, q, q, q) == 7 * 2 * (2 * 3 * 5 * 5 * 8)
    offs, labels = torch.tensor([4, 10], dtype=torch.int32), torch.zeros(10, dtype=torch.long)
    assert flops(lambda: tw.ops.grouped_mm(x, experts, offs=offs)) == 3 * 2 * 10 * 8 * 6
    assert flops(tw.ops.linear_cross_entropy, x, experts[0].T, labels) == 3 * 2 * 10 * 8 * 6


def test_revert_gives_every_class_back(model, x):
    encoder = nn.TransformerEncoderLayer(8, 2, 8)
    whole = nn.ModuleList([model, encoder, tw.nn.LayerNorm(8)])
    before = [(type(each), set(vars(each))) for each in whole.modules()]
    assert tw.nn.revert(copied := tw.nn.convert(copy.deepcopy(whole))) is copied
    assert [(type(each), set(vars(each))) for each in copied.modules()] == before
    assert operators_of(copied[0], x) == []
    assert type(tw.nn.revert(converted_copy(model)[:3])) is nn.Sequential


@pytest.mark.parametrize("first", ["convert", "parametrize"])
def test_revert_keeps_a_parametrization(first):
    layer = nn.Linear(4, 4)
    stock = nn.utils.parametrizations.weight_norm(copy.deepcopy(layer))
    steps = [tw.nn.convert, nn.utils.parametrizations.weight_norm]
    for step in steps if first == "convert" else steps[::-1]:
        step(layer)
    x = torch.randn(3, 4)
    assert operators_of(tw.nn.revert(layer), x) == []
    assert_same_function(layer, stock, x)
    assert type(parametrize.remove_parametrizations(layer, "weight")) is nn.Linear
