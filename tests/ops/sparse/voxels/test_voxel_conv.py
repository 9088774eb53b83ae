import random
from functools import partial

import pytest
import torch
import triton.language as tl

import tilewright as tw
from tests.compare import DTYPES, TORCH_ACTIVATIONS, assert_as_accurate, assert_matches_torch
from tilewright.cases.dense_voxels import DenseGrid, random_coords
from tilewright.kernels.sparse.voxels import conv as kernels
from tilewright.ops import sparse

HALVING = (2, 1, 1)


def random_grid(device, size=(2, 5, 6, 7), share=0.3):
    return DenseGrid(random_coords(size, share).to(device), size)


def tensors(grid, kernel=(3, 3, 3), channels=(5, 7), dtype=torch.float32):
    shapes = [(len(grid.coords), channels[0]), (channels[1], *kernel, channels[0]), (channels[1],)]
    return [torch.randn(shape, dtype=dtype, device=grid.coords.device) for shape in shapes]


def features_of(function, grid, *settings, **options):
    return lambda x, weight, bias=None: function(grid.voxels(x), weight, bias, *settings, **options).features


def assert_same_sites(x, grid):
    assert (x.batch_size, *x.spatial_shape) == tuple(grid.size)
    assert torch.equal(x.coords, grid.coords)


def random_geometry(seed, dims, device):
    """A grid that holds the window, and its kernel, stride, padding and dilation."""
    pick = random.Random(seed)
    kernel, *settings = ([pick.randint(*ends) for _ in range(dims)] for ends in ((1, 4), (1, 3), (0, 2), (1, 2)))
    size = (pick.randint(1, 3), *(pick.randint(7, 10) for _ in range(dims)))
    return random_grid(device, size, pick.choice([0.03, 0.2, 0.9])), kernel, settings


@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize("seed", range(6))
def test_submanifold(device, seed, dims):
    grid, kernel, (_, _, dilation) = random_geometry(seed, dims, device)
    conv = sparse.subm_conv2d if dims == 2 else sparse.subm_conv3d
    inputs = tensors(grid, [taps | 1 for taps in kernel], dtype=torch.float64)
    assert_matches_torch(features_of(conv, grid, dilation), partial(grid.subm_conv, dilation=dilation), *inputs)
    assert_same_sites(conv(grid.voxels(inputs[0]), *inputs[1:]), grid)


@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize("seed", range(10))
def test_strided(device, seed, dims):
    grid, kernel, settings = random_geometry(seed, dims, device)
    conv, inputs = sparse.conv2d if dims == 2 else sparse.conv3d, tensors(grid, kernel, dtype=torch.float64)
    assert_matches_torch(features_of(conv, grid, *settings), lambda *args: grid.conv(*args, *settings), *inputs)
    assert_same_sites(conv(grid.voxels(inputs[0]), *inputs[1:], *settings), grid.after(kernel, *settings))


@pytest.mark.parametrize("seed", range(10))
def test_inverse(device, seed):
    grid, kernel, settings = random_geometry(seed, 3, device)
    x, *parameters = tensors(grid, kernel, dtype=torch.float64)
    coarse = sparse.conv3d(grid.voxels(x), *parameters, *settings)

    def inverse(features, weight, bias):
        out = sparse.inverse_conv3d(coarse.replace_feature(features), weight, bias)
        assert_same_sites(out, grid)
        return out.features

    inputs = tensors(grid.after(kernel, *settings), kernel, dtype=torch.float64)
    assert_matches_torch(inverse, lambda *args: grid.inverse_conv(*args, *settings), *inputs)


@pytest.mark.parametrize("dtype", DTYPES[:3])
def test_dtypes(device, dtype):
    grid = random_grid(device)
    assert_matches_torch(features_of(sparse.subm_conv3d, grid), grid.subm_conv, *tensors(grid, dtype=dtype))


