import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.compare import DTYPES, TORCH_ACTIVATIONS, assert_matches_torch
from tilewright import nn, ops
from tilewright.runtime.settings import tiles_for
from tilewright.runtime.targets import GPU_TARGETS


def check(name, *inputs, **settings):
    assert_matches_torch(partial(getattr(ops, name), **settings), partial(getattr(F, name), **settings), *inputs)


def layer(name, device, image, outputs, kernel, groups=1, dtype=torch.float32, channels_last=False):
    sides = (image[1], outputs // groups) if "transpose" in name else (outputs, image[1] // groups)
    x, weight, bias = (torch.randn(shape).to(device, dtype) for shape in (image, (*sides, *kernel), (outputs,)))
    if channels_last:
        x, weight = (each.movedim(1, -1).contiguous().movedim(-1, 1) for each in (x, weight))
    return x, weight, bias


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", ["conv3d", "conv_transpose3d"])
def test_dtypes_and_formats(device, name, dtype, channels_last):
    inputs = layer(name, device, (2, 20, 4, 5, 6), 18, (3, 3, 3), dtype=dtype, channels_last=channels_last)
    check(name, *inputs, padding=1)
    layout = torch.channels_last_3d if channels_last else torch.contiguous_format
    assert getattr(ops, name)(*inputs).is_contiguous(memory_format=layout)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"])
def test_random_geometries(device, name, seed):
    pick, axes = random.Random(f"{name}{seed}").randint, int(name[-2])
    kernel, stride, dilation, padding = ([pick(low, 3) for _ in range(axes)] for low in (1, 1, 1, 0))
    groups, depth, width = [(1, 3, 5), (2, 3, 2), (6, 1, 1), (1, 1, 8)][seed]
    settings = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    if "transpose" in name:
        settings["output_padding"] = [pick(0, max(step, gap) - 1) for step, gap in zip(stride, dilation, strict=True)]
    image = (2, groups * depth, *(pick(7, 9) for _ in range(axes)))
    check(name, *layer(name, device, image, groups * width, kernel, groups, torch.float64), **settings)


@pytest.mark.parametrize(
    ("name", "image", "outputs", "groups"),
    [("conv3d", (2, 20, 3, 5, 9), 20, 20), ("conv3d", (2, 16, 3, 5, 9), 16, 4), ("conv3d", (2, 1, 3, 5, 9), 16, 1)],
    ids=["depthwise", "narrow groups", "one channel"],
)
def test_strips(device, name, image, outputs, groups):
    check(name, *layer(name, device, image, outputs, (3, 3, 3), groups, channels_last=True), padding=1, groups=groups)


@pytest.mark.parametrize("groups", [1, 16])
def test_a_gpus_tiles(device, groups):
    with tiles_for(GPU_TARGETS["sm_90"]):
        for name in ("conv3d", "conv_transpose3d"):
            inputs = layer(name, device, (2, 16, 5, 4, 6), 16, (3, 2, 3), groups, torch.float64)
            check(name, *inputs, stride=(2, 1, 1), padding=1, groups=groups)


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_the_activation_and_the_bias_reach_pixels_that_no_tap_does(device, activation):
    assert_matches_torch(
        partial(ops.conv_transpose2d, stride=3, output_padding=2, activation=activation),
        lambda *inputs: TORCH_ACTIVATIONS[activation](F.conv_transpose2d(*inputs, stride=3, output_padding=2)),
        *layer("transpose", device, (2, 3, 4, 5), 4, (2, 2)),
    )


@pytest.mark.parametrize("name", ["conv3d", "conv_transpose3d"])
def test_second_derivatives(device, name):
    inputs = [x.requires_grad_() for x in layer(name, device, (1, 2, 3, 2, 3), 2, (2, 2, 2), dtype=torch.float64)]
    function = partial(getattr(ops, name), stride=(2, 1, 1), activation="silu")
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("name", ["conv3d", "conv_transpose3d"])
def test_unbatched_empty_and_sliced_inputs(device, name):
    x, weight, bias = layer(name, device, (2, 3, 4, 5, 6), 4, (2, 2, 2))
    for each in (x[0], x[:0], x[:, :, :, 1:4], x.transpose(2, 4)):
        check(name, each, weight, bias)


def test_autocast_leaves_the_weights_gradient_unrounded(device):
    x, weight, bias = layer("transpose", device, (2, 3, 4, 5), 4, (2, 2))
    with torch.autocast(device.type, torch.bfloat16):
        out = ops.conv_transpose2d(x, weight.requires_grad_(), bias)
    out.square().sum().backward()
    assert out.dtype == torch.bfloat16 and not torch.equal(weight.grad, weight.grad.bfloat16().float())


def test_a_layer_takes_an_output_size(device):
    ours, x = nn.ConvTranspose2d(3, 2, 3, 2, 1, device=device), torch.randn(2, 3, 4, 5, device=device)
    for size in ([8, 9], [2, 2, 7, 10]):
        torch.testing.assert_close(ours(x, size), torch.nn.ConvTranspose2d.forward(ours, x, size))
    with pytest.raises(ValueError, match=r"range from \[7, 9\] to \[8, 10\]"):
        ours(x, [9, 9])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"output_padding": 1}, "smaller than either"),
        ({"output_padding": -1}, "not be negative"),
        ({"padding": 3}, "too small"),
        ({"groups": 2}, "cannot be split"),
        ({"stride": (1, 1, 1)}, "a pair of ints"),
    ],
)
def test_errors(settings, message):
    for function in (F.conv_transpose2d, ops.conv_transpose2d):
        with pytest.raises(RuntimeError, match=message if function is ops.conv_transpose2d else None):
            function(torch.ones(1, 3, 4, 4), torch.ones(3, 2, 2, 2), **settings)
