"""The operators under hash tables. `slots` is int64 [a power of two, 2]: keys and values, with 0 for no value."""

from collections.abc import Iterator

import torch
from torch.autograd.graph import increment_version

from tilewright.kernels.tables import hashing
from tilewright.ops.library import define
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec, Varying


def _check_slots(slots: Spec) -> None:
    if slots.dtype != torch.int64 or slots.ndim != 2 or slots.shape[1] != 2 or not slots.is_contiguous():
        raise RuntimeError(f"slots must be contiguous int64 of shape [n, 2], not {slots.dtype} {list(slots.shape)}")
    if len(slots).bit_count() != 1:
        raise RuntimeError(f"The number of slots must be a power of two, not {len(slots)}")


def _per_key(plan: Plan, name: str, tensor: Spec, keys: Spec | None = None) -> Spec:
    if tensor.dtype != torch.int64 or (keys is not None and tensor.shape != keys.shape):
        raise RuntimeError(f"{name} must be int64, one for each key, not {tensor.dtype} {list(tensor.shape)}")
    return plan.contiguous(tensor)


@planned
def _find(plan: Plan, slots: Spec, keys: Varying, absent: int, padding_key: int | None) -> Iterator[Spec]:
    yield (values := plan.empty(keys.shape, torch.int64))
    _check_slots(slots)
    hashing.find(plan, values, slots, _per_key(plan, "keys", keys), absent, padding_key)


@planned
def _insert(plan: Plan, slots: Spec, keys: Varying, values: Varying) -> Iterator[None]:
    """Keys and values are distinct. A key is absent from the table, or has its value there."""
    yield None
    _check_slots(slots)
    plan.glue(increment_version, slots)
    hashing.insert(plan, slots, _per_key(plan, "keys", keys), _per_key(plan, "values", values, keys))


@planned
def _rehash(plan: Plan, slots: Spec, slot_count: int) -> Iterator[Spec]:
    yield (larger := plan.empty((slot_count, 2), torch.int64))
    _check_slots(slots)
    _check_slots(larger)
    hashing.insert(plan, plan.fill(larger, 0), slots[:, 0], slots[:, 1], stride=2)


hash_find = define("hash_find(Tensor slots, Tensor keys, int absent, int? padding_key) -> Tensor", run=_find)
hash_insert_ = define("hash_insert_(Tensor(a!) slots, Tensor keys, Tensor values) -> ()", run=_insert)
hash_rehash = define("hash_rehash(Tensor slots, int slot_count) -> Tensor", run=_rehash)
