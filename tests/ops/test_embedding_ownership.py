"""A sparse `.grad` takes over the incoming gradient only if nothing else can reach it."""

import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tilewright.ops import embedding

SHAPE = (512, 2, 20)


@pytest.fixture
def ids():
    return torch.randint(50, SHAPE[:2])


def table():
    return torch.randn(50, SHAPE[2], requires_grad=True)


def address(weight):
    return weight.grad._values().data_ptr()


class Source(torch.autograd.Function):
    """Sends back whatever `make` returns."""

    @staticmethod
    def forward(ctx, x, make):
        ctx.make = make
        return x.sum()

    @staticmethod
    def backward(ctx, _):
        return ctx.make(), None


def is_taken_over(ids, keep, flatten=False):
    weight, seen = table(), []

    def make():
        grad = torch.ones(SHAPE[0], SHAPE[1] * SHAPE[2]) if flatten else torch.ones(SHAPE)
        seen.extend([grad.data_ptr(), keep(grad)])
        return grad

    rows = embedding(ids, weight, sparse=True)
    Source.apply(rows.flatten(1) if flatten else rows, make).backward()
    assert torch.equal(weight.grad._values(), torch.ones(ids.numel(), SHAPE[2]))
    return address(weight) == seen[0]


@pytest.mark.skipif(sys.gettrace() is not None, reason="under a tracer, the gradient is always copied")
@pytest.mark.parametrize("flatten", [False, True])
def test_a_fresh_gradient_is_not_copied(ids, flatten):
    assert is_taken_over(ids, lambda grad: None, flatten)


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize(
    "keep",
    [lambda x: x, lambda x: x[0], torch.detach, torch.Tensor.numpy, torch.Tensor.untyped_storage, torch.to_dlpack],
)
def test_a_gradient_that_is_still_held_is_copied(ids, keep, flatten):
    assert not is_taken_over(ids, keep, flatten)


def test_the_callers_gradient_and_ids_are_copied(ids):
    weight, grad, expected = table(), torch.ones(SHAPE), ids.flatten().tolist()
    embedding(ids, weight, sparse=True).backward(grad)
    grad.zero_()
    ids.zero_()
    assert weight.grad._values().eq(1).all()
    assert weight.grad._indices().tolist() == [expected]


def test_a_hooks_gradient_is_copied(ids):
    weight, kept = table(), []
    rows = embedding(ids, weight, sparse=True)
    rows.register_hook(kept.append)
    rows.square().sum().backward()
    assert address(weight) != kept[0].data_ptr()


def test_the_terms_of_a_sum_do_not_share_memory(ids):
    first, second, dense = table(), table(), torch.randn(SHAPE, requires_grad=True)

    def total():
        return embedding(ids, first, sparse=True) + dense + embedding(ids, second, sparse=True)

    checkpoint(total, use_reentrant=False).square().sum().backward()
    assert len({address(first), address(second), dense.grad.data_ptr()}) == 3
    assert torch.equal(first.grad._values(), second.grad._values())
