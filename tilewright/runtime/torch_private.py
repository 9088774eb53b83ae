"""The private names of torch that this package uses, each with the reason that no public one will do.

A name is bound once, so using it costs nothing extra. One that this torch lacks becomes a stand-in, which raises when
it is used. tests/runtime/test_torch_private.py checks what each one does, and that no other module names one.
"""

from __future__ import annotations

import functools
import pkgutil
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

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
        return _stand_in(name.replace(":", ".")) if otherwise is None else otherwise


def _reader(name: str) -> Callable[[Any], Any]:
    """For an attribute that only instances have."""

    def read(owner: Any) -> Any:
        try:
            return getattr(owner, name)
        except AttributeError:
            raise NotImplementedError(_lacks(f"{type(owner).__name__}.{name}")) from None

    return read


class _Everything(set[str]):
    def isdisjoint(self, other: object) -> bool:
        return False


def _writer(name: str) -> Callable[[Any, Any], None]:
    read = _reader(name)

    def write(owner: Any, value: Any) -> None:
        read(owner)
        # Past `__setattr__`, in which a wrapper may hand the value to what it wraps.
        object.__setattr__(owner, name, value)

    return write


# Dynamo and tracing

# `torch.compiler.disable` imports Dynamo when it decorates, which takes seconds. This waits for the first call.
disable_dynamo = _bind("torch:_disable_dynamo", otherwise=torch.compiler.disable)
# Lets `torch.export` and checkpointing see the tensors in a class. The public way takes only dataclasses of tensors.
register_pytree_node = _bind(
    "torch.utils._pytree:register_pytree_node",
    otherwise=lambda *_: warnings.warn(_lacks("torch.utils._pytree.register_pytree_node"), stacklevel=2),
)
# Until this is imported, nothing is being compiled.
DYNAMO_MODULE = "torch._dynamo"
# The class of `torch.compile(module)`, by its module and name: importing it would import Dynamo.
COMPILED_WRAPPER = ("torch._dynamo.eval_frame", "OptimizedModule")


def assume_constant_result(function: Any) -> Any:
    """What the one in `torch.compiler` does, without importing Dynamo."""
    function._dynamo_marked_constant = True
    return function


# After a graph break, Dynamo would trace into a planner. The public ways cost each call a microsecond or more.
_set_strategy, _Strategy, _SKIP = (
    _bind(f"torch._C._dynamo.eval_frame:{name}", otherwise=False)
    for name in ("set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction.SKIP")
)
if False in (_set_strategy, _Strategy, _SKIP):
    set_code_exec_strategy, SKIP_FRAME_AND_CALLEES = lambda *_: None, None
else:
    set_code_exec_strategy, SKIP_FRAME_AND_CALLEES = _set_strategy, _Strategy(_SKIP, _SKIP)

# Inductor. These are bound late, because their modules are slow to import.


def inductor_compiler() -> Any:
    """The class whose `triton` method hands a kernel to another process. Nothing public keeps one device's here."""
    return _bind("torch._inductor.async_compile:AsyncCompile")


def compiling_in_this_process() -> Any:
    return _bind("torch._inductor.config:patch")(compile_threads=1)


def forget_what_triton_can_do() -> None:
    """Torch asks once which backends Triton has."""
    for answer in vars(_bind("torch.utils:_triton")).values():
        if hasattr(answer, "cache_clear"):
            answer.cache_clear()


# The dispatcher

# Sees each tensor that is allocated, in backward passes too, where a `TorchFunctionMode` is off.
TorchDispatchMode: Any = _bind("torch.utils._python_dispatch:TorchDispatchMode")
# How many such modes are on. A launch that goes through no operator would be hidden from them.
dispatch_modes = _bind("torch._C:_len_torch_dispatch_stack")
# An autograd kernel is made of these two. `torch.library.register_autograd` makes one too, but it more than doubles
# the cost of a small call, and lets `jvp` return zeros.
AutoDispatchBelowAutograd = _bind("torch._C:_AutoDispatchBelowAutograd")
KEYS_BELOW_AUTOGRAD = _bind("torch._C:_after_autograd_keyset")
# "namespace/operator/key" for each kernel that was registered from Python. Nothing public tells as cheaply that a user
# has replaced one of ours.
registered_kernels = _bind("torch.library:_impls", otherwise=_Everything())
# Takes a library's kernels out of the dispatcher now. In public, that waits for the last reference to it.
destroy_library = _bind("torch.library:Library._destroy")
_kernels_of = _reader("_op_impls")


