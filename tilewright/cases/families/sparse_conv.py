"""Convolutions and pooling of voxel tensors.

The benchmarks run a submanifold convolution on a LiDAR scan. `eager` gathers, multiplies and scatters for each tap.
"""

from __future__ import annotations

import importlib
import itertools
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.cases.case import ALL_DTYPES
from tilewright.cases.declaration import Operator, benchmark
from tilewright.cases.dense_voxels import DenseGrid, random_coords
from tilewright.cases.maker import Maker
from tilewright.cases.scans import lidar_scan
from tilewright.cases.workload import EAGER, OURS, BenchError, Call, Contender, Function, Workload, call_of
from tilewright.ops import sparse

CHANNELS, VOXEL_SIZE = 64, (0.05, 0.05, 0.1)
# For each tap, the rows that read and the rows that are read.
Rulebook = list[tuple[Tensor, Tensor]]


def _inputs(make: Maker, size: tuple[int, ...], channels: int, filters: tuple[int, ...] = ()) -> list[Any]:
    coords = random_coords(size, 0.5, make.generator).to(make.device)
    parameters = [make.randn(*filters, channels), make.randn(filters[0])] if filters else []
    return [DenseGrid(coords, size), make.randn(len(coords), channels), *parameters]


def _declare(ours: Function, theirs: Function, precision: str | None = None) -> Operator:
    """`ours` takes voxels, and `theirs` a grid and features. Then both take a weight and a bias, if there are any."""

    def on_voxels(grid: DenseGrid, features: Tensor, *parameters: Tensor) -> Tensor:
        return ours(grid.voxels(features), *parameters)

    return Operator(on_voxels, theirs, _inputs, precision=precision, reads_values=True, is_traceable=False)


# Stride, padding and dilation.
_HALVING = (2, 1, 1)
SUBMANIFOLD = _declare(lambda *inputs: sparse.subm_conv3d(*inputs).features, DenseGrid.subm_conv, precision="conv")
STRIDED = _declare(
    lambda x, weight, bias: sparse.conv3d(x, weight, bias, *_HALVING).features,
    lambda grid, *inputs: grid.conv(*inputs, *_HALVING),
    precision="conv",
)
MAX_POOL = _declare(
    lambda x: sparse.max_pool3d(x, (2, 2, 3), *_HALVING).features,
    lambda grid, features: grid.max_pool(features, (2, 2, 3), *_HALVING),
)


class Problem:
    def __init__(self, make: Maker, is_cached: bool, grad: bool) -> None:
        voxels = sparse.voxelize([lidar_scan()], VOXEL_SIZE)[0]
        self.coords, self.shape, self.is_cached = voxels.coords.to(make.device), voxels.spatial_shape, is_cached
        self.features = make.randn(len(self.coords), CHANNELS).requires_grad_(grad)
        self.weight = make.randn(CHANNELS, 3, 3, 3, CHANNELS, scale=0.05).requires_grad_(grad)

    def call_of(self, forward: Callable[[], Tensor]) -> Call:
        return call_of(lambda *_: forward(), [self.features, self.weight])

    def rulebook(self) -> Rulebook:
        """A margin around the grid keeps a neighbour's key from wrapping into the next line."""
        _, height, width = (side + 2 for side in self.shape)
        _, z, y, x = self.coords.long().unbind(1)
        keys, rows = ((z * height + y) * width + x).sort()
        found = []
        for dz, dy, dx in itertools.product((-1, 0, 1), repeat=3):
            wanted = keys + (dz * height + dy) * width + dx
            places = torch.searchsorted(keys, wanted).clamp_(max=len(keys) - 1)
            hits = (keys[places] == wanted).nonzero()[:, 0]
            found.append((rows[hits], rows[places[hits]]))
        return found


def _ours(problem: Problem) -> Call:
    voxels = partial(sparse.VoxelTensor, problem.features, problem.coords, problem.shape, 1)
    kept = voxels()
    return problem.call_of(lambda: sparse.subm_conv3d(kept if problem.is_cached else voxels(), problem.weight).features)


