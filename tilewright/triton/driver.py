"""Triton's driver for the CPU: what libraries ask of a device, and what `do_bench` needs."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from triton.backends import backends
from triton.backends.driver import DriverBase

from tilewright.runtime import settings
from tilewright.runtime.targets import GPU_TARGETS
from tilewright.triton.backend import NAME, cpu_target

# As `Tensor.get_device` gives it. Triton files compiled kernels under this, and no GPU has it.
DEVICE = -1
_TUNING_SECONDS, _FEWEST_RUNS = 0.03, 2


class Event:
    def __init__(self, enable_timing: bool = False) -> None:
        self._seconds = math.nan

    def record(self, stream: object = None) -> None:
        self._seconds = time.perf_counter()

    def synchronize(self) -> None:
        """A launch on the CPU has ended when it returns."""

    def elapsed_time(self, end: Event) -> float:
        return 1000 * (end._seconds - self._seconds)


def has_gpu() -> bool:
    return any(backend.driver.is_active() for name, backend in backends.items() if name != NAME)


def _device_properties(device: object = None) -> dict[str, int]:
    """Kernels choose their tiles and grids by these. Only the count of processors is the CPU's own."""
    return {
        "multiprocessor_count": settings.current.threads(),
        "max_shared_mem": GPU_TARGETS["sm_90"].shared_memory,
        "max_num_regs": 65_536,
        "max_threads_per_sm": 2048,
        "warpSize": cpu_target().warp_size,
        **dict.fromkeys(("sm_clock_rate", "mem_clock_rate", "mem_bus_width"), 1),
    }


def _time_briefly(kernel_call: Callable[[], object], quantiles: Sequence[float] = (0.5,), **_: Any) -> list[float]:
    kernel_call()
    milliseconds: list[float] = []
    while len(milliseconds) < _FEWEST_RUNS or sum(milliseconds) < 1000 * _TUNING_SECONDS:
        start = time.perf_counter()
        kernel_call()
        milliseconds.append(1000 * (time.perf_counter() - start))
    return torch.tensor(milliseconds, device="cpu").quantile(torch.tensor(quantiles, device="cpu")).tolist()


class CpuDriver(DriverBase):
    utils = SimpleNamespace(get_device_properties=_device_properties)

    @classmethod
    def is_active(cls) -> bool:
        """Triton wants exactly one driver to be so."""
        return not has_gpu()

    def get_current_target(self) -> Any:
        return cpu_target()

    def get_current_device(self) -> int:
        return DEVICE

    def set_current_device(self, device: object) -> None:
        """There is only one."""

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_device_interface(self) -> Any:
        return SimpleNamespace(Event=Event, synchronize=torch.cpu.synchronize, current_device=self.get_current_device)

    def get_benchmarker(self) -> Callable[..., list[float]]:
        return _time_briefly

    def get_empty_cache_for_benchmark(self) -> None:
        """Clearing a CPU's last cache would take longer than most kernels, so `do_bench` times them warm."""

    def clear_cache(self, cache: None) -> None:
        pass

    def map_python_to_cpp_type(self, ty: str) -> str:
        raise NotImplementedError("tw.triton compiles no kernel ahead of time")
