import pytest
import torch

import tilewright as tw
from tests.operators import operators_of


def images(device, *shape):
    return torch.randn(shape, device=device).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("dims", [(1, -1), (0, 3), (2, 3), (1, 2)], ids=str)
@pytest.mark.parametrize("shape", [(3, 5, 7, 6), (3, 1, 4, 2), (3, 4, 1, 1), (0, 5, 7, 6)], ids=str)
def test_values_gradients_and_views_are_torchs(device, shape, dims):
    x = images(device, *shape).requires_grad_()
    ours, theirs = tw.nn.Flatten(*dims)(x), torch.nn.Flatten(*dims)(x)
    assert torch.equal(ours, theirs)
    assert (ours.data_ptr() == x.data_ptr()) == (theirs.data_ptr() == x.data_ptr())
    grad = torch.randn_like(theirs)
    assert torch.equal(*(torch.autograd.grad(each, x, grad)[0] for each in (ours, theirs)))


def test_a_view_of_channels_last_volumes_stays_a_view(device):
    x = torch.randn(2, 3, 4, 5, 6, device=device).contiguous(memory_format=torch.channels_last_3d)
    assert tw.nn.Flatten(-3)(x).data_ptr() == x.data_ptr()


def test_only_channels_last_floats_are_transposed_by_our_kernel(device):
    x, flatten = images(device, 3, 5, 7, 6), tw.nn.Flatten()
    assert operators_of(flatten, x) == ["to_planes"]
    for other in (x.contiguous(), x.int(), x[0]):
        assert operators_of(flatten, other) == []
        assert torch.equal(flatten(other), other.flatten(1))
    assert torch.equal(flatten(x[:, :3, ::2]), x[:, :3, ::2].flatten(1))
    assert torch.equal(torch.vmap(flatten)(x[None]), x.flatten(1)[None])
    torch.library.opcheck(torch.ops.tilewright.to_planes.default, (x.requires_grad_(),))
    assert torch.equal(torch.compile(flatten, fullgraph=True, backend="aot_eager")(x), x.flatten(1))
