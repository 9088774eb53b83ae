"""From point clouds to voxels."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.kernels.tiling.sizes import accumulator_dtype
from tilewright.ops.checks import check_floats
from tilewright.ops.library import between_graphs
from tilewright.ops.sparse.voxels.grid import Grid
from tilewright.ops.sparse.voxels.pooling import average_rows
from tilewright.ops.sparse.voxels.sites import Sites
from tilewright.ops.sparse.voxels.tensor import VoxelTensor

# A range that exceeds a whole number of voxels by less than this share of its length does so by rounding.
_ROUNDING = 1e-6


def voxelize(
    clouds: Sequence[Tensor] | Tensor, voxel_size: float | Sequence[float], point_range: Sequence[float] | None = None
) -> tuple[VoxelTensor, Tensor]:
    """Each occupied voxel with the mean of its points, and the voxel of each point of all clouds in turn, or -1.

    A cloud's rows are x, y, z and any other features. `voxel_size` is one size or (x, y, z). `point_range` is
    (x0, y0, z0, x1, y1, z1), and excludes its upper ends. Without it, voxels start at multiples of their size, and
    the grid is the smallest that holds all points. Points outside the range, or not at a finite position, are dropped.
    """
    clouds = _checked_clouds(clouds)
    points = torch.cat(clouds)
    lengths = [cloud.shape[0] for cloud in clouds]
    sites, point_to_voxel = _find_voxels(points.detach()[:, :3], lengths, voxel_size, point_range)
    return VoxelTensor(average_rows(points, point_to_voxel, len(sites)), sites=sites), point_to_voxel


def _checked_clouds(clouds: Sequence[Tensor] | Tensor) -> list[Tensor]:
    if isinstance(clouds, Tensor) and clouds.dim() != 3:
        raise ValueError(
            "voxelize: expected a sequence of clouds or a [batch, points, 3 + features] tensor, "
            f"but got the size {list(clouds.shape)}. Pass one cloud as [cloud]"
        )
    if not (clouds := list(clouds)):
        raise ValueError("voxelize: expected at least one cloud, which may have no points")
    check_floats("voxelize", **{f"cloud {number}": cloud for number, cloud in enumerate(clouds)})
    for number, cloud in enumerate(clouds):
        if cloud.dim() != 2 or cloud.shape[1] < 3 or cloud.shape[1] != clouds[0].shape[1]:
            raise ValueError(
                "voxelize: all clouds must be [points, 3 + features] with the same features, "
                f"but cloud {number} has the size {list(cloud.shape)}"
            )
    return clouds


def _numbers(name: str, value: Any, counts: tuple[int, ...]) -> list[float]:
    given = value.tolist() if hasattr(value, "tolist") else value
    numbers = [float(each) for each in (given if isinstance(given, Iterable) else [given])]
    if len(numbers) not in counts or not all(map(math.isfinite, numbers)):
        raise ValueError(f"voxelize: {name} must be {' or '.join(map(str, counts))} finite numbers, but got {value!r}")
    return numbers


@between_graphs
def _find_voxels(positions: Tensor, lengths: list[int], voxel_size: Any, point_range: Any) -> tuple[Sites, Tensor]:
    sizes = (_numbers("voxel_size", voxel_size, (1, 3)) * 3)[:3]
    if min(sizes) <= 0:
        raise ValueError(f"voxelize: voxel_size must be positive, but got {voxel_size!r}")
    if point_range is None:
        kept, cells, sides = _cells_around(positions, sizes)
    else:
        kept, cells, sides = _cells_within(positions, sizes, _numbers("point_range", point_range, (6,)))
    # A side may be infinite as a float, and is too large long before that.
    grid = Grid.checked("voxelize", len(lengths), [math.ceil(min(side, 2**63)) for side in reversed(sides)])
    cells = cells.long().minimum(kept.new_tensor(grid.shape[::-1], dtype=torch.int64) - 1)
    batch = torch.repeat_interleave(cells.new_tensor(lengths), output_size=len(positions))
    keys, voxels = grid.keys_of(torch.cat([batch[None, kept], cells.flip(1).T])).unique(return_inverse=True)
    return Sites.from_keys(keys, grid, torch.int32), torch.full_like(batch, -1).masked_scatter_(kept, voxels)


def _cells_around(positions: Tensor, sizes: list[float]) -> tuple[Tensor, Tensor, list[float]]:
    """Which points are kept, their cells along x, y and z, and the grid's sides."""
    kept = positions.isfinite().all(1)
    cells = (positions[kept].double() / positions.new_tensor(sizes, dtype=torch.float64)).floor()
    if not len(cells):
        return kept, cells, [1, 1, 1]
    cells = (cells - cells.amin(0)).nan_to_num(math.inf)
    return kept, cells, (cells.amax(0) + 1).tolist()


def _cells_within(positions: Tensor, sizes: list[float], ends: list[float]) -> tuple[Tensor, Tensor, list[float]]:
    sides = [(high - low) / size for low, high, size in zip(ends[:3], ends[3:], sizes, strict=True)]
    sides = [side - min(side * _ROUNDING, 0.5) for side in sides]
    if min(sides) <= 0:
        raise ValueError(f"voxelize: point_range must be three lower ends and then three higher ones, but got {ends}")
    # The ends are rounded as the points were, so that a point written with an end's digits lies on that end.
    low, high = positions.new_tensor(ends, dtype=accumulator_dtype(positions.dtype)).view(2, 3)
    kept = ((positions >= low) & (positions < high)).all(1)
    origin, size = positions.new_tensor([ends[:3], sizes], dtype=torch.float64)
    return kept, ((positions[kept] - origin) / size).floor().clamp(min=0), sides
