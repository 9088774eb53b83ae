"""Drop-in PyTorch operators, layers and optimizers, written once in Triton for GPUs and CPUs."""

import importlib
from typing import TYPE_CHECKING, Any

from tilewright import _startup

__version__ = "0.1.0"
__all__ = ["checkpoint", "disable", "enable", "nn", "ops", "optim", "triton"]

# A program needs the imports now: they register `torch.ops.tilewright`, which an exported model calls. The command
# must not wait seconds for torch to show its help.
if TYPE_CHECKING or not _startup.is_the_command():
    from tilewright import checkpoint, nn, ops, optim, triton
    from tilewright.serving import disable, enable
else:

    def __getattr__(name: str) -> Any:
        """For a user's own script that has the command's name."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name in ("disable", "enable"):
            return getattr(importlib.import_module(f"{__name__}.serving"), name)
        return importlib.import_module(f"{__name__}.{name}")