def forget_kernels(library: torch.library.Library) -> None:
    """Takes its names out of `registered_kernels`, which torch keeps as a set and not as a count."""
    registered_kernels.difference_update(_kernels_of(library))
    _kernels_of(library).clear()


# Which kernel torch would run for a convolution, and the format of its result. Nothing public tells without running it.
conv_backend = _bind("torch._C:_select_conv_backend")
conv_memory_format = _bind("torch._C:_conv_determine_backend_memory_format")
# Torch's attention from products. The public way to choose it sets a flag for all threads.
attention_by_products = _bind("torch:_scaled_dot_product_attention_math")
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
# Whether the present backward pass retains its graph, whose rows a tiered table must then leave in place.
is_graph_kept = _bind("torch._C:_autograd._get_current_graph_task_keep_graph")
# The hooks on a tensor, or None. Nothing public tells whether ours is still among them.
backward_hooks, set_backward_hooks = _reader("_backward_hooks"), _writer("_backward_hooks")
# The shape that a leaf had when its node was made. A table that has grown since must still send that one.
input_metadata = _reader("_input_metadata")
# Raises for a leaf whose gradient `torch.autograd.grad` is to return, which a sharded table cannot give.
will_engine_execute_node = _bind("torch._C:_will_engine_execute_node")
# Checkpointing tells a region neither that it will be repeated, nor which of its calls a repeat belongs to. The first
# two show whether it may be, and the numbers of autograd's nodes put calls in order. All are only read.
is_forward_grad_enabled = _bind("torch._C:_is_fwd_grad_enabled")
saved_tensors_hooks = _bind("torch._C:_autograd._top_saved_tensors_default_hooks")
current_node = _bind("torch._C:_current_autograd_node")
next_node_number = _bind("torch.autograd:_get_sequence_nr")
_node_number_method = _reader("_sequence_nr")


_pop_hooks = _bind("torch._C:_autograd._pop_saved_tensors_default_hooks")
_push_hooks = _bind("torch._C:_autograd._push_saved_tensors_default_hooks")
_RegionOfCheckpoint = _bind("torch.utils.checkpoint:_CheckpointFrame")


def checkpointed_regions() -> list[Any]:
    """The open ones that are not reentrant, each with its `recompute_fn`. Only their hooks' closures lead to them."""
    stack = []
    while (hooks := saved_tensors_hooks(False)) is not None:
        stack.append(hooks)
        _pop_hooks()
    for hooks in reversed(stack):
        _push_hooks(*hooks)
    own = (unpack for _, unpack in stack if getattr(unpack, "__module__", None) == "torch.utils.checkpoint")
    held = (cell.cell_contents for unpack in own for cell in unpack.__closure__ or ())
    return [each for each in held if isinstance(each, _RegionOfCheckpoint)]


def node_number(node: Any) -> int:
    return _node_number_method(node)()


# Tensors

# Takes half the time of `torch.empty_strided`, which is a seventh of a small call.
empty_strided_cpu = _bind(
    "torch._C._dynamo.guards:_empty_strided_cpu",
    otherwise=lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu"),
)
# `torch.are_deterministic_algorithms_enabled` wraps it in a Python function, and each call of an operator asks.
is_deterministic = _bind("torch._C:_get_deterministic_algorithms", otherwise=torch.are_deterministic_algorithms_enabled)
# One launch for many tensors.
zero_all, divide_all = _bind("torch:_foreach_zero_"), _bind("torch:_foreach_div_")
# False for the batch of gradients in a vectorised backward pass.
has_storage = _bind("torch._C:_has_storage")
# How often a tensor was changed in place. Saving it would tell too, but only in the first backward pass.
tensor_version = _reader("_version")
# The tensor that this one is a view of, or None.
view_base = _bind("torch:Tensor._base.__get__")
# Reshapes a fresh result without making it a view to autograd, as torch's `matmul` does.
unsafe_view = _bind("torch:ops.aten._unsafe_view.default")
# Between sorted rows and their offsets in one pass. The public conversions need a whole sparse tensor, with values.
rows_to_offsets = _bind("torch:_convert_indices_from_coo_to_csr")
offsets_to_coordinates = _bind("torch:_convert_indices_from_csr_to_coo")
# Which dimension of a nested tensor is jagged. Its shape cannot tell once other sizes are symbolic too.
jagged_dim = _reader("_ragged_idx")
# Keeps a stream busy for a number of cycles, so that a kernel on the wrong stream runs too early.
cuda_sleep = _bind("torch.cuda:_sleep")
# The benchmark's fastest peer on a CPU. The public way, through `to_mkldnn`, copies each operand and the result.
onednn_linear = _bind("torch:ops.mkldnn._linear_pointwise.default")


