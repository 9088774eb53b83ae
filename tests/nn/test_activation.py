import pytest
import torch
import torch.nn.functional as F

from tests.compare import assert_matches_torch
from tilewright.nn import activation


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("ReLU", {}),
        ("ReLU", {"inplace": True}),
        ("ReLU6", {"inplace": True}),
        ("LeakyReLU", {"negative_slope": 0.2, "inplace": True}),
        ("GELU", {}),
        ("GELU", {"approximate": "tanh"}),
        ("SiLU", {"inplace": True}),
        ("Sigmoid", {}),
        ("Tanh", {}),
    ],
    ids=str,
)
def test_twins(name, arguments, device):
    ours, theirs = getattr(activation, name)(**arguments), getattr(torch.nn, name)(**arguments)
    assert isinstance(ours, type(theirs))
    assert repr(ours) == repr(theirs)
    x = torch.randn(5, 30, device=device)
    assert_matches_torch(lambda x: ours(4 * x), lambda x: theirs(4 * x), x)
    assert (ours(x) is x) == arguments.get("inplace", False)


def test_gated(device):
    inputs = torch.randn(2, 5, 30, device=device)
    assert_matches_torch(activation.SwiGLU(), lambda gate, up: F.silu(gate) * up, *inputs)
    assert_matches_torch(activation.GeGLU("tanh"), lambda gate, up: F.gelu(gate, approximate="tanh") * up, *inputs)


def test_bias_act(device):
    layer = activation.BiasAct((3, 1, 1), "relu", device=device)
    assert repr(layer) == "BiasAct((3, 1, 1), activation='relu')"
    torch.nn.init.normal_(layer.bias)
    x, residual = torch.randn(2, 2, 3, 4, 4, device=device)
    found, expected = layer(x, residual=residual), F.relu(x + layer.bias + residual)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), layer.bias) for y in (found, expected)))
    with pytest.raises(ValueError, match="unknown activation"):
        activation.BiasAct(3, "swish")