def test_many_tiles_and_splits_with_64_bit_offsets(device, monkeypatch):
    monkeypatch.setattr(kernels, "index_type", lambda *_: tl.int64)
    grid = random_grid(device, (1, 4, 12, 13), 0.9)
    with kernels.sparse_weight_grad.pinned(splits=3):
        inputs = tensors(grid, (1, 3, 1), (133, 130), torch.float64)
        assert_matches_torch(features_of(sparse.subm_conv3d, grid), grid.subm_conv, *inputs)


def test_enough_sites_for_the_padded_sort(device):
    grid = random_grid(device, (1, 130, 130), 0.5)
    inputs = tensors(grid, (3, 3), dtype=torch.float64)
    assert_matches_torch(features_of(sparse.subm_conv2d, grid), grid.subm_conv, *inputs)


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_fused_activation(device, activation):
    grid = random_grid(device)
    ours = features_of(sparse.subm_conv3d, grid, activation=activation)
    inputs = tensors(grid, dtype=torch.float64)
    assert_matches_torch(ours, lambda *args: TORCH_ACTIVATIONS[activation](grid.subm_conv(*args)), *inputs)


def test_any_strides(device):
    grid = random_grid(device)
    x, weight, bias = tensors(grid, dtype=torch.float64)
    inputs = x.T.contiguous().T, weight.contiguous(memory_format=torch.channels_last_3d), bias[:1].expand(7)
    for grad in (x.new_ones(()).expand(len(x), 7), torch.randn(len(x), 14).to(x)[:, ::2]):
        assert_matches_torch(features_of(sparse.subm_conv3d, grid), grid.subm_conv, *inputs, grad=grad)


def test_second_derivatives(device):
    grid = random_grid(device, (1, 3, 4, 4))
    inputs = [each.requires_grad_() for each in tensors(grid, (3, 1, 3), (2, 3), torch.float64)]
    for conv in (features_of(sparse.subm_conv3d, grid, activation="gelu"), features_of(sparse.conv3d, grid, *HALVING)):
        assert torch.autograd.gradgradcheck(conv, inputs, fast_mode=True)


@pytest.mark.parametrize("kernels", [(2, 3), (3, 2)])
def test_different_convs_of_one_tensor_share_no_table(device, kernels):
    grid = random_grid(device)
    x = grid.voxels(tensors(grid, dtype=torch.float64)[0])
    for taps in kernels:
        _, weight, bias = tensors(grid, (taps,) * 3, dtype=torch.float64)
        for settings in ((2, 0, 1), (2, 1, 1), (1, 1, 1), (2, 1, 2)):
            found = sparse.conv3d(x, weight, bias, *settings).features
            torch.testing.assert_close(found, grid.conv(x.features, weight, bias, *settings))
    _, weight, bias = tensors(grid, dtype=torch.float64)
    for dilation in (1, 2):
        found = sparse.subm_conv3d(x, weight, bias, dilation).features
        torch.testing.assert_close(found, grid.subm_conv(x.features, weight, bias, dilation))


def test_no_sites(device):
    grid = random_grid(device, share=0)
    x, weight, bias = (each.requires_grad_() for each in tensors(grid, channels=(5, 5)))
    out = sparse.conv3d(sparse.subm_conv3d(grid.voxels(x), weight, bias), weight, bias, *HALVING)
    assert (out.features.shape, out.spatial_shape) == ((0, 5), (3, 3, 4))
    sparse.inverse_conv3d(out, weight, bias).features.sum().backward()
    assert x.grad.shape == (0, 5)
    assert torch.equal(weight.grad, torch.zeros_like(weight)) and torch.equal(bias.grad, torch.zeros_like(bias))


