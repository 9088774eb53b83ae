"""A LiDAR scan for the benchmarks: a generated one, or the file that TILEWRIGHT_BENCH_SCAN names."""

from __future__ import annotations

import os
from pathlib import Path

import torch
from torch import Tensor

from tilewright.cases.workload import BenchError
from tilewright.recipes.pointcloud.bin_file import FEWEST_TELLING_POINTS, KITTI_COLUMNS, read_bin

SCAN_VARIABLE = "TILEWRIGHT_BENCH_SCAN"
_WANTED = "write four float32 for each point: x, y, z and a reflectance from 0 to 1"
_BEAMS, _COLUMNS, _OBSTACLES = 40, 396, 22
_SENSOR_HEIGHT = 1.73


def lidar_scan() -> Tensor:
    """Rows of x, y, z in metres, and reflectance."""
    path = os.environ.get(SCAN_VARIABLE)
    return _read(Path(path)) if path else _generate()


def _read(path: Path) -> Tensor:
    try:
        content = Path(os.path.expanduser(path)).read_bytes()
        if not content:
            raise ValueError("is empty")
        # A handful of points cannot show its width, so there the variable's format is taken on trust.
        is_tiny = len(content) < 4 * KITTI_COLUMNS * FEWEST_TELLING_POINTS
        points = torch.tensor(read_bin(content, KITTI_COLUMNS if is_tiny else None))
    except OSError as error:
        raise BenchError(f"cannot read {SCAN_VARIABLE}={path}: {error.strerror}") from None
    except ValueError as error:
        raise BenchError(f"{SCAN_VARIABLE}={path} {error}; {_WANTED}") from None
    return points[:, :KITTI_COLUMNS]


def _generate() -> Tensor:
    """Beams sweep the view ahead of a car, and end on the road or on obstacles that stand at random distances.

    The numbers give about as many voxels and neighbours as the front view of a KITTI scan.
    """
    generator = torch.Generator().manual_seed(0)
    elevation = torch.linspace(-14.0, 2.0, _BEAMS).deg2rad()[:, None]
    azimuth = torch.linspace(-35.0, 35.0, _COLUMNS).deg2rad()
    distances = 10 * 5 ** torch.rand(_OBSTACLES, generator=generator).square()
    obstacle = distances.repeat_interleave(_COLUMNS // _OBSTACLES)
    road = _SENSOR_HEIGHT / (-elevation).tan().clamp(min=1e-6)
    noise = torch.randn(2, _BEAMS, _COLUMNS, generator=generator)
    reach = torch.minimum(road, obstacle + 0.1 * noise[0]) + 0.01 * noise[1]
    reflectance = torch.rand(reach.shape, generator=generator)
    columns = [reach * azimuth.cos(), reach * azimuth.sin(), reach * elevation.tan(), reflectance]
    return torch.stack(columns, -1).view(-1, 4)
