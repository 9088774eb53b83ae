import dataclasses

import pytest
import torch

from tilewright.cases.dense_voxels import DenseGrid, random_coords
from tilewright.ops.sparse import VoxelTensor, global_avg_pool

SIZE = (2, 4, 5, 6)


def voxels(device, size=SIZE, share=0.3, channels=3):
    grid = DenseGrid(random_coords(size, share).to(device), size)
    return grid.voxels(torch.randn(len(grid.coords), channels, device=device, requires_grad=True))


def assert_equal_with_gradients(found, expected, *leaves):
    grad = torch.randn_like(expected)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, leaves, grad), torch.autograd.grad(expected, leaves, grad))


@pytest.mark.parametrize("size", [SIZE, (3, 5, 4)], ids=["3D", "2D"])
@pytest.mark.parametrize("share", [0, 0.3])
def test_dense_and_coo(device, size, share):
    x = voxels(device, size, share)
    grid, coo = DenseGrid(x.coords, size), x.to_sparse_coo()
    assert x.dense().is_contiguous()
    assert_equal_with_gradients(x.dense(), grid.spread(x.features), x.features)
    assert coo.is_coalesced() and torch.equal(coo.indices(), x.dense().movedim(1, -1).to_sparse(len(size)).indices())
    assert_equal_with_gradients(VoxelTensor.from_sparse_coo(coo).dense(), x.dense(), x.features)
    with_sparse_channels = x.dense().detach().relu().movedim(1, -1).to_sparse()
    assert torch.equal(VoxelTensor.from_sparse_coo(with_sparse_channels).dense(), x.dense().relu())


def test_repeated_coo_entries_are_summed(device):
    coo = torch.sparse_coo_tensor([[0, 0], [1, 1], [2, 2]], [[1.0], [2.0]], (1, 3, 3, 1), check_invariants=True)
    x = VoxelTensor.from_sparse_coo(coo.to(device))
    assert (x.coords.tolist(), x.features.tolist()) == ([[0, 1, 2]], [[3.0]])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_attributes(device, dtype):
    coords = torch.tensor([[1, 2, 0], [0, 0, 3]], dtype=dtype, device=device)
    x = VoxelTensor(torch.ones(2, 4, device=device), coords, torch.Size([3, 4]), 2).to(torch.float16)
    torch.testing.assert_close(x.coords, coords)
    assert (x.spatial_shape, x.batch_size, x.dtype, x.device.type) == ((3, 4), 2, torch.float16, device.type)
    assert "sites=2, channels=4, spatial_shape=(3, 4)" in repr(x)
    assert x.to("meta").coords.is_meta
    assert dataclasses.replace(x, features=x.features + 1).sites is x.sites


def test_cat_aligns_rows(device):
    a = voxels(device)
    order, features = torch.randperm(len(a.features)), torch.randn_like(a.features, requires_grad=True)
    b = VoxelTensor(features, a.coords[order], a.spatial_shape, a.batch_size)
    for joined in (a.cat(b, a), VoxelTensor.cat(a, b, a), torch.cat([a, b, a], dim=1)):
        assert joined.sites is a.sites
        expected = torch.cat([a.dense(), b.dense(), a.dense()], 1)
        assert_equal_with_gradients(joined.dense(), expected, a.features, b.features)
    with pytest.raises(RuntimeError, match="same sites"):
        a.cat(voxels(device))
    with pytest.raises(ValueError, match="dim=1"):
        torch.cat([a, a])


def test_addition_takes_the_union(device):
    a, b, empty = voxels(device), voxels(device), voxels(device, share=0)
    assert_equal_with_gradients((a + b).dense(), a.dense() + b.dense(), a.features, b.features)
    assert len((a + b).features) == (a.dense() + b.dense())[:, 0].count_nonzero()
    assert (a + a).sites is (a + empty).sites is torch.add(empty, a).sites is a.sites
    assert torch.equal((empty + a).features, a.features)
    with pytest.raises(RuntimeError, match="channels differ"):
        a + voxels(device, channels=1)
    with pytest.raises(RuntimeError, match="spatial_shape"):
        a + voxels(device, (2, 4, 6, 5))


@pytest.mark.parametrize(
    ("coords", "shape", "batch_size", "error", "message"),
    [
        ([[0, 1, 2], [0, 3, 0]], (3, 4), 1, IndexError, r"coords\[1\] is \[0, 3, 0\].*out of range"),
        ([[0, 1, -1], [0, 2, 0]], (3, 4), 1, IndexError, r"coords\[0\]"),
        ([[0, 1, 2], [1, 2, 0]], (3, 4), 1, IndexError, "batch_size 1"),
        ([[0, 1, 2], [0, 0, 2**32]], (3, 4), 1, IndexError, "out of range"),
        ([[0, 1, 2], [0, 1, 2]], (3, 4), 1, ValueError, r"coords\[0\] and coords\[1\] are both \[0, 1, 2\]"),
        ([[0, 1, 2], [0, 2, 0]], (3, 4, 5), 1, ValueError, r"\[sites, 4\]"),
        ([[0, 1, 2]], (3, 4), 1, ValueError, "a row for each site"),
        ([[0, 1, 2.0], [0, 2, 0]], (3, 4), 1, TypeError, "int32 or int64"),
        ([[0, 1], [0, 2]], (3,), 1, ValueError, "2 or 3 positive sizes"),
        ([[0, 1, 2], [0, 2, 0]], (3, 4.5), 1, TypeError, "sequence of ints"),
        ([[0, 1, 2], [0, 2, 0]], (3, 2**31), 1, ValueError, "too large"),
        ([[0, 0, 1, 2], [0, 0, 2, 0]], (2**20,) * 3, 8, ValueError, "too large"),
    ],
)
def test_bad_arguments(device, coords, shape, batch_size, error, message):
    with pytest.raises(error, match=message):
        VoxelTensor(torch.ones(2, 3, device=device), torch.tensor(coords, device=device), shape, batch_size)


def test_a_dense_layer_is_told_what_to_use():
    x = VoxelTensor(torch.ones(1, 2), torch.zeros(1, 3, dtype=torch.int32), (1, 1), 1)
    with pytest.raises(AttributeError, match=r"no attribute 'dim'\. Use the layers of tw\.nn\.sparse"):
        torch.nn.BatchNorm1d(2)(x)


def test_features_are_checked_again_where_they_are_used(device):
    x = voxels(device)
    with pytest.raises(TypeError, match="expected a VoxelTensor"):
        global_avg_pool(x.features)
    x.features = x.features[1:]
    with pytest.raises(ValueError, match="a row for each site"):
        global_avg_pool(x)
