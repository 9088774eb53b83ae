import pytest
import torch

from tests.compare import DTYPES, assert_matches_torch
from tilewright.cases.dense_voxels import DenseGrid, random_coords
from tilewright.ops import sparse

SIZE = (2, 6, 7, 8)


def sample(device, share=0.3, channels=5, dtype=torch.float32):
    grid = DenseGrid(random_coords(SIZE, share).to(device), SIZE)
    return grid, torch.randn(len(grid.coords), channels, dtype=dtype, device=device)


def assert_max_pool(grid, features, *settings, **options):
    def ours(x):
        return sparse.max_pool3d(grid.voxels(x), *settings).features

    assert_matches_torch(ours, lambda x: grid.max_pool(x, *settings), features, **options)


@pytest.mark.parametrize(
    "settings", [((2, 2, 2), 2, 0, 1), ((3, 3, 3), 2, 1, 1), ((2, 3, 1), (1, 2, 3), 1, (2, 1, 1))], ids=str
)
@pytest.mark.parametrize("share", [0.05, 0.8])
def test_max_pool(device, settings, share):
    assert_max_pool(*sample(device, share), *settings)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_max_pool_dtypes_and_wide_rows(device, dtype):
    assert_max_pool(*sample(device, channels=70, dtype=dtype), (2, 2, 2), 2, 0, 1)


def test_ties_nan_and_negative_values_go_as_in_torch(device):
    grid, features = sample(device, 0.7)
    features = -torch.randint_like(features, 1, 3).masked_fill(features > 1.5, torch.nan)
    assert_max_pool(grid, features.T.contiguous().T, (3, 3, 3), 2, 1, 1)


def test_minus_infinity_is_a_value(device):
    features = torch.full((1, 5), -torch.inf, device=device, requires_grad=True)
    out = sparse.max_pool3d(sparse.VoxelTensor(features, torch.tensor([[0, 1, 1, 3]], device=device), (4, 4, 4), 1), 2)
    assert out.coords.tolist() == [[0, 0, 0, 1]] and torch.equal(out.features, features)
    out.features.sum().backward()
    assert features.grad.tolist() == [[1.0] * 5]


def test_max_pool_has_no_second_derivative(device):
    grid, features = sample(device)
    out = sparse.max_pool3d(grid.voxels(features.requires_grad_()), 2).features
    (grad,) = torch.autograd.grad(out.square().sum(), features, create_graph=True)
    with pytest.raises(NotImplementedError, match="no derivative"):
        grad.sum().backward()


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_global_average_with_an_empty_sample(device, dtype):
    grid, features = sample(device, 0.9, dtype=dtype)
    grid = DenseGrid(grid.coords * grid.coords.new_tensor([2, 1, 1, 1]), (3, *SIZE[1:]))
    assert_matches_torch(lambda x: sparse.global_avg_pool(grid.voxels(x)), grid.global_avg_pool, features)


def test_no_sites(device):
    grid, features = sample(device, 0)
    out = sparse.global_avg_pool(sparse.max_pool3d(grid.voxels(features.requires_grad_()), 2))
    assert out.tolist() == [[0.0] * 5] * 2
    out.sum().backward()
    assert features.grad.shape == (0, 5)
