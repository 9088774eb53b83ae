"""Register operators in `torch.ops.tilewright`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from tilewright.runtime import torch_private
from tilewright.runtime.executor import planned
from tilewright.runtime.torch_private import forward_ad_level, registered_kernels

_library = torch.library.Library("tilewright", "DEF")
_KERNEL_KEY = "CompositeExplicitAutograd"
# What an autograd kernel is given when no mode, subclass, tracer or lazy negation has work to do below it.
_PLAIN_KEYS = frozenset(
    torch.DispatchKeySet(device).add(autograd).raw_repr()
    for device, autograd in (
        (torch.DispatchKey.CPU, torch.DispatchKey.AutogradCPU),
        (torch.DispatchKey.CUDA, torch.DispatchKey.AutogradCUDA),
    )
)


def define(
    schema: str,
    *,
    run: Callable[..., Any],
    fake: Callable[..., Any] | None = None,
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
    reads_back: bool = False,
) -> Any:
    """Define an operator whose arguments are all positional, with no defaults.

    `run` is a `planned` function, which is also its own fake. If the launches depend on data, `run` is an ordinary
    function that calls planned ones, and `fake` allocates its results.

    `save(ctx, output, *args)` keeps what `backward(ctx, *grads)` needs. That returns the gradients of the leading
    arguments, and gets None for an output that was not used. An operator without `backward` raises an error when a
    gradient reaches it. The schema marks the arguments that are mutated, and a name that ends in `_` also keeps the
    operator out of autograd. One that `reads_back` a value from a GPU is kept out of Inductor's CUDA graphs.
    """
    if "[]" in schema.rpartition("->")[2]:
        raise ValueError(f"Autograd cannot see into a list of results. Return a tuple from {schema}")
    tags = [torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe] if reads_back else [torch.Tag.pt2_compliant_tag]
    name = _library.define(schema, tags=tags)
    operator = getattr(torch.ops.tilewright, name).default
    _library.impl(name, hidden_from_dynamo(lambda *args: run(*args)), _KERNEL_KEY)
    # From here on, the name can only be that of a kernel which has replaced this one.
    registered_kernels.discard(f"tilewright/{name}/{_KERNEL_KEY}")
    torch.library.register_fake(operator, run.fake if isinstance(run, planned) else fake, lib=_library)
    if not name.endswith("_"):
        kernel = _autograd_kernel(schema, operator, run, _recorder(name, save, backward))
        _library.impl(name, kernel, "Autograd", with_keyset=True)
    return operator


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    torch_private.set_code_exec_strategy(function.__code__, torch_private.SKIP_FRAME_AND_CALLEES)
    return function


def between_graphs(run: Callable[..., Any]) -> Callable[..., Any]:
    """Like `torch.compiler.disable`, for code that may run before Dynamo is imported, which takes seconds.

    Elsewhere use `disable_dynamo`, which imports it on the first call but keeps a public function's signature.
    """
    disabled = torch_private.disable_dynamo(run)

    def call(*args: Any) -> Any:
        return disabled(*args) if torch_private.DYNAMO_MODULE in sys.modules else run(*args)

    return call


def _recorder(name: str, save: Callable[..., None] | None, backward: Callable[..., Any] | None) -> Callable[..., Any]:
    """`record(*args, compute)` gives `compute(*args)` a place in the autograd graph."""

    def forward(ctx: Any, *args: Any) -> Any:
        output = args[-1](*args[:-1])
        ctx.set_materialize_grads(False)
        if save is not None:
            save(ctx, output, *args[:-1])
        return output

    def differentiate(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if backward is None:
            raise NotImplementedError(
                f"tilewright.{name} has no derivative. Second derivatives exist for the dense operators, except "
                "attention, embedding_bag and linear_cross_entropy, and for sparse products and convolutions."
            )
        is_unused = grads[0] is None and all(grad is None for grad in grads)
        found = () if is_unused else backward(ctx, *grads)
        found = found if isinstance(found, tuple) else (found,)
        return found + (None,) * (len(ctx.needs_input_grad) - len(found))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
    function: Any = type("Tilewright" + name.title().replace("_", ""), (torch.autograd.Function,), methods)
    # What `Function.apply` adds serves torch.func, which never gets this far.
    return super(torch.autograd.Function, function).apply


def _autograd_kernel(schema: str, operator: Any, run: Callable[..., Any], record: Callable[..., Any]) -> Any:
    name, _, parameters = schema.rpartition(") ->")[0].partition("(")
    tensors = [at for at, each in enumerate(parameters.split(", ")) if each.split()[0] in ("Tensor", "Tensor?")]
    replacements = tuple(
        f"tilewright/{name}/{key}" for key in ("CPU", "CUDA", _KERNEL_KEY, _KERNEL_KEY + "NonFunctional")
    )

    def redispatch(keys: Any, *args: Any) -> Any:
        with torch_private.AutoDispatchBelowAutograd():
            return operator.redispatch(keys & torch_private.KEYS_BELOW_AUTOGRAD, *args)

    @hidden_from_dynamo
    def kernel(keys: Any, *args: Any) -> Any:
        if forward_ad_level() >= 0 and any(map(_has_tangent, args)):
            raise NotImplementedError(f"tilewright.{name} does not support forward-mode differentiation, such as jvp")
        # Going back to the dispatcher would double the cost of a call, and is needless if `run` is all that is left.
        if keys.raw_repr() in _PLAIN_KEYS and registered_kernels.isdisjoint(replacements):
            compute = run.execute if type(run) is planned else run
        else:
            compute = functools.partial(redispatch, keys)
        for position in tensors:
            if (tensor := args[position]) is not None and tensor.requires_grad and torch.is_grad_enabled():
                break
        else:
            return compute(*args)
        if torch_private.are_functorch_transforms_active():
            raise NotImplementedError(f"tilewright.{name} does not support torch.func's gradients. Use torch.autograd")
        return record(*args, compute)

    return kernel


def _has_tangent(argument: Any) -> bool:
    return isinstance(argument, torch.Tensor) and forward_ad.unpack_dual(argument).tangent is not None
