"""Classes with a forward pass of their own are swapped only if they compute what ours does."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilewright as tw
from tests.nn.conversion.support import assert_same_function, converted_copy
from tests.operators import operators_of
from tilewright.nn.conversion.registering import REGISTERED


@pytest.fixture(autouse=True)
def forgotten_afterwards():
    yield
    REGISTERED.clear()


def unit(x, eps):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


NORMS = {
    "plain": lambda x, weight, eps: unit(x, eps) * weight,
    "offset": lambda x, weight, eps: unit(x, eps) * (1 + weight),
    "epsilon outside": lambda x, weight, eps: x / (x.square().mean(-1, keepdim=True).sqrt() + eps) * weight,
    "centred": lambda x, weight, eps: unit(x - x.mean(-1, keepdim=True), eps) * weight,
    "detached": lambda x, weight, eps: x * (x.square().mean(-1, keepdim=True) + eps).rsqrt().detach() * weight,
    "by rank": lambda x, weight, eps: unit(x, eps) * weight * (x.dim() - 2),
    "failing": lambda x, weight, eps: x.view(7, 7),
}


class Norm(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.eps, self.weight = kind, 1e-6, nn.Parameter(torch.ones(16))

    def forward(self, x):
        return NORMS[self.kind](x, self.weight, self.eps)


@pytest.mark.parametrize("kind", NORMS)
def test_a_norm_is_swapped_only_if_it_is_one_of_ours(kind):
    layer, x = Norm(kind), torch.randn(2, 3, 16)
    assert tw.nn.coverage(layer)[""].status == "left"
    assert tw.nn.register(Norm) is Norm
    state = torch.get_rng_state()
    ours = converted_copy(layer)
    assert torch.equal(torch.get_rng_state(), state)
    if kind in ("plain", "offset"):
        assert operators_of(ours, x) == ["row_norm"] and isinstance(ours, Norm)
        assert_same_function(pickle.loads(pickle.dumps(ours)), layer, x)
    else:
        assert tw.nn.coverage(ours).not_ours == {"": "its forward computes something other than our formulas"}


def test_checking_needs_no_weights_and_no_gradient_mode():
    tw.nn.register(Norm)
    with torch.inference_mode(), torch.device("meta"), torch.autocast("cpu"):
        assert tw.nn.coverage(Norm("offset").bfloat16())[""].status == "convertible"


class Gated(nn.Module):
    def __init__(self, limit=None):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = nn.Linear(4, 6), nn.Linear(4, 6), nn.Linear(6, 4)
        self.act_fn, self.limit = nn.SiLU(), limit

    def forward(self, x):
        gate = self.gate_proj(x)
        return self.down_proj(self.act_fn(gate.clamp(max=self.limit) if self.limit else gate) * self.up_proj(x))


def test_a_gated_layer_is_fused_unless_it_clamps_or_is_watched():
    tw.nn.register(Gated)
    layer, x = Gated(), torch.randn(3, 4)
    ours = converted_copy(layer, pointwise=False)
    assert operators_of(ours, x) == ["linear", "linear", "gated", "linear"]
    assert [name for name, each in tw.nn.coverage(ours).items() if each.fused] == ["", "act_fn"]
    assert_same_function(ours, layer, x)
    ours.act_fn.register_forward_hook(lambda *_: torch.zeros(()))
    assert torch.equal(ours(x), layer.down_proj.bias.expand(3, 4))
    assert list(tw.nn.coverage(converted_copy(Gated(limit=7.0))).not_ours) == [""]


class Squared(nn.Linear):
    def forward(self, x):
        return F.relu(super().forward(x)).square()


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_a_users_forward_is_checked_on_their_example(activation):
    def forward(layer, x):
        return tw.ops.linear(x, layer.weight, layer.bias, activation=activation).square()

    tw.nn.register(Squared, forward, example=lambda layer: [torch.randn(5, layer.in_features)])
    layer, x = Squared(4, 6), torch.randn(3, 4)
    ours = converted_copy(layer)
    assert operators_of(ours, x) == (["gemm"] if activation == "relu" else [])
    assert ("other results" in str(tw.nn.coverage(ours))) == (activation == "gelu")
    assert_same_function(ours, layer, x)
    REGISTERED.clear()
    assert_same_function(copy.deepcopy(ours), layer, x)
    assert type(tw.nn.revert(ours)) is Squared


def test_bad_registrations_are_named():
    with pytest.raises(TypeError, match="subclass of torch"):
        tw.nn.register(nn.ReLU())
    with pytest.raises(TypeError, match="together"):
        tw.nn.register(Squared, lambda layer, x: x)
