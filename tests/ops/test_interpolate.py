import itertools
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.compare import DTYPES, assert_matches_torch
from tilewright.ops import interpolate
from tilewright.runtime.settings import tiles_for
from tilewright.runtime.targets import GPU_TARGETS


def check(x, **settings):
    assert_matches_torch(partial(interpolate, **settings), partial(F.interpolate, **settings), x)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_dtypes_and_formats(device, mode, dtype, layout):
    x = torch.randn(2, 35, 9, 13).to(device, dtype, memory_format=layout)
    check(x, scale_factor=2, mode=mode)
    assert interpolate(x, 5, mode=mode).is_contiguous(memory_format=layout)


def random_sizes(choose, axes):
    """PyTorch's own kernels disagree on factors that round to the same size, or to twice it, and are not 1 or 2."""
    if choose([False, True]):
        return {"size": [choose([1, 2, 7, 16, 45]) for _ in range(axes)]}
    return {
        "scale_factor": [choose([1.0, 1.7, 2.0, 3.3]) for _ in range(axes)],
        "recompute_scale_factor": choose([None, True]),
    }


@pytest.mark.parametrize("seed", range(3))
def test_random_linear_geometries(device, seed):
    choose = random.Random(seed).choice
    for _ in range(25):
        x = torch.randn(2, 3, *(choose([1, 2, 7, 12]) for _ in range(seed + 1)), dtype=torch.float64, device=device)
        mode = ["linear", "bilinear", "trilinear"][seed]
        check(x, mode=mode, align_corners=choose([False, True]), **random_sizes(choose, seed + 1))


@pytest.mark.parametrize("align_corners", [False, True])
def test_the_gradient_misses_no_output_at_any_ratio(device, align_corners):
    for inputs, outputs in itertools.product([2, 3, 7, 50], [*range(2, 70), 1000]):
        x = torch.randn(2, 3, inputs, dtype=torch.float64, device=device)
        check(x, size=outputs, mode="linear", align_corners=align_corners)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_the_nearest_input_is_torchs_and_gets_the_gradient(device, mode):
    choose = random.Random(0).choice
    for _ in range(150):
        axes = choose([1, 2, 3])
        shape, settings = (1, 1, *(choose([1, 3, 7, 14, 26]) for _ in range(axes))), random_sizes(choose, axes)
        x = torch.arange(torch.Size(shape).numel(), device=device).float().view(shape).requires_grad_()
        out = interpolate(x, mode=mode, **settings)
        assert torch.equal(out, F.interpolate(x, mode=mode, **settings)), (shape, settings)
        uses = out.long().flatten().bincount(minlength=x.numel())
        assert torch.equal(torch.autograd.grad(out.sum(), x)[0].flatten(), uses.float())


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize(
    ("shape", "factor"),
    [
        ((1, 5), 1.1),
        ((1, 5, 7), (1.1, 2.0)),
        ((1, 9, 9), 2.1),
        ((1, 70, 70), 1.01),
        ((4, 40, 40), 2.02),
        ((4, 3, 4, 5), 2.1),
    ],
)
def test_a_factor_that_keeps_or_doubles_a_size(device, mode, shape, factor):
    x = torch.randn(2, *shape[1:], shape[0], device=device).movedim(-1, 1)
    assert torch.equal(*(resize(x, scale_factor=factor, mode=mode) for resize in (interpolate, F.interpolate)))


def test_an_infinity_stays_near_its_place(device):
    x = torch.randn(1, 2, 9, 9, device=device)
    x[0, 0, 4, 4] = torch.inf
    for mode in ("nearest", "bilinear"):
        check(x, scale_factor=2, mode=mode)


def test_a_gpus_tiles_strides_and_an_empty_batch(device):
    x = torch.randn(2, 5, 9, 14, device=device)
    with tiles_for(GPU_TARGETS["sm_90"]):
        for each in (x[:, 1:, ::2].mT, x[:0], x.contiguous(memory_format=torch.channels_last)):
            check(each, size=(4, 20), mode="bilinear")


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({}, ValueError),
        ({"size": 2, "scale_factor": 2}, ValueError),
        ({"size": (2, 2, 2)}, ValueError),
        ({"size": (2.0, 2.0)}, TypeError),
        ({"size": 2, "recompute_scale_factor": True}, ValueError),
        ({"size": 2, "align_corners": False}, ValueError),
        ({"size": 2, "antialias": True}, ValueError),
        ({"size": 0}, RuntimeError),
        ({"scale_factor": 0.1}, RuntimeError),
        ({"size": 2, "mode": "linear"}, NotImplementedError),
        ({"size": 2, "mode": "smooth"}, NotImplementedError),
    ],
    ids=str,
)
def test_errors_are_torchs(settings, error):
    for function in (F.interpolate, interpolate):
        with pytest.raises(error):
            function(torch.ones(1, 2, 3, 3), **settings)


@pytest.mark.parametrize("settings", [{"mode": "bicubic"}, {"mode": "area"}, {"mode": "bilinear", "antialias": True}])
def test_what_has_no_kernel_is_refused(settings):
    with pytest.raises(NotImplementedError, match="interpolate"):
        interpolate(torch.ones(1, 2, 3, 3), 2, **settings)
