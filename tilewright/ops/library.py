"""Register operators in `torch.ops.tilewright`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from tilewright.ops.shortcut import add_shortcut, hidden_from_dynamo

_library = torch.library.Library("tilewright", "DEF")


def define(
    schema: str,
    *,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
    reads_back: bool = False,
) -> Any:
    """Define an operator whose arguments are all positional, with no defaults.

    `save(ctx, output, *args)` keeps what `backward(ctx, *grads)` needs. That returns the gradients of the leading
    arguments, and gets None for an output that was not used. An operator without `backward` raises an error when a
    gradient reaches it. The schema marks the arguments that are mutated, and a name that ends in `_` also keeps the
    operator out of autograd. One that `reads_back` a value from a GPU is kept out of Inductor's CUDA graphs.

    `run` must depend only on its arguments. Unless it mutates one, repeated calls on a CPU may replay its allocations
    and launches without running its Python (runtime/cpu/replay.py).
    """
    if "[]" in schema.rpartition("->")[2]:
        raise ValueError(f"Autograd cannot see into a list of results. Return a tuple from {schema}")
    tags = [torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe] if reads_back else [torch.Tag.pt2_compliant_tag]
    name = _library.define(schema, tags=tags)
    operator = getattr(torch.ops.tilewright, name).default
    _library.impl(name, hidden_from_dynamo(lambda *args: run(*args)), "CompositeExplicitAutograd")
    torch.library.register_fake(operator, fake, lib=_library)
    record = None
    if not name.endswith("_"):
        record = _recorder(name, save, backward)
        _library.impl(name, _autograd_kernel(name, operator, record), "Autograd", with_keyset=True)
    add_shortcut(operator, run, record)
    return operator


def between_graphs(run: Callable[..., Any]) -> Callable[..., Any]:
    """Like `torch.compiler.disable`, for code that may run before Dynamo is imported, which takes seconds.

    Elsewhere use `torch._disable_dynamo`, which imports it on the first call but keeps a public function's signature.
    """
    disabled = torch._disable_dynamo(run)

    def call(*args: Any) -> Any:
        return disabled(*args) if "torch._dynamo" in sys.modules else run(*args)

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
                f"tilewright.{name} has no derivative. Second derivatives exist for dense and sparse matrix "
                "products, convolutions, activations, gates, average pooling and embedding."
            )
        found = backward(ctx, *grads) if any(grad is not None for grad in grads) else ()
        found = found if isinstance(found, tuple) else (found,)
        return found + (None,) * (len(ctx.needs_input_grad) - len(found))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
    function: Any = type("Tilewright" + name.title().replace("_", ""), (torch.autograd.Function,), methods)
    # What `Function.apply` adds serves torch.func, which never gets this far.
    return super(torch.autograd.Function, function).apply


def _autograd_kernel(name: str, operator: Any, record: Callable[..., Any]) -> Callable[..., Any]:
    """Stands in for `torch.library.register_autograd`, which costs more per call and lets `jvp` return zeros."""

    def kernel(keys: Any, *args: Any) -> Any:
        def below_autograd(*args: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return operator.redispatch(keys & torch._C._after_autograd_keyset, *args)

        if forward_ad._current_level >= 0 and any(map(_has_tangent, args)):
            raise NotImplementedError(f"tilewright.{name} does not support forward-mode differentiation, such as jvp")
        if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*args)):
            return below_autograd(*args)
        if torch._C._are_functorch_transforms_active():
            raise NotImplementedError(f"tilewright.{name} does not support torch.func's gradients. Use torch.autograd")
        return record(*args, below_autograd)

    return kernel


def _has_tangent(argument: Any) -> bool:
    return isinstance(argument, torch.Tensor) and forward_ad.unpack_dual(argument).tangent is not None
