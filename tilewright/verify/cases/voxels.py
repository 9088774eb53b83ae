"""Convolutions and pooling of voxel tensors. Their launches depend on the sites, so the audit executes them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tilewright.ops import sparse
from tilewright.verify.case import ALL_DTYPES, BFLOAT16, Case, Maker, Size
from tilewright.verify.dense_voxels import DenseGrid, random_coords

_ALIGNED: dict[str, Any] = {"size": Size.ALIGNED, "dtypes": BFLOAT16}
_CONV: dict[str, Any] = {"precision": "conv"}
_ON_TENSOR_CORES = _ALIGNED | _CONV | {"needs_tensor_cores": True}
_LARGE, _MEDIUM, _SMALL = (1, 8, 24, 24), (1, 6, 12, 12), (2, 3, 5, 6)
_HALVING = (2, 1, 1)


def _case(
    name: str,
    ours: Callable[..., Tensor],
    theirs: Callable[..., Tensor],
    grid: tuple[int, ...],
    channels: int,
    weight: tuple[int, ...] | None = None,
    **options: Any,
) -> Case:
    def inputs(make: Maker) -> list[Tensor]:
        coords = random_coords(grid, 0.5, make.generator).to(make.device)
        parameters = [make.randn(*weight, channels), make.randn(weight[0])] if weight else []
        return [coords, make.randn(len(coords), channels), *parameters]

    return Case(
        name,
        lambda coords, features, *rest: ours(DenseGrid(coords, grid).voxels(features), *rest),
        lambda coords, *rest: theirs(DenseGrid(coords, grid), *rest),
        inputs,
        reads_values=True,
        **options,
    )


def _submanifold(name: str, *sizes: Any, **options: Any) -> Case:
    def ours(*arguments: Any) -> Tensor:
        return sparse.subm_conv3d(*arguments).features

    return _case(f"sparse_conv-{name}", ours, DenseGrid.subm_conv, *sizes, **options)


def _strided(name: str, *sizes: Any, **options: Any) -> Case:
    def ours(x: sparse.VoxelTensor, weight: Tensor, bias: Tensor) -> Tensor:
        return sparse.conv3d(x, weight, bias, *_HALVING).features

    def theirs(grid: DenseGrid, features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return grid.conv(features, weight, bias, *_HALVING)

    return _case(f"sparse_conv-{name}", ours, theirs, *sizes, **options)


def _max_pool(name: str, *sizes: Any, **options: Any) -> Case:
    return _case(
        f"sparse_pool-{name}",
        lambda x: sparse.max_pool3d(x, (2, 2, 3), *_HALVING).features,
        lambda grid, features: grid.max_pool(features, (2, 2, 3), *_HALVING),
        *sizes,
        **options,
    )


CASES = [
    _submanifold("3x3x3", _LARGE, 64, (64, 3, 3, 3), **_ON_TENSOR_CORES),
    _strided("wide", _MEDIUM, 128, (128, 2, 2, 2), **_ON_TENSOR_CORES),
    _submanifold("multiples-of-8", _MEDIUM, 24, (40, 1, 3, 3), **_ON_TENSOR_CORES),
    _submanifold("odd", _SMALL, 5, (7, 3, 1, 3), dtypes=ALL_DTYPES, **_CONV),
    _strided("odd-strided", _SMALL, 5, (7, 2, 1, 3), **_CONV),
    _max_pool("max", _LARGE, 256, **_ALIGNED),
    _max_pool("odd-max", _SMALL, 5),
    _case("sparse_pool-odd-global", sparse.global_avg_pool, DenseGrid.global_avg_pool, _SMALL, 5),
]
