"""Puts our kernels into torch's dispatcher, and takes them out again."""

from __future__ import annotations

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch

from tilewright.common.errors import CompileError, MemoryFaultError
from tilewright.ops.library import hidden_from_dynamo
from tilewright.runtime import torch_private
from tilewright.serving import replays
from tilewright.serving.composites import require_plain_eager
from tilewright.serving.registry import SERVERS, HandBack, Server
from tilewright.serving.report import Calls, Report

_COMPOSITE_KEY = "CompositeImplicitAutograd"
_calls: Calls = Counter()
_open: list[Enabled] = []
_libraries: list[torch.library.Library] = []
_switching = threading.RLock()


class Enabled:
    """What `enable` returns. As a context manager it undoes that call, and leaves earlier and later ones in force."""

    def __init__(self) -> None:
        self._first: Calls = _calls.copy()
        self._last: Calls | None = None

    def report(self) -> Report:
        """The calls in all threads since `enable`, up to now or to the end of its block."""
        return Report.of((_calls.copy() if self._last is None else self._last) - self._first)

    def __enter__(self) -> Self:
        if self not in _open:
            raise RuntimeError("This tw.enable() has ended. Call it again for another block")
        return self

    def __exit__(self, *_: object) -> None:
        with _switching:
            if self in _open:
                self._last = _calls.copy()
                _open.remove(self)
            while _libraries and not _open:
                torch_private.destroy_library(_libraries.pop())


def enable() -> Enabled:
    """Serves PyTorch's operators on a CPU with our kernels, in the whole process, until `disable` or the block's end.

    Torch's dispatcher has no lock, so switch while no other thread is computing.
    """
    with _switching:
        if not _open:
            _libraries.append(_registered())
            replays.note_start()
        _open.append(enabled := Enabled())
    return enabled


def disable() -> None:
    """Ends every `enable`, and gives PyTorch its own kernels back."""
    with _switching:
        for enabled in _open.copy():
            enabled.__exit__()


@contextmanager
def _replaying_ours() -> Iterator[None]:
    with enable(), replays.settled(True):
        yield


def _registered() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, server in SERVERS.items():
            if (operator := _replaceable(name, server)) is not None:
                kernel = _kernel(name, server, torch.library.get_kernel(operator, "CPU"))
                library.impl(operator, kernel, _COMPOSITE_KEY if server.is_composite else "CPU", with_keyset=True)
    # Others may register on top of ours, and that must neither be refused nor be forgotten when ours go.
    torch_private.forget_kernels(library)
    return library


def _replaceable(name: str, server: Server) -> Any:
    """The operator, unless this torch lacks it or someone else has replaced its kernel."""
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
    keys = "CPU", "AutogradCPU", _COMPOSITE_KEY
    if operator is None or not torch_private.registered_kernels.isdisjoint(f"aten/{name}/{key}" for key in keys):
        return None
    return None if server.is_composite and operator.has_kernel_for_dispatch_key(torch.DispatchKey.CPU) else operator


def _kernel(name: str, server: Server, original: Any) -> Callable[..., Any]:
    serve, is_composite = server
    served = name, None

    @hidden_from_dynamo
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            if is_composite:
                require_plain_eager(keys)
            result = serve(*args, **kwargs)
        except HandBack as refusal:
            (reason,) = refusal.args
        except (CompileError, MemoryFaultError):
            raise
        except (RuntimeError, IndexError, ValueError):
            # Such as an index out of range. PyTorch words the error, if it finds one.
            reason = "our kernel refuses its arguments"
        else:
            _calls[served] += 1
            if is_composite:
                replays.take_along(_replaying_ours)
            return result
        if reason is not None:
            _calls[name, reason] += 1
        return original.call_boxed(keys, *args, **kwargs)

    return kernel
