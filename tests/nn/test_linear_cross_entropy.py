import inspect

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw


@pytest.mark.parametrize("extra", [(), (3, 2)])
def test_is_its_layer_and_loss(device, extra):
    settings = {"weight": torch.rand(5, device=device), "reduction": "none", "ignore_index": 2, "label_smoothing": 0.1}
    ours = tw.nn.LinearCrossEntropyLoss(9, 5, out_features=extra, bias=True, device=device, **settings)
    x, labels = torch.randn(21, 9, device=device), torch.randint(5, (21, *extra), device=device)
    losses = ours(x, labels), F.cross_entropy(ours.linear(x).view(21, 5, *extra), labels, **settings)
    torch.testing.assert_close(*[(loss, torch.autograd.grad(loss.sum(), list(ours.parameters()))) for loss in losses])


@pytest.mark.skipif(not hasattr(torch.nn, "LinearCrossEntropyLoss"), reason="needs torch 2.13")
def test_has_the_arguments_and_state_of_its_twin():
    def arguments(function):
        return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]

    assert arguments(tw.ops.linear_cross_entropy) == arguments(F.linear_cross_entropy)
    assert arguments(tw.nn.LinearCrossEntropyLoss) == arguments(torch.nn.LinearCrossEntropyLoss)
    settings = {"bias": True, "weight": torch.rand(5), "options": tw.nn.LinearCrossEntropyOptions()}
    ours, theirs = (library.nn.LinearCrossEntropyLoss(9, 5, **settings) for library in (tw, torch))
    ours.load_state_dict(theirs.state_dict())
    assert isinstance(ours, type(theirs))
    assert repr(ours) == repr(theirs)
    x, labels = torch.randn(21, 9), torch.randint(5, (21,))
    torch.testing.assert_close(ours(x, labels), theirs(x, labels))


def test_errors():
    with pytest.raises(RuntimeError, match="each of 5 classes"):
        tw.nn.LinearCrossEntropyLoss(9, 5, weight=torch.ones(4))
    with pytest.raises(RuntimeError, match="label_smoothing"):
        tw.nn.LinearCrossEntropyLoss(9, 5, label_smoothing=-0.1)
