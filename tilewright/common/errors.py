"""The errors that Tilewright raises on its own account. Operators also raise the types that their torch twins do."""


class TilewrightError(RuntimeError):
    """Base of the errors below. Its message is complete without a traceback."""


class CompileError(TilewrightError):
    """A kernel could not be turned into machine code."""


class UnsupportedOperationError(CompileError):
    """A kernel uses an operation that the CPU compiler lacks."""


class MissingCompilerError(CompileError):
    """No C compiler was found."""


class LaunchError(TilewrightError):
    """A launch was given arguments or a grid that no kernel can run with."""


class KernelAssertionError(TilewrightError):
    """A `tl.device_assert` failed on the CPU."""


class DeadlockError(TilewrightError):
    """Every running program of a launch on the CPU waits for one that has yet to start."""


class MemoryFaultError(TilewrightError):
    """Checked mode caught an access that would be wrong or unordered on a GPU."""
