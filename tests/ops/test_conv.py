import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.compare import DTYPES, TORCH_ACTIVATIONS, assert_compiles, assert_matches_torch
from tilewright import ops
from tilewright.kernels.dense.conv import tiles
from tilewright.kernels.dense.conv.depthwise import depthwise_weight_grad
from tilewright.runtime.launch import observing
from tilewright.runtime.settings import tiles_for
from tilewright.runtime.targets import Target

FORMATS = [torch.contiguous_format, torch.channels_last]


def tensors(image, kernel, memory_format=torch.contiguous_format, **options):
    x, weight = (torch.randn(size, **options).to(memory_format=memory_format) for size in (image, kernel))
    return x, weight, torch.randn(kernel[0], **options)


def check(*inputs, **settings):
    assert_matches_torch(partial(ops.conv2d, **settings), partial(F.conv2d, **settings), *inputs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("memory_format", FORMATS)
@pytest.mark.parametrize("groups", [1, 20])
def test_dtypes_and_formats(device, dtype, memory_format, groups):
    inputs = tensors((3, 20, 13, 11), (20, 20 // groups, 3, 3), memory_format, device=device, dtype=dtype)
    check(*inputs, padding=1, groups=groups)


@pytest.mark.parametrize(
    ("image", "kernel", "settings"),
    [
        ((8, 1, 28, 28), (16, 1, 3, 3), {}),
        ((2, 3, 20, 20), (8, 3, 7, 7), {"stride": 2, "padding": 3}),
        ((2, 100, 6, 6), (270, 100, 3, 3), {"padding": 1}),
        ((2, 6, 9, 9), (4, 6, 1, 1), {"stride": 2}),
        ((2, 6, 9, 8), (4, 6, 4, 2), {"padding": "same", "dilation": (1, 3)}),
        ((2, 6, 9, 8), (4, 3, 3, 3), {"padding": "valid", "groups": 2}),
        ((2, 4, 9, 8), (12, 1, 3, 3), {"groups": 4}),
        ((2, 70, 9, 8), (70, 1, 5, 3), {"groups": 70, "stride": 2, "padding": 2}),
        ((1, 2, 1, 1), (1, 2, 3, 3), {"padding": 4}),
        ((0, 2, 5, 5), (3, 2, 3, 3), {}),
        ((0, 2, 5, 5), (2, 1, 3, 3), {"groups": 2}),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_geometries(device, image, kernel, settings):
    check(*tensors(image, kernel, device=device), **settings)


@pytest.mark.parametrize("seed", range(12))
def test_random_geometries(device, seed):
    pick = random.Random(seed).randint
    groups, depth, width = pick(1, 2), pick(1, 3), pick(1, 3)
    stride, padding, dilation, kernel = ((pick(low, 4), pick(low, 4)) for low in (1, 0, 1, 1))
    size = [dilation[axis] * (kernel[axis] - 1) + pick(1, 7) for axis in (0, 1)]
    inputs = tensors((2, groups * depth, *size), (groups * width, depth, *kernel), device=device, dtype=torch.float64)
    check(*inputs, stride=stride, padding=padding, dilation=dilation, groups=groups)


def test_strided_input_gradient_is_aligned(device):
    x = torch.ones(1, 1, 6, 6, device=device, requires_grad=True)
    ops.conv2d(x, torch.ones(1, 1, 3, 3, device=device), stride=2).sum().backward()
    reads = torch.tensor([1.0, 1, 2, 1, 1, 0], device=device)
    assert torch.equal(x.grad[0, 0], torch.outer(reads, reads))


def test_unbatched_and_sliced_inputs(device):
    x, weight, bias = tensors((2, 8, 12, 12), (10, 8, 3, 3), device=device)
    check(x[0], weight)
    check(x[:, ::2, 1:, ::2].mT, weight[::2, :4].mT, bias[::2])
    grad = torch.ones((), device=device).expand(2, 10, 10, 10)
    assert_matches_torch(ops.conv2d, F.conv2d, x, weight, bias, grad=grad)


def test_nan_reaches_only_the_windows_that_hold_it(device):
    x, weight, _ = tensors((2, 3, 8, 8), (4, 3, 3, 3), torch.channels_last, device=device)
    x[0, 1, 3, 7] = torch.nan
    expected = torch.zeros(2, 4, 8, 8, dtype=torch.bool, device=device)
    expected[0, :, 2:5, 6:] = True
    assert torch.equal(ops.conv2d(x, weight, padding=1).isnan(), expected)


@pytest.mark.parametrize("x_format", FORMATS)
@pytest.mark.parametrize("weight_format", FORMATS)
@pytest.mark.parametrize("depth", [1, 4])
def test_result_has_torchs_strides(device, x_format, weight_format, depth):
    x, weight, _ = tensors((2, depth, 6, 6), (5, depth, 3, 3), device=device)
    x, weight = x.to(memory_format=x_format), weight.to(memory_format=weight_format)
    assert ops.conv2d(x, weight).stride() == F.conv2d(x, weight).stride()


@pytest.mark.parametrize("activation", ["relu", "gelu", "leaky_relu"])
@pytest.mark.parametrize("groups", [1, 6])
def test_fused_activation(device, activation, groups):
    assert_matches_torch(
        partial(ops.conv2d, groups=groups, activation=activation),
        lambda *inputs: TORCH_ACTIVATIONS[activation](F.conv2d(*inputs, groups=groups)),
        *tensors((2, 6, 8, 8), (6, 6 // groups, 3, 3), device=device),
    )


def test_split_weight_gradient(device):
    with tiles.conv_weight_grad.pinned(splits=3), depthwise_weight_grad.pinned(splits=3):
        for groups in (1, 6):
            check(*tensors((4, 6, 14, 14), (6, 6 // groups, 3, 3), device=device), groups=groups)


@pytest.mark.slow
@pytest.mark.parametrize(("splits", "dtype"), [(1, torch.float32), (3, torch.bfloat16)])
def test_weight_gradient_of_few_input_channels_is_transposed(splits, dtype):
    launches = []
    with tiles.conv_weight_grad.pinned(splits=splits), observing(lambda *launch: launches.append(launch[3])):
        check(*tensors((3, 3, 13, 14), (80, 3, 3, 7), dtype=dtype), padding=(1, 3))
    assert any(constants.get("TRANSPOSED") for constants in launches)


@pytest.mark.parametrize("memory_format", FORMATS)
def test_many_pixels_of_few_channels_take_the_tallest_tile(memory_format):
    launches = []
    with tiles_for(Target("cpu", 1)), observing(lambda *launch: launches.append(launch[3])):
        check(*tensors((37, 2, 15, 15), (3, 2, 3, 3), memory_format), padding=1)
    assert [constants.get("BLOCK_M") for constants in launches].count(512) == 2


@pytest.mark.parametrize(("activation", "groups"), [(None, 2), ("silu", 1), ("tanh", 1)])
def test_first_and_second_derivatives(device, activation, groups):
    inputs = tensors((1, 2, 4, 5), (2, 2 // groups, 3, 2), device=device, dtype=torch.float64)
    inputs = [x.requires_grad_() for x in inputs]
    function = partial(ops.conv2d, stride=(2, 1), padding=1, groups=groups, activation=activation)
    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs)


def test_autocast_leaves_the_weight_gradient_unrounded(device):
    x, weight = torch.ones(257, 2, 3, 3, device=device), torch.randn(4, 2, 3, 3, device=device, requires_grad=True)
    with torch.autocast(device.type, torch.bfloat16):
        out = ops.conv2d(x, weight)
    out.sum().backward()
    assert out.dtype == torch.bfloat16
    assert torch.equal(weight.grad, torch.full_like(weight, 257))


def test_batched_gradients(device):
    inputs = tensors((1, 2, 4, 4), (2, 2, 3, 3), device=device)
    ours, theirs = (torch.autograd.functional.jacobian(f, inputs, vectorize=True) for f in (ops.conv2d, F.conv2d))
    torch.testing.assert_close(ours, theirs)


def test_numpy_integers_and_wrong_types():
    x, weight, _ = tensors((1, 2, 4, 4), (2, 2, 3, 3))
    expected = F.conv2d(x, weight, padding="same", dilation=100)
    torch.testing.assert_close(ops.conv2d(x, weight, padding="same", dilation=np.int8(100)), expected)
    for settings in ({"groups": 1.0}, {"stride": np.array([2, 1])}, {"padding": 0.5}):
        with pytest.raises(TypeError):
            ops.conv2d(x, weight, **settings)


def test_opcheck(device):
    x, weight, bias = (each.requires_grad_() for each in tensors((2, 3, 6, 6), (4, 3, 3, 3), device=device))
    grad, settings = torch.randn(2, 4, 4, 4, device=device, requires_grad=True), ([1, 1], [0] * 4, [1, 1], 1)
    operators = torch.ops.tilewright
    torch.library.opcheck(operators.conv2d, (x, weight, bias, None, *settings, "gelu", True, True))
    torch.library.opcheck(operators.conv_input_grad, (grad, weight, None, *settings, x.shape, False))
    torch.library.opcheck(operators.conv_weight_grad, (grad, x, *settings, weight.shape, False, x.dtype))
    torch.library.opcheck(operators.to_channels_last, (x,))


@pytest.mark.parametrize("memory_format", FORMATS)
def test_compiles(device, memory_format):
    inputs = tensors((2, 5, 9, 8), (4, 5, 3, 3), memory_format, device=device)
    assert_compiles(partial(ops.conv2d, stride=2, padding=1, activation="relu"), *inputs, backend="inductor")
    assert_compiles(partial(ops.conv2d, padding="same"), *inputs)


@pytest.mark.parametrize(
    ("image", "kernel", "settings", "message"),
    [
        ((5, 5), (2, 3, 3, 3), {}, "3D .unbatched. or 4D"),
        ((1, 4, 5, 5), (2, 3, 3, 3), {}, "to have 3 channels"),
        ((1, 6, 5, 5), (3, 3, 3, 3), {"groups": 2}, "groups=2"),
        ((1, 3, 2, 5), (2, 3, 3, 3), {}, "larger than"),
        ((1, 3, 0, 5), (2, 3, 1, 1), {"padding": 1}, "need a height"),
        ((1, 3, 5, 5), (2, 3, 3, 3), {"stride": 0}, "must be positive"),
        ((1, 3, 5, 5), (2, 3, 3, 3), {"padding": -1}, "not be negative"),
        ((1, 3, 5, 5), (2, 3, 3, 3), {"padding": "full"}, "'full'"),
        ((1, 3, 5, 5), (2, 3, 3, 3), {"padding": "same", "stride": 2}, "strided"),
        ((1, 3, 5, 5), (2, 3, 3, 3), {"stride": (1, 1, 1)}, "pair of ints"),
        ((1, 3, 5, 5), (2, 3, 3, 3), {"bias": torch.ones(3)}, "bias of size"),
    ],
)
def test_bad_arguments_raise_as_in_torch(image, kernel, settings, message):
    x, weight = torch.randn(image), torch.randn(kernel)
    with pytest.raises(RuntimeError):
        F.conv2d(x, weight, **settings)
    with pytest.raises(RuntimeError, match=message):
        ops.conv2d(x, weight, **settings)
