import math
from collections import defaultdict

import pytest
import torch

from tilewright.ops.sparse import voxelize

UNIT_CUBE = (0, 0, 0, 1, 1, 1)


def by_dictionary(clouds, sizes, origin, shape):
    """The rows of the joined clouds that fall into each (batch, z, y, x)."""
    voxels, rows = defaultdict(list), ((b, point) for b, cloud in enumerate(clouds) for point in cloud.tolist())
    for row, (batch, point) in enumerate(rows):
        cell = [math.floor((point[axis] - origin[axis]) / sizes[axis]) for axis in (2, 1, 0)]
        if all(0 <= place < side for place, side in zip(cell, shape, strict=True)):
            voxels[batch, *cell].append(row)
    return dict(sorted(voxels.items()))


@pytest.mark.parametrize(
    ("point_range", "origin", "shape"),
    [((-1, -0.5, -2, 1, 1, 0.7), (-1, -0.5, -2), (3, 6, 4)), (None, (-2, -2, -2), (4, 16, 8))],
    ids=["range", "bounding box"],
)
def test_voxels_are_the_means_of_their_points(device, point_range, origin, shape):
    clouds = [(4 * torch.rand(count, 5, device=device) - 2).requires_grad_() for count in (400, 0, 150)]
    x, point_to_voxel = voxelize(clouds, (0.5, 0.25, 1), point_range)
    expected, points = by_dictionary(clouds, (0.5, 0.25, 1), origin, shape), torch.cat(clouds)
    if point_range is not None:
        inside = {cell: [row for row in rows if points[row, 2] < 0.7] for cell, rows in expected.items()}
        expected = {cell: rows for cell, rows in inside.items() if rows}
    assert (x.batch_size, x.spatial_shape, x.coords.tolist()) == (3, shape, [list(cell) for cell in expected])
    voxel_of = {row: voxel for voxel, rows in enumerate(expected.values()) for row in rows}
    assert point_to_voxel.tolist() == [voxel_of.get(row, -1) for row in range(len(points))]
    means, grad = torch.stack([points[rows].mean(0) for rows in expected.values()]), torch.randn_like(x.features)
    torch.testing.assert_close(x.features, means)
    torch.testing.assert_close(torch.autograd.grad(x.features, clouds, grad), torch.autograd.grad(means, clouds, grad))


def test_the_lower_end_is_inside_and_the_upper_is_not(device):
    below = torch.tensor(0.7).nextafter(torch.tensor(0.0)).item()
    cloud = torch.tensor([[-0.1, 0, 0], [0.7, 0, 0], [below, 0, 0], [-0.1001, 0, 0]], device=device)
    x, point_to_voxel = voxelize([cloud], 0.1, (-0.1, 0, 0, 0.7, 0.3, 1.1))
    assert (x.spatial_shape, x.coords[:, 3].tolist(), point_to_voxel.tolist()) == ((11, 3, 8), [0, 7], [0, -1, 1, -1])


@pytest.mark.parametrize("point_range", [None, UNIT_CUBE], ids=str)
def test_points_that_are_not_finite_are_dropped(device, point_range):
    cloud = torch.tensor([[torch.nan, 0, 0], [0.5, 0.5, 0.5], [0, -torch.inf, 0], [0, 0, torch.inf]], device=device)
    x, point_to_voxel = voxelize(cloud[None], 0.25, point_range)
    assert (x.features.tolist(), point_to_voxel.tolist()) == ([[0.5] * 3], [-1, 0, -1, -1])


@pytest.mark.parametrize("point_range", [None, UNIT_CUBE], ids=str)
@pytest.mark.parametrize("count", [0, 2])
def test_no_points_are_left(device, point_range, count):
    x, point_to_voxel = voxelize(torch.full((2, count, 4), torch.nan, device=device), 0.5, point_range)
    assert (x.features.shape, x.batch_size, point_to_voxel.tolist()) == ((0, 4), 2, [-1] * 2 * count)
    assert not x.dense().any()


def test_far_points_cost_no_memory(device):
    x, _ = voxelize([torch.tensor([[-5e5] * 3, [5e5] * 3], device=device)], 1)
    assert x.coords.tolist() == [[0] * 4, [0, *[10**6] * 3]]


@pytest.mark.parametrize(
    ("clouds", "size", "point_range", "error", "message"),
    [
        (torch.zeros(5, 3), 1, None, ValueError, r"\[cloud\]"),
        ([], 1, None, ValueError, "at least one cloud"),
        ([torch.zeros(5, 2)], 1, None, ValueError, r"cloud 0 has the size \[5, 2\]"),
        ([torch.zeros(5, 3), torch.zeros(5, 4)], 1, None, ValueError, "cloud 1"),
        ([torch.zeros(5, 3).numpy()], 1, None, TypeError, "must be a Tensor"),
        ([torch.zeros(5, 3)], 0, None, ValueError, "must be positive"),
        ([torch.zeros(5, 3)], (1, 1), None, ValueError, "1 or 3 finite numbers"),
        ([torch.zeros(5, 3)], 1, (0, 0, 0, 1, 1, math.inf), ValueError, "6 finite numbers"),
        ([torch.zeros(5, 3)], 1, (0, 1, 0, 1, 0, 1), ValueError, "three lower ends"),
        ([torch.zeros(5, 3)], 1e-9, UNIT_CUBE, ValueError, "too large"),
        ([torch.eye(3) * 1e30], 1, None, ValueError, "too large"),
    ],
)
def test_bad_arguments(clouds, size, point_range, error, message):
    with pytest.raises(error, match=message):
        voxelize(clouds, size, point_range)
