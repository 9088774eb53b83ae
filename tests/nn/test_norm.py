import copy

import pytest
import torch

from tilewright import nn


@pytest.mark.parametrize(("name", "arguments"), [("LayerNorm", (35,)), ("RMSNorm", (35,)), ("GroupNorm", (2, 6))])
def test_a_swap_of_class_is_the_whole_conversion(name, arguments):
    theirs = getattr(torch.nn, name)(*arguments, eps=0.1)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours = copy.deepcopy(theirs)
    ours.__class__ = getattr(nn, name)
    assert vars(getattr(nn, name)(*arguments)).keys() == vars(theirs).keys()
    x = torch.randn(3, 6, 35)
    torch.testing.assert_close(ours(x), theirs(x))


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_residual(name):
    x, residual = torch.randn(2, 7, 33)
    expected = getattr(torch.nn, name)(33)(x + residual), x + residual
    torch.testing.assert_close(getattr(nn, name)(33)(x, residual), expected)
