"""What the dense optimizers share: the loop of a step, loading, and turning parameters into a kernel's tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.common.tensors import is_distributed
from tilewright.optim.wide_state import drop_idle_master, masters_of, unrounded
from tilewright.runtime.torch_private import disable_dynamo

_PLAIN = (Tensor, torch.nn.Parameter)


class FusedOptimizer(torch.optim.Optimizer):
    """Comes before torch's optimizer among a class's bases, and replaces its `step`."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._check_group(self.defaults | param_group)
        super().add_param_group(param_group)

    # Torch's step breaks the graph too. Tracing this one would gain no fusion, and recompile for each learning rate.
    @disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. `closure` is called first, and its result returned."""
        loss = loss_from(closure)
        # GradScaler sets these two around the step of an optimizer that was made with `fused=True`.
        scaling = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        with torch.no_grad():
            for group in self.param_groups:
                self._check_group(group)
                if params := [param for param in group["params"] if param.grad is not None]:
                    self._update(group, params, *scaling)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, but the float32 state of a 16-bit parameter is not rounded."""
        loaded: dict[str, Any] = {}

        def restore(_: torch.optim.Optimizer) -> None:
            for saved_group, group in zip(loaded["param_groups"], self.param_groups, strict=True):
                for number, param in zip(saved_group["params"], group["params"], strict=True):
                    if entries := unrounded(param, loaded["state"].get(number, {})):
                        self.state[param].update(entries)

        # As hooks, these see what the user's pre-hooks made of the dict, and finish before the user's post-hooks.
        with (
            self.register_load_state_dict_pre_hook(lambda _, final: loaded.update(final)),
            self.register_load_state_dict_post_hook(restore, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Every way of loading ends here."""
        for group in state["param_groups"]:
            for param in group["params"]:
                if entries := state["state"].get(param):
                    self._accept_state(param, entries, group)
        super().__setstate__(state)

    def _accept_state(self, param: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        drop_idle_master(param, state)

    def _masters(self, params: Sequence[Tensor]) -> list[Tensor]:
        return local_tensors(masters_of(params, self.state))

    def _update(
        self, group: dict[str, Any], params: list[Tensor], grad_scale: Tensor | None, found_inf: Tensor | None
    ) -> None:
        raise NotImplementedError

    def _check_group(self, group: dict[str, Any]) -> None:
        if group["differentiable"]:
            name = type(self).__name__
            raise RuntimeError(f"Tilewright's {name} does not support differentiable=True. Use torch.optim.{name}")

    def _dense(self, grad: Tensor) -> Tensor:
        raise RuntimeError(f"Tilewright's {type(self).__name__} does not support sparse gradients")

    def _gradients(self, params: Sequence[Tensor]) -> list[Tensor]:
        grads = []
        for param in params:
            grad: Any = param.grad
            if grad.layout != torch.strided:
                grad = self._dense(grad)
            if type(grad) not in _PLAIN or grad.is_complex():
                grad = _local(_placed_like(grad, param) if is_distributed(grad) else grad.resolve_conj())
            grads.append(grad)
        return grads


def loss_from(closure: Callable[[], Any] | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


def local_tensors(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Tensors about to be updated. A DTensor becomes this rank's shard, and a complex tensor its pairs of reals."""
    return [each if type(each) in _PLAIN and not each.is_complex() else _local(each, written=True) for each in tensors]


def tensor_and_number(setting: float | Tensor) -> tuple[Tensor | None, float]:
    """The two arguments by which an operator takes a hyperparameter."""
    return (setting, 0.0) if isinstance(setting, Tensor) else (None, float(setting))


def _local(tensor: Any, written: bool = False) -> Tensor:
    if is_distributed(tensor):
        if written:
            # The operator sees only the shard, which counts its versions separately.
            torch.autograd.graph.increment_version(tensor)
        tensor = tensor.to_local()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _placed_like(grad: Any, param: Any) -> Tensor:
    """The gradient of a replicated parameter may still be a partial sum."""
    return grad if grad.placements == param.placements else grad.redistribute(placements=param.placements)