def _eager(problem: Problem) -> Call:
    kept = problem.rulebook()

    def forward() -> Tensor:
        features, weights = problem.features, problem.weight.flatten(1, 3).unbind(1)
        centre = len(weights) // 2
        out = features @ weights[centre].T
        for tap, (readers, sources) in enumerate(kept if problem.is_cached else problem.rulebook()):
            if tap != centre:
                out.index_add_(0, readers, features.index_select(0, sources) @ weights[tap].T)
        return out

    return problem.call_of(forward)


def _spconv(problem: Problem) -> Callable[[], Tensor]:
    if not problem.features.is_cpu or problem.features.dtype != torch.float32:
        raise BenchError("spconv is compared only on a CPU in float32")
    try:
        with warnings.catch_warnings(action="ignore"):
            spconv = importlib.import_module("spconv.pytorch")
    except (ImportError, OSError, AttributeError) as error:
        raise BenchError(f"spconv does not load with this torch: {error}") from None
    layer = spconv.SubMConv3d(CHANNELS, CHANNELS, 3, bias=False, indice_key="scan").eval().requires_grad_(False)
    layer.weight.copy_(problem.weight)
    voxels = partial(spconv.SparseConvTensor, problem.features, problem.coords, list(problem.shape), 1)
    kept = layer(voxels()).replace_feature(problem.features)
    return lambda: layer(kept if problem.is_cached else voxels()).features


def _on_one_thread(forward: Callable[[], Tensor]) -> Tensor:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return forward()
    finally:
        torch.set_num_threads(threads)


def _spconv_on_one_thread(problem: Problem) -> Call:
    return problem.call_of(partial(_on_one_thread, _spconv(problem)))


def _spconv_on_all_threads(problem: Problem) -> Call:
    """Its threads race, and some calls are off by several percent. It is given their speed all the same.

    The check, which is not timed, sees the same layer's result on one thread.
    """
    forward = _spconv(problem)

    def call() -> Iterator[Tensor]:
        forward()
        return map(_on_one_thread, [forward])

    return call


def _submanifold(is_cached: bool, grad: bool, make: Maker) -> Workload:
    problem = Problem(make, is_cached, grad)
    contenders = [Contender(OURS, partial(_ours, problem)), Contender(EAGER, partial(_eager, problem))]
    # On a CPU, spconv has no backward pass.
    if not grad:
        contenders += [
            Contender("spconv", partial(_spconv_on_one_thread, problem), "1 thread"),
            Contender("spconv", partial(_spconv_on_all_threads, problem), "unchecked"),
        ]
    pairs = sum(len(readers) for readers, _ in problem.rulebook())
    return Workload(contenders, flops=(3 if grad else 1) * 2 * pairs * CHANNELS**2)


_SUMMARY = f"3x3x3, {CHANNELS} channels, one LiDAR scan"
_LARGE, _MEDIUM, _SMALL = (1, 8, 24, 24), (1, 6, 12, 12), (2, 3, 5, 6)

CASES = [
    SUBMANIFOLD.small("sparse_conv-odd", _SMALL, 5, (7, 3, 1, 3), dtypes=ALL_DTYPES),
    STRIDED.small("sparse_conv-odd-strided", _SMALL, 5, (7, 2, 1, 3)),
    MAX_POOL.small("sparse_pool-odd-max", _SMALL, 5),
    _declare(sparse.global_avg_pool, DenseGrid.global_avg_pool).small("sparse_pool-odd-global", _SMALL, 5),
    SUBMANIFOLD.aligned("sparse_conv-3x3x3", _LARGE, 64, (64, 3, 3, 3), needs_tensor_cores=True),
    STRIDED.aligned("sparse_conv-wide", _MEDIUM, 128, (128, 2, 2, 2), needs_tensor_cores=True),
    SUBMANIFOLD.aligned("sparse_conv-multiples-of-8", _MEDIUM, 24, (40, 1, 3, 3), needs_tensor_cores=True),
    MAX_POOL.aligned("sparse_pool-max", _LARGE, 256),
    benchmark("sparse_conv-cached-fwd", _SUMMARY, partial(_submanifold, True, False)),
    benchmark("sparse_conv-build-fwd", f"{_SUMMARY}, with the table's build", partial(_submanifold, False, False)),
    benchmark("sparse_conv-cached-fwdbwd", f"{_SUMMARY}, with gradients", partial(_submanifold, True, True)),
]
