"""The best rates that this machine shows on the simplest work, measured when first needed."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from tilewright.bench.timing import stopwatch_for, time_in_turn
from tilewright.compiler import host
from tilewright.runtime.cpu import support

GEMM_SIZES = (256, 512, 1024, 2048, 4096, 8192)
# A product that takes this long is large enough to run at full speed.
LONG_ENOUGH_SECONDS = 0.03
PROBE_SECONDS = 0.1
# Some tens of milliseconds, beside which starting a thread is nothing.
PEAK_TURNS = 2**23
# Long enough to meet a moment in which a shared machine gives every thread a core of its own.
PEAK_SECONDS = 1.0


class Ceilings:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype

    @functools.cached_property
    def flops_per_second(self) -> float:
        """On a CPU, its multiply instruction alone. It can always widen 16-bit values, so float32's counts too."""
        if self._device.type != "cpu":
            return self._best_gemm_rate()
        is_paired = self._dtype == torch.bfloat16 and host.instruction_set().bfloat16
        return max(map(self._instruction_rate, ["dot_f32", "dot_bf16"] if is_paired else ["dot_f32"]))

    def bytes_per_second(self, bytes_moved: int) -> float:
        """The rate of a copy that moves as much, and so enjoys the same caches."""
        source = torch.ones(max(1, bytes_moved // 8), dtype=torch.float32, device=self._device)
        target = torch.empty_like(source)
        return 2 * source.nbytes / self._best_seconds(functools.partial(target.copy_, source))

    def _instruction_rate(self, library: str) -> float:
        peak, threads = support.helper_library(library, host.instruction_set()).peak, torch.get_num_threads()
        peak.argtypes, peak.restype = [ctypes.c_int64, ctypes.c_void_p], ctypes.c_int64

        def multiply(_: int) -> int:
            return peak(PEAK_TURNS, (ctypes.c_float * 16)())

        with ThreadPoolExecutor(threads) as pool:
            seconds = self._best_seconds(lambda: list(pool.map(multiply, range(threads))), PEAK_SECONDS)
        return 2 * threads * multiply(0) / seconds

    def _best_gemm_rate(self) -> float:
        rates = []
        for size in GEMM_SIZES:
            a, b, product = torch.randn(3, size, size, dtype=self._dtype, device=self._device)
            seconds = self._best_seconds(functools.partial(torch.mm, a, b, out=product))
            rates.append(2 * size**3 / seconds)
            if seconds > LONG_ENOUGH_SECONDS:
                break
        return max(rates)

    def _best_seconds(self, call: Callable[[], object], seconds: float = PROBE_SECONDS) -> float:
        (timing,) = time_in_turn([call], stopwatch_for(self._device), seconds)
        return min(timing.samples)
