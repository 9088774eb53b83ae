"""The most memory that a call needs beyond what was in use before it."""

from __future__ import annotations

import ctypes
import gc
import mmap
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from tilewright.recipes.devices import synchronize

SAMPLE_SECONDS = 1e-4
# Sampling can miss a peak but not invent one, so the highest of a few calls counts.
HOST_CALLS = 3

_LIBC = ctypes.CDLL(None)
_PR_SET_THP_DISABLE, _PR_GET_THP_DISABLE = 41, 42


class _MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = [
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()
    ]


def extra_peak_bytes(call: Callable[[], object], device: torch.device, once: bool = False) -> int:
    """What the call returns counts too. It should have run before, so that compiling and caches do not."""
    if device.type == "cuda":
        return _gpu_peak(call, device)
    with _small_pages_only():
        return max(_host_peak(call) for _ in range(1 if once else HOST_CALLS))


@contextmanager
def _small_pages_only() -> Iterator[None]:
    """Every few seconds Linux fills the gaps in a heap to make huge pages, which would count against the call."""
    unused = [ctypes.c_ulong(0)] * 3
    before = _LIBC.prctl(_PR_GET_THP_DISABLE, ctypes.c_ulong(0), *unused)
    _LIBC.prctl(_PR_SET_THP_DISABLE, ctypes.c_ulong(1), *unused)
    try:
        yield
    finally:
        _LIBC.prctl(_PR_SET_THP_DISABLE, ctypes.c_ulong(before), *unused)


def _gpu_peak(call: Callable[[], object], device: torch.device) -> int:
    gc.collect()
    synchronize(device)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    call()
    synchronize(device)
    return torch.cuda.max_memory_allocated(device) - before


def _host_peak(call: Callable[[], object]) -> int:
    """Linux keeps a high-water mark only of anonymous and file pages together, so a thread watches instead."""
    gc.collect()
    # Freed memory that malloc still holds could be used again without the process growing.
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
    # Trimming leaves some of that in other threads' arenas, where only malloc's own count shows the reuse.
    levels = [(gauge, gauge()) for gauge in (_anonymous_bytes, _malloc_bytes)]
    finished = threading.Event()
    peak = 0

    def sample() -> None:
        nonlocal peak
        peak = max(peak, *(gauge() - before for gauge, before in levels))

    def watch() -> None:
        while not finished.wait(SAMPLE_SECONDS):
            sample()

    watcher = threading.Thread(target=watch, daemon=True)
    usual_interval = sys.getswitchinterval()
    sys.setswitchinterval(SAMPLE_SECONDS)
    watcher.start()
    try:
        results = call()
    finally:
        finished.set()
        watcher.join()
        sys.setswitchinterval(usual_interval)
    sample()
    del results
    return peak


def _anonymous_bytes() -> int:
    _, resident, file_backed, *_ = Path("/proc/self/statm").read_bytes().split()
    return (int(resident) - int(file_backed)) * mmap.PAGESIZE


def _malloc_bytes() -> int:
    """Handed out and not yet freed. Zero without glibc 2.33."""
    if not hasattr(_LIBC, "mallinfo2"):
        return 0
    _LIBC.mallinfo2.restype = _MallocInfo
    info = _LIBC.mallinfo2()
    return info.uordblks + info.hblkhd
