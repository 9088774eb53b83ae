from functools import partial

import pytest
import torch

from tests.compare import DTYPES, assert_matches_torch
from tilewright.cases.families.rotary import plain_rotary
from tilewright.ops import rotary_embedding


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("angles", [40, 20, 6], ids=["features", "pairs", "partial"])
@pytest.mark.parametrize("interleaved", [False, True])
def test_values_and_gradients(device, dtype, angles, interleaved):
    x = torch.randn(2, 9, 3, 3, 40).to(device, dtype)[:, :, 1].transpose(1, 2)
    cos, sin = torch.randn(2, 2, 1, 9, angles).to(device, dtype)
    ours, theirs = (partial(each, interleaved=interleaved) for each in (rotary_embedding, plain_rotary))
    assert_matches_torch(ours, theirs, x, cos, sin)


def test_interleaved_pairs_turn_as_complex_numbers(device):
    x, angles = torch.randn(5, 3, 8, device=device), torch.randn(5, 1, 4, device=device)
    expected = torch.view_as_complex(x.view(5, 3, 4, 2)) * torch.polar(torch.ones_like(angles), angles)
    found = rotary_embedding(x, angles.cos(), angles.sin(), interleaved=True)
    torch.testing.assert_close(found, torch.view_as_real(expected).flatten(2))


def test_wide_tables_are_not_rounded(device):
    x, (cos, sin) = torch.randn(7, 64, dtype=torch.bfloat16, device=device), torch.randn(2, 7, 32, device=device)
    assert torch.equal(rotary_embedding(x, cos, sin), rotary_embedding(x.float(), cos, sin).bfloat16())


@pytest.mark.parametrize("angles", [6, 3, 2])
def test_second_derivatives(device, angles):
    shapes = (2, 3, 6), (3, angles), (3, angles)
    inputs = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradgradcheck(rotary_embedding, inputs, fast_mode=True)


def test_an_empty_batch(device):
    assert_matches_torch(
        rotary_embedding, plain_rotary, *(torch.randn(s, device=device) for s in [(0, 3, 4), (3, 2), (3, 2)])
    )


@pytest.mark.parametrize("shapes", [[(3, 8), (4, 4), (4, 4)], [(3, 8), (3, 4), (3, 8)], [(8,), (6,), (6,)], [(7,)] * 3])
def test_shapes_that_do_not_fit(shapes):
    with pytest.raises(RuntimeError, match="cos and sin"):
        rotary_embedding(*map(torch.ones, shapes))
