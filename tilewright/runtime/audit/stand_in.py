"""A driver for a GPU that is not there. It is enough for Triton to compile."""

from __future__ import annotations

from triton.backends.compiler import GPUTarget

from tilewright.runtime.targets import Target


class StandInDriver:
    def __init__(self, target: Target) -> None:
        self._target = target

    def get_current_target(self) -> GPUTarget:
        if self._target.is_amd:
            return GPUTarget("hip", self._target.name, self._target.warp_size)
        return GPUTarget("cuda", int(self._target.name.removeprefix("sm_")), self._target.warp_size)

    def get_current_device(self) -> str:
        """Triton files compiled kernels under it, so it must be no real device's, and no other target's."""
        return self._target.name

    def get_current_stream(self, device: str) -> int:
        return 0
