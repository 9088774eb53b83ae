"""Atomic operations, with many programs on several threads."""

import pytest
import torch
import triton
import triton.language as tl

from tests.runtime.support import assert_same, guarded
from tilewright.runtime.launch import launch

PROGRAMS = 20_000


@pytest.fixture(autouse=True)
def several_threads(set_threads):
    set_threads(4)


@triton.jit
def count_up(counters, tickets_ptr, n):
    offs = tl.arange(0, 8)
    for i in tl.static_range(len(counters)):
        tl.atomic_add(counters[i] + offs // 2, 1, offs < n)
    tl.store(tickets_ptr + tl.program_id(0), tl.atomic_add(tickets_ptr + tl.num_programs(0), 1))


def test_no_addition_is_lost():
    dtypes = [torch.int32, torch.int64, torch.uint32, torch.float32, torch.float64, torch.float16, torch.bfloat16]
    counters = tuple(guarded(torch.zeros(3, dtype=dtype)) for dtype in dtypes)
    tickets = torch.zeros(PROGRAMS + 1, dtype=torch.int32)
    launch(count_up, (PROGRAMS,), counters, tickets, 5)
    assert [x.tolist() for x in counters[:5]] == [[2 * PROGRAMS, 2 * PROGRAMS, PROGRAMS]] * 5
    # From here on, adding 1 is a tie that rounds back.
    assert [x.tolist() for x in counters[5:]] == [[2048] * 3, [256] * 3]
    assert tickets.sort().values.tolist() == list(range(PROGRAMS + 1))


@triton.jit
def extremes(sources, targets):
    offs = tl.arange(0, 4)
    for i in tl.static_range(len(sources)):
        x = tl.load(sources[i] + tl.program_id(0) * 4 + offs)
        tl.atomic_max(targets[i] + offs, x)
        tl.atomic_min(targets[i] + 4 + offs, x)


def test_maximum_and_minimum():
    floats, bits = torch.randn(2000, 4) + torch.tensor([-9, 0, 0, 9]), torch.randint(-(2**63), 2**63 - 1, (2000, 4))
    sources = (floats, floats.double(), bits, bits.int(), bits.to(torch.uint32), bits.to(torch.uint64))
    targets = tuple(x[[0, 0]] for x in sources)
    launch(extremes, (2000,), sources, targets)
    for x, found in zip(sources, targets, strict=True):
        assert found.tolist() == [list(map(max, x.T.tolist())), list(map(min, x.T.tolist()))], x.dtype


@triton.jit
def update_once(x_ptr, y_ptr, old_ptr, floats_ptr):
    offs = tl.arange(0, 16)
    y = tl.load(y_ptr + offs)
    tl.store(old_ptr + offs, tl.atomic_and(x_ptr + offs, y))
    tl.store(old_ptr + 16 + offs, tl.atomic_or(x_ptr + 16 + offs, y))
    tl.store(old_ptr + 32 + offs, tl.atomic_xor(x_ptr + 32 + offs, y))
    tl.store(old_ptr + 48 + offs, tl.atomic_xchg(x_ptr + 48 + offs, y))
    tl.store(old_ptr + 64 + offs, tl.atomic_cas(x_ptr + 64 + offs, y, y + 9))
    tl.atomic_cas(floats_ptr + offs, y.to(tl.float32), tl.full((16,), 0.5, tl.float32))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_updates_return_the_old_value(dtype):
    before, y = torch.randint(-2, 2, (5, 16), dtype=dtype), torch.randint(-2, 2, (16,), dtype=dtype)
    x, old, floats = before.clone(), torch.zeros_like(before), before[4].float()
    launch(update_once, (1,), x, y, old, floats)
    swapped = before[4] == y
    assert_same(old, before)
    assert_same(x, torch.stack([before[0] & y, before[1] | y, before[2] ^ y, y, before[4] + 9 * swapped.to(dtype)]))
    assert_same(floats, torch.where(swapped, 0.5, before[4]))


@triton.jit
def under_a_lock(lock_ptr, total_ptr):
    offs = tl.arange(0, 64)
    while tl.atomic_cas(lock_ptr, 0, 1) == 1:
        pass
    tl.store(total_ptr + offs, tl.load(total_ptr + offs) + 1)
    tl.debug_barrier()
    tl.atomic_xchg(lock_ptr, 0)


def test_a_spin_lock_orders_plain_accesses(set_threads):
    set_threads(2)
    total = torch.zeros(64)
    launch(under_a_lock, (PROGRAMS,), torch.zeros(1, dtype=torch.int32), total)
    assert_same(total, torch.full((64,), float(PROGRAMS)))
