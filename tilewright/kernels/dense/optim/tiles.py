"""Tiles of the optimizer kernels. A tensor with odd strides takes the elementwise tile instead."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.kernels.shared.strided import CPU_PROGRAM
from tilewright.kernels.tiling.choice import tunable
from tilewright.kernels.tiling.limits import UPDATE
from tilewright.runtime.targets import Target


class UpdateTile(NamedTuple):
    """A launch has room for `slots` parameters, and a program updates `steps` blocks of one."""

    slots: int
    block: int
    steps: int
    num_warps: int = 4


@tunable(UPDATE)
def update_tile(target: Target) -> UpdateTile:
    if target.is_cpu:
        # Up to five streams from memory stay busy only if each is visited every few cache lines.
        return UpdateTile(slots=8, block=64, steps=CPU_PROGRAM // 64)
    # Eight elements a thread make one 128-bit load of a 16-bit operand.
    return UpdateTile(slots=16, block=4 * target.warp_size * 8, steps=2)
