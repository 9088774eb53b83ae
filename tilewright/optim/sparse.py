"""What the sparse optimizers share: the loop of a step, and the state of a table."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.common.state_names import state_shape
from tilewright.kernels.tiling.sizes import accumulator_dtype
from tilewright.optim.fused import FusedOptimizer, loss_from
from tilewright.optim.row_update import RowUpdates
from tilewright.optim.sparse_gradients import Gradient, agree_across_shards, check_layout, shard_group_of
from tilewright.runtime.pages import in_huge_pages
from tilewright.runtime.torch_private import calling_scaler, disable_dynamo, found_inf_per_device
from tilewright.tables.journal import run_together
from tilewright.tables.protection import journals_of, unprotected
from tilewright.tables.store import Store
from tilewright.tables.table import KeyedTable, tables_by_weight

_NEVER_NEGATIVE = ("lr", "lr_decay", "weight_decay", "initial_accumulator_value", "eps", "l1", "l2", "beta")


class _Table(NamedTuple):
    """`gradient` is the most that any rank has, so `param.grad` may be None here."""

    param: Tensor
    store: Store | None
    gradient: Gradient


class SparseOptimizer(FusedOptimizer):
    """Comes first among a class's bases. As in `torch.optim.SparseAdam`, a table's step count is an int."""

    follows_tables = True
    meets_other_ranks = True
    skipped_last_step = False
    _counts_empty_gradients = True

    def _initial_state(self, group: dict[str, Any]) -> dict[str, float]:
        """The names of a table's state, and the value at which each starts. In a hash table all start at zero."""
        raise NotImplementedError

    def _row_operator(self, group: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _settings(self, group: dict[str, Any], are_hashed: bool) -> list[Any]:
        """Those that the operator takes after the gradient's factor and the learning rate."""
        raise NotImplementedError

    def _update_dense(self, group: dict[str, Any], params: list[Tensor], unscale: float) -> None:
        """As tables, all of whose rows are touched."""
        self._update_tables(group, [_Table(param, None, Gradient.PRESENT) for param in params], unscale)

    def _add_defaults(self, **defaults: Any) -> None:
        self._check_group(defaults)
        self.defaults.update(defaults)
        for group in self.param_groups:
            group.update(defaults | group)

    def _check_group(self, group: dict[str, Any]) -> None:
        for name in _NEVER_NEGATIVE:
            if not group.get(name, 0.0) >= 0:
                raise ValueError(f"Invalid {name} value: {group[name]}")

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler itself would refuse float16 gradients, and could skip a collective step on only some ranks."""
        tables = tables_by_weight()
        return any(each.dtype == torch.float16 or shard_group_of(each, tables) is not None for each in self._params())

    @disable_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        # Each read of a hash table's `grad` would otherwise pass through the guard on its weight.
        # The locks keep other threads from using a gradient while it is freed.
        with unprotected():
            run_together(journals_of(self._params()), super().zero_grad, set_to_none)

    @disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. `closure` is called first, and its result returned."""
        loss = loss_from(closure)
        tables, params = tables_by_weight(), self._params()
        with unprotected():
            if any(param.is_cuda for param in params) and torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    f"A CUDA graph would fix the step count of {type(self).__name__}. Call step() outside the graph"
                )
        overflowed_here = bool(getattr(self, "found_inf", False))
        agreed, overflowed = agree_across_shards(self, params, tables, overflowed_here)
        with unprotected():
            work = [self._sort_by_gradient(group, tables, agreed) for group in self.param_groups]
        self.skipped_last_step = overflowed
        if overflowed:
            if not overflowed_here and (scaler := calling_scaler()) is not None:
                # Another rank is about to lower its scale, and gradients of different scales could not be averaged.
                found_inf_per_device(scaler, self)[torch.device("cpu")] = torch.ones((), device="cpu")
            return loss
        grad_scale = getattr(self, "grad_scale", None)
        unscale = 1.0 if grad_scale is None else 1 / float(grad_scale)
        with torch.no_grad():
            for group, (sparse, dense) in zip(self.param_groups, work, strict=True):
                if sparse:
                    journals = [each.store.journal for each in sparse if each.store is not None]
                    with unprotected():
                        run_together(journals, self._update_tables, group, sparse, unscale)
                if dense:
                    self._update_dense(group, dense, unscale)
        return loss

    def _sort_by_gradient(
        self, group: dict[str, Any], tables: Mapping[int, KeyedTable], agreed: Mapping[int, Gradient]
    ) -> tuple[list[_Table], list[Tensor]]:
        """The parameters with sparse gradients, and those with dense ones."""
        self._check_group(group)
        sparse, dense = [], []
        for param in group["params"]:
            grad, store = param.grad, table.store if (table := tables.get(id(param))) is not None else None
            if grad is not None:
                self._check_gradient(param, grad, store)
            if grad is not None and not grad.is_sparse:
                dense.append(param)
            elif gradient := agreed.get(id(param)) or Gradient.of(grad):
                sparse.append(_Table(param, store, gradient))
        return sparse, dense

    def _check_gradient(self, param: Tensor, grad: Tensor, store: Store | None) -> None:
        if not grad.is_sparse:
            check_layout(type(self).__name__, grad)
            if store is not None:
                raise RuntimeError(
                    f"{type(self).__name__} got a dense gradient for a hash table. Read the table only by lookups; "
                    "`weight_decay` can replace a penalty on its whole weight"
                )
        if store is not None and len(store.optimizers) > 1 and self.state.get(param) and self._was_displaced(store):
            raise RuntimeError(
                "A HashEmbedding holds one optimizer's moments, and another optimizer has used them since this "
                f"{type(self).__name__} last did. Give the table to one optimizer, and step that for each loss"
            )

    def _was_displaced(self, store: Store) -> bool:
        return any(each() is self for each in store.optimizers[:-1])

    def _update_tables(self, group: dict[str, Any], tables: list[_Table], unscale: float) -> None:
        initial, updates, stepped = self._initial_state(group), RowUpdates(), []
        for param, store, gradient in tables:
            state = self.state[param]
            moments = self._moments_of(param, state, store, initial)
            if gradient == Gradient.PRESENT or self._counts_empty_gradients:
                updates.add(param, store, moments, step := int(state["step"]) + 1)
                stepped.append((state, step))

        def settings(are_hashed: bool) -> list[float]:
            grad_factor = -unscale if group["maximize"] else unscale
            return [float(each) for each in (grad_factor, group["lr"], *self._settings(group, are_hashed))]

        updates.apply(self._row_operator(group), settings)
        for state, step in stepped:
            state["step"] = step

    def _moments_of(
        self, param: Tensor, state: dict[str, Any], store: Store | None, initial: dict[str, float]
    ) -> list[Tensor]:
        """Those of a hash table belong to it, because they grow with it."""
        if store is not None:
            if not state:
                store.clear_moments()
            own: weakref.ref[torch.optim.Optimizer] = weakref.ref(self)
            if store.optimizers != [own]:
                store.optimizers = [*(each for each in store.optimizers if each() not in (None, self)), own]
            row_moments = store.moments_for_step(list(initial))
            state.setdefault("step", 0)
            return row_moments
        dtype = accumulator_dtype(param.dtype)
        for name in initial:
            if name not in state:
                shape = state_shape(name, param.shape)
                like = param if shape == param.shape else param.new_empty(shape)
                state[name] = in_huge_pages(torch.empty_like(like, dtype=dtype)).fill_(initial[name])
            # Torch's optimizer, and a step on a dense gradient, keep the moments of a 16-bit table in 16 bits.
            state[name] = state[name].to(dtype)
        state.setdefault("step", 0)
        return [state[name] for name in initial]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Options that torch's optimizer lacks stay as they were."""
        options = [dict(group) for group in self.param_groups]

        def restore(_: torch.optim.Optimizer) -> None:
            for group, before in zip(self.param_groups, options, strict=True):
                group.update({name: before[name] for name in self.defaults if name in before and name not in group})

        # As a hook, this finishes before the user's post-hooks.
        with self.register_load_state_dict_post_hook(restore, prepend=True):
            super().load_state_dict(state_dict)
