"""Principal components of a sparse matrix. `torch.pca_lowrank` centres it with a dense matrix of the same shape."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.kernels.tiling.sizes import accumulator_dtype
from tilewright.ops.checks import check_floats
from tilewright.ops.sparse.formats import Sparse, take_apart
from tilewright.ops.sparse.products import matmul


def pca_lowrank(
    input: Sparse, q: int | None = None, center: bool = True, niter: int = 2
) -> tuple[Tensor, Tensor, Tensor]:
    """Dense U, S and V, from the algorithm and the random numbers of `torch.pca_lowrank`. Absent entries are zeros."""
    pattern, values = take_apart("pca_lowrank", "input", input)
    check_floats("pca_lowrank", input=values)
    if len(pattern.shape) < 2:
        raise ValueError(f"pca_lowrank: input must be a matrix or a batch of them, but has the shape {pattern.shape}")
    *batch, m, n = pattern.shape
    q = min(6, m, n) if q is None else q
    if not 0 <= q <= min(m, n):
        raise ValueError(f"pca_lowrank: q must be from 0 to min(m, n) = {min(m, n)}, not {q}")
    if niter < 0:
        raise ValueError(f"pca_lowrank: niter must not be negative, but is {niter}")
    wide = values.to(accumulator_dtype(values.dtype))
    flipped, order = pattern.transpose()
    flipped_values = wide.index_select(0, order)

    # Centring subtracts the column means, which is to multiply by I - 1/m on the left.
    def centred(dense: Any) -> Tensor:
        return dense - dense.mean(-2, keepdim=True) if center else dense

    def times(dense: Tensor) -> Tensor:
        return centred(matmul((pattern, wide), dense))

    def transposed_times(dense: Tensor) -> Any:
        return matmul((flipped, flipped_values), centred(dense))

    tall, flat = (times, transposed_times) if m >= n else (transposed_times, times)
    with torch.autocast(wide.device.type, enabled=False):
        probes = torch.randn(min(m, n), q, dtype=wide.dtype, device=wide.device).expand(*batch, min(m, n), q)
        basis = torch.linalg.qr(tall(probes)).Q
        for _ in range(niter):
            basis = torch.linalg.qr(tall(torch.linalg.qr(flat(basis)).Q)).Q
        rotation, s, vh = torch.linalg.svd(flat(basis).mT, full_matrices=False)
        u, v = (basis @ rotation, vh.mT) if m >= n else (vh.mT, basis @ rotation)
    return u.to(values.dtype), s.to(values.dtype), v.to(values.dtype)
