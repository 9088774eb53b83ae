"""Submanifold convolution on a LiDAR scan. `eager` gathers, multiplies and scatters once for each tap."""

from __future__ import annotations

import importlib
import itertools
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import tilewright as tw
from tilewright.bench.case import EAGER, OURS, SPCONV, BenchError, Call, Case, Contender, Setup, Workload
from tilewright.bench.scans import lidar_scan

CHANNELS, VOXEL_SIZE = 64, (0.05, 0.05, 0.1)
# For each tap, the rows that read and the rows that are read.
Rulebook = list[tuple[Tensor, Tensor]]


class Problem:
    def __init__(self, setup: Setup, is_cached: bool, grad: bool) -> None:
        voxels = tw.ops.sparse.voxelize([lidar_scan()], VOXEL_SIZE)[0]
        self.coords, self.shape, self.is_cached = voxels.coords.to(setup.device), voxels.spatial_shape, is_cached
        self.features = setup.randn(len(self.coords), CHANNELS, grad=grad)
        self.weight = setup.randn(CHANNELS, 3, 3, 3, CHANNELS, scale=0.05, grad=grad)
        self._incoming = setup.randn(len(self.coords), CHANNELS) if grad else None

    def call_of(self, forward: Callable[[], Tensor]) -> Call:
        def call() -> tuple[Tensor, ...]:
            out = forward()
            if self._incoming is None:
                return (out,)
            return out, *torch.autograd.grad(out, (self.features, self.weight), self._incoming)

        return call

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
    make = partial(tw.ops.sparse.VoxelTensor, problem.features, problem.coords, problem.shape, 1)
    kept = make()
    return problem.call_of(
        lambda: tw.ops.sparse.subm_conv3d(kept if problem.is_cached else make(), problem.weight).features
    )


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
    make = partial(spconv.SparseConvTensor, problem.features, problem.coords, list(problem.shape), 1)
    kept = layer(make()).replace_feature(problem.features)
    return lambda: layer(kept if problem.is_cached else make()).features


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


def submanifold(is_cached: bool, grad: bool, setup: Setup) -> Workload:
    problem = Problem(setup, is_cached, grad)
    contenders = [Contender(OURS, partial(_ours, problem)), Contender(EAGER, partial(_eager, problem))]
    # On a CPU, spconv has no backward pass.
    if not grad:
        contenders += [
            Contender(SPCONV, partial(_spconv_on_one_thread, problem), "1 thread"),
            Contender(SPCONV, partial(_spconv_on_all_threads, problem), "unchecked"),
        ]
    pairs = sum(len(readers) for readers, _ in problem.rulebook())
    return Workload(contenders, flops=(3 if grad else 1) * 2 * pairs * CHANNELS**2)


_SUMMARY = f"3x3x3, {CHANNELS} channels, one LiDAR scan"
CASES = [
    Case("sparse_conv-cached-fwd", _SUMMARY, partial(submanifold, True, False)),
    Case("sparse_conv-build-fwd", f"{_SUMMARY}, with the table's build", partial(submanifold, False, False)),
    Case("sparse_conv-cached-fwdbwd", f"{_SUMMARY}, with gradients", partial(submanifold, True, True)),
]
