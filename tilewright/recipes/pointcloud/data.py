"""Labelled clouds as voxels: the shipped digits lifted into 3D, or a folder of files."""

from __future__ import annotations

import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tilewright.ops.sparse import voxelize
from tilewright.recipes.mnist.data import load_dataset
from tilewright.recipes.pointcloud.bin_file import shared_width
from tilewright.recipes.pointcloud.cloud_file import read_cloud
from tilewright.recipes.pointcloud.folder import CloudFile, list_clouds
from tilewright.recipes.pointcloud.settings import PointCloudSettings

# A voxel has the mean position of its points, and a 1 that says it is there.
FEATURES = 4
_FAINTEST_PIXEL = 64
# In pixels, of which a digit spans 20.
_RELIEF = 4
_CLOUDS_AT_ONCE = 128
_NAMES_SHOWN = 5


@dataclass(frozen=True)
class Voxels:
    """A batch that either engine can take. A row of `coords` is (cloud, z, y, x)."""

    features: Tensor
    coords: Tensor
    clouds: int


class Split:
    """Clouds are voxelised once. The sites of each are a run of rows."""

    def __init__(self, clouds: Iterable[np.ndarray], labels: Tensor, resolution: int, device: torch.device) -> None:
        parts = zip(*_voxelized(iter(clouds), resolution), strict=True)
        self.features, self.places, self.counts = (torch.cat(each).to(device) for each in parts)
        self.labels = labels.to(device)
        self._starts = self.counts.cumsum(0) - self.counts

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, indices: Tensor) -> tuple[Voxels, Tensor]:
        counts = self.counts[indices]
        owners = torch.repeat_interleave(counts)
        shifts = self._starts[indices] - (counts.cumsum(0) - counts)
        rows = torch.arange(len(owners), device=owners.device) + shifts[owners]
        coords = torch.cat([owners[:, None].int(), self.places[rows]], 1)
        return Voxels(self.features[rows], coords, len(indices)), self.labels[indices]

    def contents(self) -> tuple[Tensor, ...]:
        return self.features, self.places, self.counts, self.labels


class Dataset(NamedTuple):
    train: Split
    test: Split
    classes: int
    description: str


def load_clouds(settings: PointCloudSettings, device: torch.device) -> Dataset:
    if settings.data is None:
        digits = load_dataset()
        train, test = (
            Split(map(lifted, each.images[:, 0].numpy()), each.labels, settings.resolution, device)
            for each in (digits.train, digits.test)
        )
        return Dataset(train, test, digits.classes, "the shipped digits, lifted into 3D")
    listing = list_clouds(Path(os.path.expanduser(settings.data)))
    bin_columns = settings.bin_columns or shared_width(each.path for each in (*listing.train, *listing.test))
    columns: Counter[str] = Counter()
    left_out = 0

    def points_of(file: CloudFile) -> np.ndarray:
        nonlocal left_out
        cloud = read_cloud(file.path, bin_columns)
        columns[cloud.columns] += 1
        left_out += cloud.left_out
        return cloud.points

    train, test = (
        Split(map(points_of, files), torch.tensor([each.label for each in files]), settings.resolution, device)
        for files in (listing.train, listing.test)
    )
    remarks = [f"x, y, z = {where} in {count:,} file{'s' * (count > 1)}" for where, count in columns.most_common()]
    if left_out:
        remarks.append(f"points left out as not finite: {left_out:,}")
    classes = listing.classes
    names = ", ".join([*classes[:_NAMES_SHOWN], *(["..."] if len(classes) > _NAMES_SHOWN else [])])
    return Dataset(
        train, test, len(classes), "; ".join([f"{len(classes)} classes ({names})", *listing.remarks, *remarks])
    )


def lifted(image: np.ndarray) -> np.ndarray:
    """A relief: each inked pixel is a point, as high as it is bright."""
    rows, columns = np.nonzero(image >= _FAINTEST_PIXEL)
    return np.stack([columns, -rows, image[rows, columns] * (_RELIEF / 255)], 1)


def _in_unit_cube(cloud: np.ndarray) -> Tensor:
    """Centred, with its longest side from -1 to 1. In float64, because survey coordinates lie far from the origin."""
    low, high = cloud.min(0) / 2, cloud.max(0) / 2
    scaled = (cloud - (low + high)) / ((high - low).max() or 1)
    # A range leaves out its upper end.
    return torch.from_numpy(np.clip(scaled, -0.9999, 0.9999).astype(np.float32))


def _voxelized(clouds: Iterator[np.ndarray], resolution: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For some clouds at a time: the sites' features and (z, y, x), and how many each cloud has."""
    while some := [_in_unit_cube(each) for each in itertools.islice(clouds, _CLOUDS_AT_ONCE)]:
        voxels, _ = voxelize(some, 2 / resolution, (-1, -1, -1, 1, 1, 1))
        owners, order = voxels.coords[:, 0].sort(stable=True)
        features = torch.nn.functional.pad(voxels.features[order], (0, 1), value=1.0)
        yield features, voxels.coords[order, 1:].int(), owners.bincount(minlength=len(some))
