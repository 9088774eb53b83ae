"""Data parallelism for models with hash tables and sparse embeddings."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel.distributed import DistributedDataParallel

from tilewright.runtime.torch_private import (
    IGNORED_BY_DDP,
    current_graph_task_id,
    disable_dynamo,
    find_tensors,
    queue_callback,
    view_base,
)
from tilewright.tables.sharded.collectives import (
    copy_from_first_rank,
    gather_rows,
    has_process_group,
    prefer_device,
    swap_numbers,
)
from tilewright.tables.sharded.exchange import exchange_of
from tilewright.tables.sharded.sharding import shard_table
from tilewright.tables.table import KeyedTable


def data_parallel(model: torch.nn.Module, **ddp_options: Any) -> DistributedDataParallel | BareReplica:
    """`DistributedDataParallel(model, **ddp_options)`, with the model's hash tables sharded in place.

    All gradients are averaged over the ranks. Where DDP has nothing to do, as without a process group or without a
    dense parameter to train, the result is a wrapper that has its `module` and `no_sync`.
    """
    inspect.signature(DistributedDataParallel).bind(model, **ddp_options)
    if not has_process_group():
        return BareReplica(model)
    group = _group_of(ddp_options)
    if gpus := [each.device for each in model.parameters() if each.is_cuda]:
        prefer_device(group, gpus[0])
    tables = [each for each in model.modules() if isinstance(each, KeyedTable)]
    for table in tables:
        shard_table(table, group)
    users_ignored = set(getattr(model, IGNORED_BY_DDP, ()))
    sparse = _sparse_weights(model, users_ignored)
    ours = {id(each) for each in (*sparse, *(table.weight for table in tables))}
    names = {name for name, each in model.named_parameters(remove_duplicate=False) if id(each) in ours}
    others = {name: each for name, each in model.named_parameters() if name not in names | users_ignored}
    replica: DistributedDataParallel | BareReplica
    if any(each.requires_grad for each in others.values()):
        # In one place, DDP puts a dot before the names of the root module's own parameters.
        with _ignoring(model, users_ignored | names | {f".{name}" for name in names}):
            replica = DistributedDataParallel(model, **ddp_options)
        unsynced: list[Tensor] = [*sparse]
    else:
        replica = BareReplica(model)
        buffers = (each for name, each in model.named_buffers() if name not in users_ignored)
        unsynced = [*sparse, *others.values(), *buffers]
    if ddp_options.get("init_sync", True):
        for tensor in unsynced:
            copy_from_first_rank(tensor, group)
    if ours:
        replica.register_forward_hook(_SparseReducer(tables, sparse, group).watch)
    return replica


class BareReplica(torch.nn.Module):
    """Stands in for DDP, which refuses a model that gives it no gradient to average."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module
        self.require_backward_grad_sync = True

    def forward(self, *inputs: Any, **options: Any) -> Any:
        return self.module(*inputs, **options)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before


class _SparseReducer:
    """Acts at the end of each backward pass through the model, whether or not it reached a table on this rank.

    Sparse embeddings are averaged here because DDP cannot do it on NCCL, nor when a rank has no gradient for one.
    """

    def __init__(self, tables: list[KeyedTable], sparse: list[Tensor], group: Any) -> None:
        self._tables, self._sparse, self._exchange = tables, sparse, exchange_of(group)
        self._averaged_pass = -1

    @disable_dynamo
    def watch(self, replica: Any, _inputs: Any, output: Any) -> None:
        hook = self._in_synced_backward if replica.require_backward_grad_sync else self._in_backward
        for tensor in find_tensors(output):
            # A view loses its hooks when it is changed in place.
            for each in (tensor, view_base(tensor)):
                if each is not None and each.grad_fn is not None:
                    each.register_hook(hook)

    @disable_dynamo
    def _in_backward(self, _grad: Tensor) -> None:
        if trained := [table.weight for table in self._tables if table.weight.requires_grad]:
            self._exchange.deliver_after_backward(trained[0].device)

    @disable_dynamo
    def _in_synced_backward(self, grad: Tensor) -> None:
        self._in_backward(grad)
        if self._sparse and (this_pass := current_graph_task_id()) != self._averaged_pass:
            self._averaged_pass = this_pass
            queue_callback(self._average_sparse)

    @torch.no_grad()
    def _average_sparse(self) -> None:
        group, ranks = self._exchange.group, self._exchange.ranks
        has_gradient = [int(weight.grad is not None) for weight in self._sparse]
        by_rank = swap_numbers([has_gradient] * ranks, group, self._sparse[0].device)
        for weight, *flags in zip(self._sparse, *by_rank, strict=True):
            if any(flags):
                (ids, values), _ = gather_rows(_ids_and_values(weight), group)
                weight.grad = torch.sparse_coo_tensor(ids[None], values / ranks, weight.shape, check_invariants=False)


def _ids_and_values(weight: Tensor) -> list[Tensor]:
    if weight.grad is None:
        return [weight.new_empty(0, dtype=torch.int64), weight[:0]]
    grad = weight.grad if weight.grad.is_sparse else weight.grad.to_sparse(1)
    # A sum in float16 could overflow.
    grad = grad if grad.dtype == torch.float16 else grad.coalesce()
    return [grad._indices()[0], grad._values()]


def _group_of(ddp_options: dict[str, Any]) -> Any:
    if (mesh := ddp_options.get("device_mesh")) is not None:
        return mesh.get_group()
    return dist.group.WORLD if (group := ddp_options.get("process_group")) is None else group


def _sparse_weights(model: torch.nn.Module, ignored: set[str]) -> list[Tensor]:
    """Those of `sparse=True` embeddings, unless they are tied to a layer that gives them a dense gradient."""
    dense = {
        id(parameter)
        for module in model.modules()
        if not (isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) and module.sparse)
        for parameter in module.parameters(recurse=False)
    }
    return [each for name, each in model.named_parameters() if id(each) not in dense and name not in ignored]


@contextlib.contextmanager
def _ignoring(model: torch.nn.Module, names: set[str]) -> Iterator[None]:
    before = getattr(model, IGNORED_BY_DDP, None)
    setattr(model, IGNORED_BY_DDP, sorted(names))
    try:
        yield
    finally:
        if before is None:
            delattr(model, IGNORED_BY_DDP)
        else:
            setattr(model, IGNORED_BY_DDP, before)
