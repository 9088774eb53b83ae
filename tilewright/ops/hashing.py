"""The operators under hash tables. `slots` is int64 [a power of two, 2]: keys and values, with 0 for no value."""

from collections.abc import Iterator

import torch
from torch.autograd.graph import increment_version

from tilewright.kernels.tables import hashing
from tilewright.ops.library import define
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Scalar, Spec, Varying


def _check_pairs(name: str, pairs: Spec) -> None:
    if pairs.dtype != torch.int64 or pairs.ndim != 2 or pairs.shape[1] != 2 or not pairs.is_contiguous():
        raise RuntimeError(f"{name} must be contiguous int64 of shape [n, 2], not {pairs.dtype} {list(pairs.shape)}")


def _check_slots(slots: Spec) -> None:
    _check_pairs("slots", slots)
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
def _touch(
    plan: Plan,
    slots: Spec,
    usage: Spec,
    keys: Varying,
    occurrences: Varying | None,
    step: Scalar,
    absent: int,
    padding_key: int | None,
) -> Iterator[Spec]:
    """Also counts each key in its row of `usage`, and records the step there."""
    yield (values := plan.empty(keys.shape, torch.int64))
    _check_slots(slots)
    _check_pairs("usage", usage)
    if not len(usage):
        raise RuntimeError("usage needs at least the row 0, which no key has")
    occurrences = None if occurrences is None else _per_key(plan, "occurrences", occurrences, keys)
    plan.glue(increment_version, usage)
    hashing.find(plan, values, slots, _per_key(plan, "keys", keys), absent, padding_key, usage, occurrences, step)


@planned
def _insert(plan: Plan, slots: Spec, keys: Varying, values: Varying) -> Iterator[None]:
    """The keys must be distinct, and absent from the table."""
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


@planned
def _bloom_add(plan: Plan, counters: Spec, keys: Varying, amounts: Varying, hashes: int) -> Iterator[Spec]:
    yield (estimates := plan.empty(keys.shape, torch.int64))
    if counters.dtype != torch.int32 or not counters.is_contiguous() or not counters.numel():
        raise RuntimeError(
            f"counters must be contiguous int32 and not empty, not {counters.dtype} {list(counters.shape)}"
        )
    plan.glue(increment_version, counters)
    keys, amounts = _per_key(plan, "keys", keys), _per_key(plan, "amounts", amounts, keys)
    hashing.bloom_add(plan, estimates, counters, keys, amounts, hashes)


@planned
def _initial_rows(
    plan: Plan, keys: Varying, width: int, seed: Scalar, std: Scalar, dtype: torch.dtype
) -> Iterator[Spec]:
    yield (rows := plan.empty((keys.shape[0], width), dtype))
    hashing.initial_rows(plan, rows, _per_key(plan, "keys", keys), seed, std)


hash_find = define("hash_find(Tensor slots, Tensor keys, int absent, int? padding_key) -> Tensor", run=_find)
hash_touch_ = define(
    "hash_touch_(Tensor slots, Tensor(a!) usage, Tensor keys, Tensor? occurrences, int step, int absent, "
    "int? padding_key) -> Tensor",
    run=_touch,
)
hash_insert_ = define("hash_insert_(Tensor(a!) slots, Tensor keys, Tensor values) -> ()", run=_insert)
hash_rehash = define("hash_rehash(Tensor slots, int slot_count) -> Tensor", run=_rehash)
bloom_add_ = define(
    "bloom_add_(Tensor(a!) counters, Tensor keys, Tensor amounts, int hashes) -> Tensor", run=_bloom_add
)
initial_rows = define(
    "initial_rows(Tensor keys, int width, int seed, float std, ScalarType dtype) -> Tensor",
    run=lambda keys, *options: _initial_rows(keys.flatten(), *options),
    fake=lambda keys, *options: _initial_rows.fake(keys.flatten(), *options),
)
