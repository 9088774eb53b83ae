import pytest
import torch

from tests.compare import assert_compiles, assert_matches_torch
from tilewright.nn import pooling


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("MaxPool2d", (2,)),
        ("MaxPool2d", (3, 2, 1, 2, False, True)),
        ("AvgPool2d", (3, 2, 1, True, False)),
        ("AvgPool2d", (2, None, 0, False, True, 3)),
        ("AdaptiveAvgPool2d", ((None, 5),)),
    ],
)
def test_is_its_twin_on_our_kernels(device, name, args):
    ours, theirs = getattr(pooling, name)(*args), getattr(torch.nn, name)(*args)
    x = torch.randn(2, 11, 13, 14, device=device, requires_grad=True)
    assert isinstance(ours, type(theirs))
    assert_matches_torch(ours, theirs, x)
    assert "Tilewright" in ours(x).grad_fn.name()
    assert_compiles(ours, x)


def test_indices_suit_unpooling(device):
    x, unpool = torch.randn(2, 11, 12, 14, device=device), torch.nn.MaxUnpool2d(2)
    ours, theirs = (library.MaxPool2d(2, return_indices=True)(x) for library in (pooling, torch.nn))
    assert torch.equal(unpool(*ours), unpool(*theirs))
