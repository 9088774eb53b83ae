"""The best rates that this machine shows on the simplest work, measured when first needed."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from tilewright.bench.timing import stopwatch_for, time_in_turn

GEMM_SIZES = (256, 512, 1024, 2048, 4096, 8192)
# A product that takes this long is large enough to run at full speed.
LONG_ENOUGH_SECONDS = 0.03
PROBE_SECONDS = 0.1


class Ceilings:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype

    @functools.cached_property
    def flops_per_second(self) -> float:
        """The best square matrix product by PyTorch. A CPU can always widen 16-bit values, so float32 counts there."""
        dtypes = {self._dtype, torch.float32} if self._device.type == "cpu" else {self._dtype}
        return max(self._best_gemm_rate(dtype) for dtype in dtypes)

    def bytes_per_second(self, bytes_moved: int) -> float:
        """The rate of a copy that moves as much, and so enjoys the same caches."""
        source = torch.ones(max(1, bytes_moved // 8), dtype=torch.float32, device=self._device)
        target = torch.empty_like(source)
        return 2 * source.nbytes / self._best_seconds(functools.partial(target.copy_, source))

    def _best_gemm_rate(self, dtype: torch.dtype) -> float:
        rates = []
        for size in GEMM_SIZES:
            a, b, product = torch.randn(3, size, size, dtype=dtype, device=self._device)
            seconds = self._best_seconds(functools.partial(torch.mm, a, b, out=product))
            rates.append(2 * size**3 / seconds)
            if seconds > LONG_ENOUGH_SECONDS:
                break
        return max(rates)

    def _best_seconds(self, call: Callable[[], object]) -> float:
        (timing,) = time_in_turn([call], stopwatch_for(self._device), PROBE_SECONDS)
        return min(timing.samples)
