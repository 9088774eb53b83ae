from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.compare import DTYPES, assert_compiles, assert_matches_torch
from tilewright.ops import instance_norm


def affine(function, x, weight, bias, **options):
    return function(x, weight=weight, bias=bias, **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(3, 4, 50), (1, 5, 150, 130), (2, 3, 4, 5, 6)], ids=str)
def test_values_and_gradients(device, dtype, shape):
    x, weight, bias = (torch.randn(each).to(device, dtype) for each in (shape, shape[1], shape[1]))
    assert_matches_torch(partial(affine, instance_norm), partial(affine, F.instance_norm), x + 3, weight, bias)


def test_a_channels_last_input_gives_torchs_layout(device):
    x = torch.randn(2, 5, 6, 7, device=device).contiguous(memory_format=torch.channels_last)
    assert_matches_torch(instance_norm, F.instance_norm, x)
    assert instance_norm(x).stride() == F.instance_norm(x).stride()


@pytest.mark.parametrize("use_input_stats", [True, False])
def test_running_statistics(device, use_input_stats):
    inputs = [torch.randn(each, device=device).requires_grad_() for each in ((3, 4, 5, 6), 4, 4)]
    found = []
    for function in (instance_norm, F.instance_norm):
        mean, variance = torch.arange(4.0, device=device), torch.arange(1.0, 5, device=device)
        y = function(inputs[0], mean, variance, *inputs[1:], use_input_stats, 0.3)
        found.append([y, mean, variance, *torch.autograd.grad(y.sin().sum(), inputs)])
    torch.testing.assert_close(*found)


def test_tracking_compiles(device):
    mean, variance = torch.zeros(4, device=device), torch.ones(4, device=device)
    assert_compiles(lambda x: instance_norm(x, mean, variance), torch.randn(3, 4, 5, device=device))


def test_an_empty_batch_leaves_the_statistics(device):
    mean, variance = torch.zeros(4, device=device), torch.ones(4, device=device)
    assert instance_norm(torch.ones(0, 4, 5, device=device), mean, variance).shape == (0, 4, 5)
    assert not mean.any() and variance.eq(1).all()


@pytest.mark.parametrize(
    ("shape", "options", "error"),
    [
        ((2, 3, 1), {}, ValueError),
        ((2, 3, 4), {"use_input_stats": False}, RuntimeError),
        ((2, 3, 4), {"weight": torch.ones(4)}, RuntimeError),
    ],
)
def test_errors_are_torchs(shape, options, error):
    for function in (F.instance_norm, instance_norm):
        with pytest.raises(error):
            function(torch.ones(shape), **options)


def test_an_eps_of_zero_with_running_statistics(device):
    x = torch.randn(2, 3, 4, 5, device=device)
    results = [norm(x, x.new_zeros(3), x.new_ones(3), eps=0.0) for norm in (instance_norm, F.instance_norm)]
    torch.testing.assert_close(*results)
