import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.compare import DTYPES, assert_matches_torch
from tilewright import ops

NAMES = ["max_pool1d", "max_pool3d", "avg_pool1d", "avg_pool3d"]


def twins(name, **settings):
    """On a CPU, PyTorch's `avg_pool3d` has no 16-bit types."""
    theirs = partial(getattr(F, name), **settings)
    return partial(getattr(ops, name), **settings), lambda x: theirs(x.float() if x.itemsize == 2 else x).to(x.dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_dtypes_and_formats(device, name, dtype, channels_last):
    x = torch.randn(2, 35, *(5, 6, 7)[: int(name[-2])]).to(device, dtype)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x
    assert_matches_torch(*twins(name, kernel_size=3, stride=2, padding=1), x)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", NAMES)
def test_random_geometries(device, name, seed):
    pick, axes = random.Random(f"{name}{seed}").randint, int(name[-2])
    kernel, stride, dilation = ([pick(1, 3) for _ in range(axes)] for _ in range(3))
    settings = {"stride": stride, "padding": [pick(0, taps // 2) for taps in kernel], "ceil_mode": seed % 2 == 1}
    settings |= {"dilation": dilation} if "max" in name else {"count_include_pad": seed < 2}
    x = torch.randn(*(2, 3)[seed % 2 :], *(pick(7, 10) for _ in range(axes)), dtype=torch.float64, device=device)
    assert_matches_torch(*twins(name, kernel_size=kernel, **settings), x)


@pytest.mark.parametrize("name", NAMES[:2])
def test_indices_of_ties_and_nan(device, name):
    x = torch.randint(3, (2, 3, *(6, 5, 7)[: int(name[-2])]), device=device).float()
    x.view(-1)[::11] = torch.nan
    found, expected = (getattr(library, name)(x, 3, 2, 1, return_indices=True) for library in (ops, F))
    torch.testing.assert_close(found, expected, equal_nan=True, rtol=0, atol=0)


@pytest.mark.parametrize("name", NAMES[1::2])
def test_autocast_gives_torchs_dtype(device, name):
    x = torch.randn(1, 2, 4, 4, 4, dtype=torch.bfloat16, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(getattr(ops, name)(x, 2), getattr(F, name)(x, 2))


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_a_channels_last_input_gives_torchs_strides(device, name, requires_grad):
    x = torch.randn(2, *(4, 6, 8)[: int(name[-2])], 3, device=device).movedim(-1, 1).requires_grad_(requires_grad)
    assert getattr(ops, name)(x, 2).stride() == getattr(F, name)(x, 2).stride()
