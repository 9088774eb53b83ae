from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tests.compare import assert_matches_torch
from tilewright import ops
from tilewright.runtime.settings import tiles_for
from tilewright.runtime.targets import device_target

formats = pytest.mark.parametrize("channels_last", [False, True])


def images(shape, channels_last):
    return torch.randn(shape[0], *shape[2:], shape[1]).movedim(-1, 1) if channels_last else torch.randn(shape)


def compare(x, groups, affine=True, **options):
    """PyTorch's own channels-last kernel is less exact, and fails on a gradient in the other format."""
    arguments = groups, *torch.randn(2 * affine, x.shape[1], dtype=x.dtype)
    assert_matches_torch(ops.group_norm, lambda x, *rest: F.group_norm(x.contiguous(), *rest), x, *arguments, **options)
    assert ops.group_norm(x, *arguments).stride() == F.group_norm(x, *arguments).stride()


@formats
@pytest.mark.parametrize(("shape", "groups"), [((3, 6, 5, 7), 2), ((2, 6, 2, 3, 6), 2), ((2, 70, 17, 19), 1)])
def test_values_and_strides(shape, groups, channels_last):
    compare(images(shape, channels_last), groups)


def test_few_large_groups_are_shared_among_programs():
    with tiles_for(replace(device_target(torch.device("cpu")), processors=64)):
        compare(torch.randn(1, 6, 9001), 2)


def test_no_pixels_and_a_channel_in_each_group():
    compare(torch.randn(5, 12), 2)
    compare(torch.randn(3, 6, 35), 6, affine=False)


def test_any_strides():
    for x in (torch.randn(3, 6, 5, 14)[..., ::2], images((3, 6, 5, 14), True)[..., ::2], images((3, 6, 35), True)):
        compare(x, 2, grad=torch.randn(x.shape[-1]).expand(x.shape))


def test_empty_batch():
    compare(torch.randn(0, 6, 5), 2)


@formats
def test_large_mean_with_small_variance(channels_last):
    x, affine = 1e4 + 0.01 * images((2, 70, 17, 19), channels_last), torch.randn(2, 70)
    exact = F.group_norm(x.double().contiguous(), 1, *affine.double())
    torch.testing.assert_close(ops.group_norm(x, 1, *affine), exact.float())


@formats
@pytest.mark.parametrize(("dtype", "mean"), [(torch.float32, 2.0**13), (torch.float64, 2.0**42)])
def test_a_large_mean_changes_no_result_or_gradient(channels_last, dtype, mean):
    def results(x):
        y = ops.group_norm(x.requires_grad_(), 2, weight)
        return y, *torch.autograd.grad(y, (x, weight), grad)

    x, grad = (images((3, 6, 5, 7), channels_last).to(dtype) for _ in range(2))
    weight = torch.randn(6, dtype=dtype, requires_grad=True)
    torch.testing.assert_close(results(x + mean), results(x + mean - mean))


def test_wide_images_in_several_parts():
    compare(images((2, 140, 17, 19), True), 35)
    compare(images((2, 140, 17, 19), True), 140, affine=False)


def test_the_operator_refuses_uneven_groups():
    with pytest.raises(RuntimeError, match="cannot divide 6 channels into 4 groups"):
        torch.ops.tilewright.group_norm(images((3, 6, 5, 7), True), None, None, 4, 1e-5, True, torch.float32)


@formats
def test_nan_and_infinity_stay_in_their_groups(channels_last):
    x = images((3, 6, 5, 7), channels_last)
    x[0, 1, 2, 3], x[1, 2, 0, 0] = torch.nan, torch.inf
    compare(x, 2)


def test_float32_parameters_of_a_16_bit_input_get_unrounded_gradients():
    x, grad = torch.randn(2, 3, 6, 5, 7).bfloat16()
    affine = [torch.randn(6, requires_grad=True) for _ in range(2)]
    y = ops.group_norm(x, 2, *affine)
    assert y.dtype == torch.bfloat16
    exact = torch.autograd.grad(F.group_norm(x.double(), 2, *(p.double() for p in affine)), affine, grad.double())
    torch.testing.assert_close(torch.autograd.grad(y, affine, grad), exact)


@formats
def test_float64(channels_last):
    compare(images((3, 6, 5, 7), channels_last).double(), 2)


@pytest.mark.parametrize(
    ("shape", "arguments", "error"),
    [
        ((4,), (2,), RuntimeError),
        ((1, 4), (4,), ValueError),
        ((2, 4, 3), (3,), RuntimeError),
        ((2, 4, 3), (0,), ZeroDivisionError),
        ((2, 4, 3), (-2,), RuntimeError),
        ((2, 4, 3), (2.0,), TypeError),
        ((2, 4, 0), (2,), RuntimeError),
        ((2, 4, 3), (2, torch.ones(4, 1)), RuntimeError),
        ((2, 4, 3), (2, None, torch.ones(4).double()), RuntimeError),
    ],
)
def test_errors(shape, arguments, error):
    with pytest.raises(error, match="group_norm"):
        ops.group_norm(torch.ones(shape), *arguments)
