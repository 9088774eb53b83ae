from functools import partial

import pytest
import torch
from torch.nn import functional as F

import tilewright as tw
from tests.compare import assert_compiles, assert_matches_torch


@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        ((2, 5, 19), (7, 5, 3), {}),
        ((5, 19), (7, 5, 3), {"stride": (2,), "padding": [2], "dilation": 3}),
        ((2, 6, 19), (6, 1, 4), {"padding": "same", "groups": 6}),
        ((0, 5, 19), (7, 5, 3), {"padding": "valid"}),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_values_and_gradients(x, weight, options, device):
    inputs = [torch.randn(shape, device=device) for shape in (x, weight, weight[:1])]
    assert_matches_torch(partial(tw.ops.conv1d, **options), partial(F.conv1d, **options), *inputs)


def test_a_sequence_with_channels_last_and_an_activation(device):
    x, weight = torch.randn(2, 19, 5, device=device).mT, torch.randn(7, 5, 3, device=device)
    ours = partial(tw.ops.conv1d, activation="gelu")
    assert_matches_torch(ours, lambda *inputs: F.gelu(F.conv1d(*inputs)), x, weight)
    assert ours(x, weight).stride() == F.conv1d(x, weight).stride()
    assert_compiles(ours, x, weight)


def test_the_module(device):
    ours, theirs = (
        kind(5, 7, 3, padding=1, padding_mode="circular", device=device) for kind in (tw.nn.Conv1d, torch.nn.Conv1d)
    )
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours(x := torch.randn(2, 5, 19, device=device)), theirs(x))


@pytest.mark.parametrize(
    ("shape", "options"),
    [((1, 1, 5, 9), {}), ((1, 4, 9), {}), ((1, 5, 2), {}), ((1, 5, 9), {"stride": (1, 1)}), ((1, 5, 9), {"stride": 0})],
)
def test_errors_are_torchs(shape, options):
    for function in (tw.ops.conv1d, F.conv1d):
        with pytest.raises(RuntimeError):
            function(torch.zeros(shape), torch.zeros(7, 5, 3), **options)