def test_sites_that_no_window_holds(device):
    grid = DenseGrid(torch.tensor([[0, 1, 1, 1]], device=device), (1, 4, 4, 4))
    x, weight, bias = (each.requires_grad_() for each in tensors(grid, (1, 1, 1), (5, 5)))
    coarse = sparse.conv3d(grid.voxels(x), weight, bias, 2)
    out = sparse.inverse_conv3d(coarse, weight, bias).features
    assert len(coarse.features) == 0 and torch.equal(out, bias[None])
    out.sum().backward()
    assert not x.grad.any() and not weight.grad.any()


def test_nan_reaches_only_its_neighbours(device):
    grid = random_grid(device)
    x, weight, bias = tensors(grid)
    x[0, 0] = torch.nan
    near = (grid.coords[:, 0] == grid.coords[0, 0]) & ((grid.coords - grid.coords[0]).abs().amax(1) <= 1)
    assert torch.equal(sparse.subm_conv3d(grid.voxels(x), weight, bias).features.isnan().any(1), near)


def test_a_huge_grid_equals_a_small_one(device):
    grid, side = random_grid(device, (2, 6, 6, 6)), 2**20
    x, weight, bias = tensors(grid, channels=(5, 5))
    shift = grid.coords.new_tensor([5, side - 6, side - 6, side - 6])
    huge = sparse.VoxelTensor(x, grid.coords + shift, (side,) * 3, 7)
    far, near = (
        sparse.conv3d(sparse.subm_conv3d(v, weight, bias), weight, bias, *HALVING) for v in (huge, grid.voxels(x))
    )
    assert torch.equal(far.coords, near.coords + shift.new_tensor([5, *[side // 2 - 3] * 3]))
    assert torch.equal(far.features, near.features)
    with pytest.raises(ValueError, match="too large"):
        sparse.conv3d(huge, weight, bias, 1, side)


class TestWhichLayerIsUndone:
    @pytest.fixture
    def levels(self, device):
        grid = random_grid(device, (1, 9, 9, 9), 0.05)
        x, self.weight, self.bias = tensors(grid, channels=(5, 5))
        fine = grid.voxels(x)
        middle = sparse.conv3d(fine, self.weight, self.bias, *HALVING, indice_key="first")
        return fine, middle, sparse.conv3d(middle, self.weight, self.bias, *HALVING)

    def undo(self, x, key=None):
        return sparse.inverse_conv3d(x, self.weight, self.bias, indice_key=key)

    def test_the_latest_that_is_left(self, levels):
        fine, middle, coarse = levels
        up = self.undo(sparse.subm_conv3d(coarse, self.weight, self.bias))
        assert up.sites is middle.sites and self.undo(middle + up).sites is fine.sites
        with pytest.raises(RuntimeError, match="no strided convolution that is not yet undone"):
            self.undo(self.undo(up))

    def test_a_pooling(self, levels):
        assert self.undo(sparse.max_pool3d(levels[1], 3, 2, 1)).sites is levels[1].sites

    def test_stride_1_only_by_its_key(self, levels):
        fine, middle, _ = levels
        grown = sparse.conv3d(middle, self.weight, self.bias, 1, 1, indice_key="grow")
        assert len(grown.features) > len(middle.features) and self.undo(grown, "grow").sites is middle.sites
        grid = DenseGrid(fine.coords, (1, 9, 9, 9))
        read = grid.after((3, 3, 3), *HALVING).gather(grown.dense())
        expected = grid.inverse_conv(read, self.weight, self.bias, *HALVING)
        torch.testing.assert_close(self.undo(grown).features, expected, rtol=1e-4, atol=1e-2)
        assert torch.equal(self.undo(grown, "first").features, self.undo(grown).features)

    def test_errors(self, levels):
        with pytest.raises(RuntimeError, match=r"indice_key='other'.*\['first'\]"):
            self.undo(levels[2], "other")
        with pytest.raises(RuntimeError, match="Undo the later layers first"):
            self.undo(levels[2], "first")
        with pytest.raises(RuntimeError, match=r"the kernel is \[2, 3, 3\]"):
            sparse.inverse_conv3d(levels[2], self.weight[:, :2])


def test_autocast_keeps_the_weight_gradient_in_float32(device):
    grid = random_grid(device)
    x, weight, bias = (each.bfloat16().float().requires_grad_() for each in tensors(grid))
    with torch.autocast(device.type, torch.bfloat16):
        out = sparse.subm_conv3d(grid.voxels(x), weight, bias).features
    assert out.dtype == torch.bfloat16
    grad = torch.randn_like(out)
    theirs, exact = (grid.subm_conv(x.to(dtype), weight.to(dtype)) for dtype in (torch.float32, torch.float64))
    assert_as_accurate(*(torch.autograd.grad(each, weight, grad.to(each))[0] for each in (out, theirs, exact)))


def test_mixed_precision_adds_gradients_in_float32(device):
    grid = random_grid(device)
    x, weight, bias = tensors(grid)

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(weight)

        def forward(self, x):
            return sparse.subm_conv3d(x, self.weight, bias)

    model = tw.nn.MixedPrecision(Layer())
    model(grid.voxels(x)).features.sum().backward()
    once = model.weight.grad.clone()
    model(grid.voxels(x)).features.sum().backward()
    assert once.dtype == torch.float32 and torch.equal(model.weight.grad, 2 * once)


def test_opcheck(device):
    grid = random_grid(device)
    x, weight, bias = (each.requires_grad_() for each in tensors(grid, (27,), dtype=torch.float64))
    sites = grid.voxels(x).sites
    sparse.subm_conv3d(sparse.VoxelTensor(x, sites=sites), weight.unflatten(1, (3, 3, 3)), bias)
    wiring = next(iter(sites._submanifold.values())).wiring(True)
    operators, grad = torch.ops.tilewright, torch.randn(len(x), 7).to(x).requires_grad_()
    torch.library.opcheck(operators.sparse_conv, (x, weight, bias, None, *wiring, "gelu", True))
    torch.library.opcheck(operators.sparse_conv_weight_grad, (grad, x, *wiring, x.dtype))


@pytest.mark.parametrize(
    ("conv", "weight", "options", "error", "message"),
    [
        (sparse.subm_conv3d, (7, 3, 2, 3, 5), {}, RuntimeError, "must be odd"),
        (sparse.subm_conv3d, (7, 5, 3, 3, 3), {}, RuntimeError, r"\[out_channels, kD, kH, kW, 5\]"),
        (sparse.subm_conv3d, (7, 3, 3, 5), {}, RuntimeError, "expected a weight"),
        (sparse.subm_conv2d, (7, 3, 3, 5), {}, RuntimeError, "expected a 2D grid"),
        (sparse.subm_conv3d, (7, 3, 3, 3, 5), {"dilation": 0}, RuntimeError, "dilation must be"),
        (sparse.subm_conv3d, (7, 3, 3, 3, 5), {"activation": "step"}, ValueError, "unknown activation"),
        (sparse.conv3d, (7, 6, 3, 3, 5), {}, RuntimeError, "larger than the grid"),
        (sparse.conv3d, (7, 0, 3, 3, 5), {}, RuntimeError, "the kernel size must be"),
        (sparse.conv3d, (7, 3, 3, 3, 5), {"stride": (2, 2)}, RuntimeError, "stride must be 1 or 3 ints"),
        (sparse.conv3d, (7, 3, 3, 3, 5), {"padding": -1}, RuntimeError, "padding must be"),
        (sparse.conv3d, (7, 3, 3, 3, 5), {"padding": "same"}, TypeError, "padding must be an int"),
        (sparse.conv3d, (6, 3, 3, 3, 5), {}, RuntimeError, r"bias of size \[6\]"),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_bad_arguments(device, conv, weight, options, error, message):
    grid = random_grid(device)
    x, _, bias = tensors(grid)
    with pytest.raises(error, match=message):
        conv(grid.voxels(x), x.new_zeros(weight), bias, **options)
