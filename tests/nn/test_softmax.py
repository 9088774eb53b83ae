import pytest
import torch

from tests.compare import assert_matches_torch
from tilewright.nn.softmax import LogSoftmax, Softmax


@pytest.mark.parametrize(("ours", "theirs"), [(Softmax, torch.nn.Softmax), (LogSoftmax, torch.nn.LogSoftmax)])
def test_is_its_twin_on_our_kernels(device, ours, theirs):
    x = torch.randn(37, 33, device=device, requires_grad=True)
    assert issubclass(ours, theirs)
    assert_matches_torch(ours(dim=0), theirs(dim=0), x)
    assert "Tilewright" in ours(dim=0)(x).grad_fn.name()
