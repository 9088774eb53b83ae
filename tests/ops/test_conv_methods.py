"""The kernels that take over from the implicit GEMM: strips for narrow groups, and Winograd's."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.compare import assert_matches_torch
from tests.ops.test_conv import FORMATS, check, tensors
from tilewright import ops
from tilewright.kernels.dense.conv import winograd
from tilewright.runtime.launch import observing

NHWC = torch.channels_last


@contextmanager
def launching(*kernels):
    launched = set()
    with observing(lambda kernel, *_: launched.add(kernel.__name__)):
        yield launched
    assert set(kernels) <= launched


@pytest.mark.parametrize(
    ("image", "kernel", "settings"),
    [
        ((2, 32, 9, 14), (32, 1, 3, 3), {"groups": 32, "padding": 1}),
        ((1, 24, 8, 11), (24, 1, 7, 7), {"groups": 24, "padding": 3}),
        ((1, 5, 9, 30), (5, 1, 2, 9), {"groups": 5, "stride": (1, 3), "dilation": 2, "padding": (0, 5)}),
        ((2, 36, 9, 11), (36, 4, 3, 3), {"groups": 9, "padding": 1, "stride": 2}),
        ((2, 6, 5, 3), (6, 2, 1, 3), {"groups": 3, "padding": 1}),
        ((2, 1, 12, 21), (40, 1, 5, 5), {"stride": 2, "padding": 2}),
    ],
)
def test_strips(image, kernel, settings):
    with launching("depthwise_kernel", "depthwise_weight_grad_kernel"):
        check(*tensors(image, kernel, NHWC), **settings)


@pytest.mark.parametrize("depth", [1, 4])
def test_an_infinity_at_a_lines_end_stays_in_its_windows_and_its_group(depth):
    x, weight, bias = tensors((1, 8, 5, 11), (8, depth, 3, 3), NHWC)
    x[0, 5, 2, 10] = torch.inf
    check(x, weight, bias, groups=8 // depth)


@pytest.fixture
def by_winograd():
    with (
        winograd.method.pinned(uses_winograd=True, for_weight_grad=True),
        launching("winograd_kernel", "winograd_taps_kernel") as launched,
    ):
        yield launched


@pytest.mark.parametrize("memory_format", FORMATS)
@pytest.mark.parametrize("padding", [0, 1, (2, 3)], ids=str)
@pytest.mark.parametrize("workers", [1, 3, 64])
def test_winograd_at_odd_sizes(by_winograd, memory_format, padding, workers):
    with winograd.method.pinned(chunk=70, workers=workers):
        check(*tensors((5, 45, 11, 12), (51, 45, 3, 3), memory_format), padding=padding)
    assert not by_winograd & {"conv_kernel", "weight_grad_kernel"}


@pytest.mark.parametrize("workers", [1, 3, 12])
def test_winograd_with_several_tiles_of_channels_and_an_activation(by_winograd, workers):
    x, weight, bias = tensors((2, 270, 5, 4), (140, 270, 3, 3), NHWC)
    ours = partial(ops.conv2d, padding=1, activation="silu")
    with winograd.method.pinned(workers=workers):
        assert_matches_torch(ours, lambda *inputs: F.silu(F.conv2d(*inputs, padding=1)), x, weight / 50, bias)


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("place", ["input", "gradient"])
def test_winograd_leaves_what_is_not_finite_to_the_direct_sum(by_winograd, place, value):
    x, weight, grad = (torch.randint(1, 4, size) * 2.0 - 3 for size in ((2, 45, 8, 8), (51, 45, 3, 3), (2, 51, 6, 6)))
    {"input": x, "gradient": grad}[place][1, 7, 3, 4] = value

    def results(conv2d):
        leaves = [each.contiguous(memory_format=NHWC).requires_grad_() for each in (x, weight)]
        return (y := conv2d(*leaves)), *torch.autograd.grad(y, leaves, grad)

    torch.testing.assert_close(results(ops.conv2d), results(F.conv2d), rtol=0, atol=0, equal_nan=True)


def test_a_strided_gradient_whose_phase_has_three_taps():
    with winograd.method.pinned(uses_winograd=True, for_weight_grad=True), launching("winograd_kernel"):
        check(*tensors((2, 45, 12, 13), (51, 45, 5, 5), NHWC), stride=2, padding=2)


@pytest.mark.parametrize("memory_format", FORMATS)
@pytest.mark.parametrize("image", [(4, 64, 16, 16), (4, 256, 14, 14)], ids=str)
def test_winograd_keeps_the_accuracy_rule_where_pytorchs_sums_are_short(image, memory_format):
    for _ in range(3):
        with launching("winograd_kernel", "winograd_taps_kernel"):
            check(*tensors(image, (image[1], image[1], 3, 3), memory_format)[:2], padding=1)


def test_a_masked_layer_stays_exactly_causal():
    x, weight, _ = tensors((4, 64, 16, 16), (64, 64, 3, 3), NHWC)
    weight[:, :, 2], weight[:, :, 1, 1:] = 0, 0
    y = ops.conv2d(x.requires_grad_(), weight, padding=1)
    grad = torch.autograd.grad(y[0, :, 6, 6].sum(), x)[0].flatten(2)
    assert grad[0, :, 6 * 16 + 5].all() and not grad[:, :, 6 * 16 + 6 :].any()
    later = x.detach().clone()
    later[0, :, 7, 7] = 1e6
    assert torch.equal(ops.conv2d(later, weight, padding=1)[:, :, :7], y[:, :, :7])


def test_the_weight_gradient_of_a_few_long_signals_keeps_its_digits():
    weight = torch.ones(16, 1, 7, requires_grad=True)
    y = ops.conv1d(torch.ones(2, 1, 200_000), weight)
    y.backward(torch.full_like(y, 0.1))
    torch.testing.assert_close(weight.grad, torch.full_like(weight, 0.1 * 2 * y.shape[-1]), rtol=2e-5, atol=0)
