"""Run, check and audit any Triton kernel without a GPU."""

from tilewright.common.errors import (
    DeadlockError,
    KernelAssertionError,
    MemoryFaultError,
    UnsupportedOperationError,
)
from tilewright.triton.auditing import audit
from tilewright.triton.explaining import explain
from tilewright.triton.switch import checked, disable, enable

__all__ = [
    "DeadlockError",
    "KernelAssertionError",
    "MemoryFaultError",
    "UnsupportedOperationError",
    "audit",
    "checked",
    "disable",
    "enable",
    "explain",
]
