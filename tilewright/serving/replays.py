"""Checkpointing runs a region again during backward. Its composites must be what they were in the first run.

Otherwise dropout would draw another mask. So a region that met a composite takes the switch along to its second run.
"""

from __future__ import annotations

import inspect
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from tilewright.runtime import torch_private

Switch = Callable[[], Any]
_MARK = "takes_tilewright_along"


class _Thread(threading.local):
    # Whether composites are ours, where that has been settled.
    is_ours: bool | None = None


_thread = _Thread()
# The thread that turned the switch on, and the number of its next autograd node at that time.
_start = [0, 0]


def note_start() -> None:
    _start[:] = threading.get_ident(), torch_private.next_node_number()


@contextmanager
def settled(is_ours: bool) -> Iterator[None]:
    before, _thread.is_ours = _thread.is_ours, is_ours
    try:
        yield
    finally:
        _thread.is_ours = before


def must_be_pytorchs() -> bool:
    """As it must in the backward pass of a graph that is older than the switch."""
    if _thread.is_ours is not None:
        return not _thread.is_ours
    node = torch_private.current_node()
    return node is not None and threading.get_ident() == _start[0] and torch_private.node_number(node) < _start[1]


def take_along(switch: Switch) -> None:
    """Each checkpointed region that is open now will be run again inside `switch()`, which is also a decorator."""
    for region in torch_private.checkpointed_regions():
        if not hasattr(region, _MARK):
            setattr(region, _MARK, True)
            region.recompute_fn = switch()(region.recompute_fn)
    # The reentrant kind, and other libraries' kinds, are autograd functions.
    if not (torch_private.is_forward_grad_enabled() or torch.is_inference_mode_enabled()):
        for ctx in _running_functions():
            if not hasattr(ctx, _MARK):
                setattr(ctx, _MARK, True)
                _replay_around(ctx, switch)


def _running_functions() -> Iterator[Any]:
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            if isinstance(ctx := frame.f_locals.get(code.co_varnames[0]), torch.autograd.function.FunctionCtx):
                yield ctx


def _replay_around(node: Any, switch: Switch) -> None:
    stack = ExitStack()
    node.register_prehook(lambda _: stack.enter_context(switch()))
    node.register_hook(lambda *_: stack.close())
