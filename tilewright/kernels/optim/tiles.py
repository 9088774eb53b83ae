"""Tiles of the optimizer kernels. A tensor with odd strides takes the elementwise tile instead."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.kernels.choice import TileChoice
from tilewright.kernels.elementwise.tiles import CPU_PROGRAM, CPU_STREAM
from tilewright.runtime.targets import Target


class UpdateTile(NamedTuple):
    """A launch has room for `slots` parameters, and a program updates `steps` blocks of one."""

    slots: int
    block: int
    steps: int
    num_warps: int = 4


@TileChoice
def update_tile(target: Target) -> UpdateTile:
    if target.is_cpu:
        return UpdateTile(slots=8, block=CPU_STREAM, steps=CPU_PROGRAM // CPU_STREAM)
    # Eight elements a thread make one 128-bit load of a 16-bit operand.
    return UpdateTile(slots=16, block=4 * target.warp_size * 8, steps=2)
