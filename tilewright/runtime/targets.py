"""What tile choices need to know about a device."""

from __future__ import annotations

import functools
import platform
from dataclasses import dataclass, replace
from typing import Any

import torch

from tilewright.compiler import host


@dataclass(frozen=True)
class Target:
    """`shared_memory` is the most that one block may use, in bytes. A CPU's `processors` are its threads,
    each with so many vector `registers` of so many float32 `lanes`, and a cache of its own.

    `hardware` names a device that is really there. Tuned tiles are stored under it, and a target without it has none.
    """

    name: str
    processors: int
    shared_memory: int = 0
    warp_size: int = 0
    hardware: str = ""
    lanes: int = 16
    registers: int = 32
    cache_bytes: int = host.USUAL_CACHE_BYTES

    def anonymous(self) -> Target:
        return replace(self, hardware="")

    @property
    def is_cpu(self) -> bool:
        return self.name == "cpu"

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def has_tf32(self) -> bool:
        return self.name.startswith("sm_") and int(self.name.removeprefix("sm_")) >= 80

    @property
    def has_tma(self) -> bool:
        """Whether it is one of the data-centre cards on which copying tiles with the tensor memory accelerator pays."""
        return self.name in ("sm_90", "sm_100")


# An A100, an RTX 4090, an H100, a B200 and an MI300X.
GPU_TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", 108, 166_912, 32),
        Target("sm_89", 128, 101_376, 32),
        Target("sm_90", 132, 232_448, 32),
        Target("sm_100", 148, 232_448, 32),
        Target("gfx942", 304, 65_536, 64),
    )
}


def device_target(device: torch.device) -> Target:
    """The device itself, whatever is pretended."""
    if device.type != "cuda":
        return _cpu(torch.get_num_threads())
    return _gpu(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _cpu(threads: int) -> Target:
    facts = host.processor()
    # Arm has no model name, and a virtual machine may give the same one to several generations.
    model = facts.get("model name") or f"{platform.machine()} {facts.get('CPU part', '')}".strip()
    vectors = host.native_vectors()
    hardware = f"{model}, {vectors.name}, {threads} thread{'s' * (threads != 1)}"
    core = vectors.lanes, vectors.registers, host.own_cache_bytes()
    return Target("cpu", threads, 0, 0, hardware, *core)


@functools.cache
def _gpu(index: int) -> Target:
    card: Any = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        name, shared_memory, warp_size = card.gcnArchName.split(":")[0], 65_536, card.warp_size
    else:
        name, shared_memory, warp_size = f"sm_{card.major}{card.minor}", card.shared_memory_per_block_optin, 32
    # The count tells a partition of a card from the whole.
    processors = card.multi_processor_count
    return Target(name, processors, shared_memory, warp_size, f"{card.name}, {name}, {processors} multiprocessors")