def quantized_tensor(storage: torch.UntypedStorage, dtype: torch.dtype, *geometry_and_scheme: Any) -> torch.Tensor:
    """No public function makes one from its integers. The name of this one is part of `torch.save`'s format."""
    typed = torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
    return _bind("torch._utils:_rebuild_qtensor")(typed, *geometry_and_scheme, False, None)


def local_shape_and_offset(tensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Where this rank's part of a DTensor lies. It is bound late, because its module is slow to import."""
    locate = _bind("torch.distributed.tensor._utils:compute_local_shape_and_global_offset")
    return locate(tensor.shape, tensor.device_mesh, tensor.placements)


# Modules

# Torch's `update_bn` and `convert_sync_batchnorm`, and other libraries, recognise norms by these classes.
if TYPE_CHECKING:
    BatchNormBase = torch.nn.modules.batchnorm._BatchNorm
    NormBase = torch.nn.modules.batchnorm._NormBase
else:
    BatchNormBase = _bind("torch.nn.modules.batchnorm:_BatchNorm")
    NormBase = _bind("torch.nn.modules.batchnorm:_NormBase")
# Hooks can be added in public, but not listed. A checkpoint runs the load hooks itself, and watches what they do.
load_pre_hooks, set_load_pre_hooks = _reader("_load_state_dict_pre_hooks"), _writer("_load_state_dict_pre_hooks")
load_post_hooks = _reader("_load_state_dict_post_hooks")
forward_pre_hooks = _reader("_forward_pre_hooks")
# Fusion must not skip the call of a module that a hook would see.
has_any_global_hook = _bind("torch.nn.modules.module:_has_any_global_hook")
# The buffers that a state dict leaves out. Only making one tells in public, and that runs the user's code.
non_persistent_names = _reader("_non_persistent_buffers_set")
# What a convolution gives to `pad` for modes other than zeros, with `padding="same"` worked out.
padding_by_side = _reader("_reversed_padding_repeated_twice")
# An RNN holds weak references to its weights, which `swap_tensors` refuses. These drop them and make them anew.
set_flat_weight_refs = _writer("_flat_weight_refs")
init_flat_weights = _bind("torch.nn:RNNBase._init_flat_weights")


def has_call_hooks(module: torch.nn.Module) -> bool:
    """Whether calling this module does more than `forward`, global hooks aside. Fusion asks in each call."""
    try:
        if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
            return True
        return module._compiled_call_impl is not None
    except AttributeError as error:
        raise NotImplementedError(_lacks("of a Module's hooks")) from error


# Distributed training

# The only way to keep DistributedDataParallel away from a parameter.
IGNORED_BY_DDP = "_ddp_params_and_buffers_to_ignore"
# The tensors in a model's output, exactly as DistributedDataParallel finds them.
find_tensors = _bind("torch.nn.parallel.distributed:_find_tensors")
# The base of the activation checkpointing wrappers, by its module and name. It has no public path.
ACTIVATION_WRAPPER = ("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "ActivationWrapper")


def is_managed_by_fsdp(module: torch.nn.Module) -> bool:
    """`FSDPModule` marks only the modules given to `fully_shard`, and not those inside them."""
    return getattr(module, "_is_fsdp_managed_module", False)


def calling_scaler() -> torch.amp.GradScaler | None:
    """The `GradScaler` whose `step` is running, for the rare steps in which ranks must correct or refuse it.

    A scaler leaves no reference to itself on an optimizer, and no trace at all on torch's SGD. Only the stack tells.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "step")
    callers = (frame.f_locals.get("self") for frame in frames)
    return next((each for each in callers if isinstance(each, torch.amp.GradScaler) and each.is_enabled()), None)


# Where a `GradScaler` notes overflows. It has no public way to learn of another rank's.
found_inf_per_device = _bind("torch.amp:GradScaler._found_inf_per_device")
