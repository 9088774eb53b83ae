"""What the sparse optimizers share: the loop of a step, and the state of a table."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tilewright.common.state_names import state_shape
from tilewright.kernels.tiling.sizes import accumulator_dtype
from tilewright.optim.fused import FusedOptimizer, loss_from
from tilewright.optim.row_update import RowUpdate, rows_to_update
from tilewright.optim.sparse_gradients import Gradient, agree_across_shards, check_layout, shard_group_of
from tilewright.runtime.pages import in_huge_pages
from tilewright.runtime.torch_private import calling_scaler, disable_dynamo, found_inf_per_device
from tilewright.tables.exchange import Purpose
from tilewright.tables.store import Store
from tilewright.tables.table import KeyedTable, tables_by_weight
from tilewright.tables.watchers import collect_gradients

_NEVER_NEGATIVE = ("lr", "lr_decay", "weight_decay", "initial_accumulator_value", "eps", "l1", "l2", "beta")


class SparseOptimizer(FusedOptimizer):
    """Comes first among a class's bases. As in `torch.optim.SparseAdam`, a table's step count is an int."""

    follows_tables = True
    skipped_last_step = False
    _counts_empty_gradients = True

    def _initial_state(self, group: dict[str, Any]) -> dict[str, float]:
        """The names of a table's state, and the value at which each starts. In a hash table all start at zero."""
        raise NotImplementedError

    def _update_rows(self, group: dict[str, Any], update: RowUpdate) -> None:
        raise NotImplementedError

    def _update_dense(self, group: dict[str, Any], params: list[Tensor], unscale: float) -> None:
        """As tables, all of whose rows are touched."""
        for param in params:
            self._update_table(group, param, None, Gradient.PRESENT, unscale)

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
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. `closure` is called first, and its result returned."""
        loss = loss_from(closure)
        if closure is not None:
            collect_gradients(self._params(), Purpose.OPTIMIZER_STEP)
        tables, params = tables_by_weight(), self._params()
        if any(param.is_cuda for param in params) and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"A CUDA graph would fix the step count of {type(self).__name__}. Call step() outside the graph"
            )
        overflowed_here = bool(getattr(self, "found_inf", False))
        agreed, overflowed = agree_across_shards(params, tables, overflowed_here)
        self._check_gradients(params, tables)
        self.skipped_last_step = overflowed
        if overflowed:
            if not overflowed_here and (scaler := calling_scaler()) is not None:
                # Another rank is about to lower its scale, and gradients of different scales could not be averaged.
                found_inf_per_device(scaler, self)[torch.device("cpu")] = torch.ones((), device="cpu")
            return loss
        grad_scale = getattr(self, "grad_scale", None)
        unscale = 1.0 if grad_scale is None else 1 / float(grad_scale)
        with torch.no_grad():
            for group in self.param_groups:
                dense = []
                for param in group["params"]:
                    if param.grad is not None and not param.grad.is_sparse:
                        dense.append(param)
                    elif (gradient := agreed.get(id(param), Gradient.of(param))) != Gradient.MISSING:
                        if (table := tables.get(id(param))) is None:
                            self._update_table(group, param, None, gradient, unscale)
                        else:
                            table.store.journal.run(self._update_table, group, param, table.store, gradient, unscale)
                if dense:
                    self._update_dense(group, dense, unscale)
        return loss

    def _check_gradients(self, params: list[Tensor], tables: Mapping[int, KeyedTable]) -> None:
        for param in params:
            if param.grad is not None:
                check_layout(type(self).__name__, param.grad)
                if id(param) in tables and not param.grad.is_sparse:
                    raise RuntimeError(
                        f"{type(self).__name__} got a dense gradient for a hash table. Read the table only by lookups; "
                        "`weight_decay` can replace a penalty on its whole weight"
                    )
                if id(param) in tables and self.state.get(param) and self._was_displaced(tables[id(param)].store):
                    raise RuntimeError(
                        "A HashEmbedding holds one optimizer's moments, and another optimizer has used them since this "
                        f"{type(self).__name__} last did. Give the table to one optimizer, and step that for each loss"
                    )

    def _was_displaced(self, store: Store) -> bool:
        return any(each() is self for each in store.optimizers[:-1])

    def _update_table(
        self, group: dict[str, Any], param: Tensor, store: Store | None, gradient: Gradient, unscale: float
    ) -> None:
        """`gradient` is the most that any rank has, so `param.grad` may be None here."""
        state = self.state[param]
        moments = self._moments_of(param, state, store, self._initial_state(group))
        if gradient == Gradient.EMPTY and not self._counts_empty_gradients:
            return
        step = int(state["step"]) + 1
        with rows_to_update(param, store, moments, step, -unscale if group["maximize"] else unscale) as update:
            if update is not None:
                self._update_rows(group, update)
        state["step"] = step

    def _moments_of(
        self, param: Tensor, state: dict[str, Any], store: Store | None, initial: dict[str, float]
    ) -> list[Tensor]:
        """Those of a hash table belong to it, because they grow with it."""
        if store is not None:
            if not state:
                store.clear_moments()
            store.optimizers = [*(each for each in store.optimizers if each() not in (None, self)), weakref.ref(self)]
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
