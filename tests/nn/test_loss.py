import pytest
import torch

from tests.compare import assert_compiles
from tilewright.nn.loss import CrossEntropyLoss


@pytest.mark.parametrize("options", [{}, {"ignore_index": 3, "reduction": "none", "label_smoothing": 0.2}])
def test_is_its_twin_on_our_kernels(device, options):
    theirs = torch.nn.CrossEntropyLoss(torch.rand(10), **options).to(device)
    ours = CrossEntropyLoss(torch.ones(10), **options).to(device)
    ours.load_state_dict(theirs.state_dict())
    x, labels = torch.randn(64, 10, device=device, requires_grad=True), torch.randint(10, (64,), device=device)
    assert isinstance(ours, torch.nn.CrossEntropyLoss)
    torch.testing.assert_close(ours(x, labels), theirs(x, labels))
    assert "Tilewright" in ours(x, labels).grad_fn.name()
    assert_compiles(ours, x, labels)
