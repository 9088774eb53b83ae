import copy

import torch

import tilewright as tw


def converted_copy(model, **options):
    return tw.nn.convert(copy.deepcopy(model), **options)


def assert_same_function(ours, theirs, *inputs):
    found, expected = ours(*inputs), theirs(*inputs)
    torch.testing.assert_close(found, expected)
    grad = torch.randn_like(expected)
    pairs = ((found, ours), (expected, theirs))
    torch.testing.assert_close(*(torch.autograd.grad(y, list(model.parameters()), grad) for y, model in pairs))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
