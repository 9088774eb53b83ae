"""The private names of torch that this package uses, each with the reason that no public one will do.

A name is bound once, so using it costs nothing extra. One that this torch lacks becomes a stand-in, which raises when
it is used. tests/runtime/test_torch_private.py checks what each one does, and that no other module names one.
"""

from __future__ import annotations

import functools
import pkgutil
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad


def _lacks(name: str) -> str:
    return f"Tilewright needs the private name {name}, which torch {torch.__version__} lacks"


def _stand_in(name: str) -> Any:
    """A class, so that it can be inherited from as well as called."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(_lacks(name))

    return type(name, (), {"__new__": refuse})


def _bind(name: str, otherwise: Any = None) -> Any:
    """`name` is "module:attribute". One that is called while the package is imported needs an `otherwise`."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return otherwise or _stand_in(name.replace(":", "."))


def _reader(name: str) -> Callable[[Any], Any]:
    """For an attribute that only instances have."""

    def read(owner: Any) -> Any:
        if not hasattr(owner, name):
            raise NotImplementedError(_lacks(f"{type(owner).__name__}.{name}"))
        return getattr(owner, name)

    return read


class _Everything(set[str]):
    def isdisjoint(self, other: object) -> bool:
        return False


# Dynamo and tracing

# `torch.compiler.disable` imports Dynamo when it decorates, which takes seconds. This waits for the first call.
disable_dynamo = _bind("torch:_disable_dynamo", otherwise=torch.compiler.disable)
# Lets `torch.export` and checkpointing see the tensors in a class. The public way takes only dataclasses of tensors.
register_pytree_node = _bind(
    "torch.utils._pytree:register_pytree_node",
    otherwise=lambda *_: warnings.warn(_lacks("torch.utils._pytree.register_pytree_node"), stacklevel=2),
)

# After a graph break, Dynamo would trace into a planner. The public ways cost each call a microsecond or more.
set_code_exec_strategy = _bind("torch._C._dynamo.eval_frame:set_code_exec_strategy", otherwise=lambda *_: None)
_SKIP = _bind("torch._C._dynamo.eval_frame:_FrameAction.SKIP")
SKIP_FRAME_AND_CALLEES = _bind("torch._C._dynamo.eval_frame:_FrameExecStrategy", otherwise=lambda *_: None)(
    _SKIP, _SKIP
)

# The dispatcher

# An autograd kernel is made of these three. `torch.library.register_autograd` makes one too, but it more than doubles
# the cost of a small call, and lets `jvp` return zeros.
any_requires_grad = _bind("torch._C:_any_requires_grad")
AutoDispatchBelowAutograd = _bind("torch._C:_AutoDispatchBelowAutograd")
KEYS_BELOW_AUTOGRAD = _bind("torch._C:_after_autograd_keyset")
# "namespace/operator/key" for each kernel that was registered from Python. Nothing public tells as cheaply that a user
# has replaced one of ours.
registered_kernels = _bind("torch.library:_impls", otherwise=_Everything())
# Hides work that only a first call does from selective checkpointing, which matches its two passes by counting.
DisableTorchDispatch = _bind("torch._C:_DisableTorchDispatch")
# Reads a table's weight without coming back to the guard in its `__torch_function__`.
DisableTorchFunctionSubclass = _bind("torch._C:DisableTorchFunctionSubclass")
# Operators refuse `torch.func`'s gradients, and nothing public tells that one is being taken.
are_functorch_transforms_active = _bind("torch._C:_are_functorch_transforms_active")
# -1 outside forward-mode differentiation. `unpack_dual` would cost each call a Python function for each tensor.
forward_ad_level: Callable[[], int] = (
    functools.partial(getattr, forward_ad, "_current_level")
    if hasattr(forward_ad, "_current_level")
    else _stand_in("torch.autograd.forward_ad._current_level")
)

# Autograd

# Tells backward passes apart, and is -1 outside one.
current_graph_task_id = _bind("torch._C:_current_graph_task_id")
# Runs a function when the present backward pass ends, as DistributedDataParallel does.
queue_callback = _bind("torch.autograd:Variable._execution_engine.queue_callback")
# The hooks on a tensor, or None. Nothing public tells whether ours is still among them.
backward_hooks = _reader("_backward_hooks")

# Tensors

# Takes half the time of `torch.empty_strided`, which is a seventh of a small call.
empty_strided_cpu = _bind(
    "torch._C._dynamo.guards:_empty_strided_cpu",
    otherwise=lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu"),
)
# `torch.are_deterministic_algorithms_enabled` wraps it in a Python function, and each call of an operator asks.
is_deterministic = _bind("torch._C:_get_deterministic_algorithms", otherwise=torch.are_deterministic_algorithms_enabled)
# The tensor that this one is a view of, or None.
view_base = _bind("torch:Tensor._base.__get__")
# Reshapes a fresh result without making it a view to autograd, as torch's `matmul` does.
unsafe_view = _bind("torch:ops.aten._unsafe_view.default")
# Copies several tensors with one launch.
foreach_copy_ = _bind("torch:_foreach_copy_")
# Between sorted rows and their offsets in one pass. The public conversions need a whole sparse tensor, with values.
rows_to_offsets = _bind("torch:_convert_indices_from_coo_to_csr")
offsets_to_coordinates = _bind("torch:_convert_indices_from_csr_to_coo")
# Which dimension of a nested tensor is jagged. Its shape cannot tell once other sizes are symbolic too.
jagged_dim = _reader("_ragged_idx")
# Keeps a stream busy for a number of cycles, so that a kernel on the wrong stream runs too early.
cuda_sleep = _bind("torch.cuda:_sleep")
