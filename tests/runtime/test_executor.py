"""A plan is made once for each kind of call, and is right for every call of that kind."""

import mmap
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from tests.runtime.test_arguments import WITHOUT_STORAGE
from tilewright.common.errors import KernelAssertionError, LaunchError, MemoryFaultError
from tilewright.kernels.shared.strided import map_tile
from tilewright.runtime import executor
from tilewright.runtime.executor import planned
from tilewright.runtime.launch import checked_mode, observing
from tilewright.runtime.settings import tiles_for
from tilewright.runtime.spec import Scalar, Varying
from tilewright.runtime.targets import GPU_TARGETS


@pytest.fixture(autouse=True, params=[False, True], ids=["optimised", "checked"])
def is_checked(request):
    with checked_mode(request.param):
        yield request.param


@triton.jit
def affine(out_ptr, x_ptr, stride, count, scale: tl.float64, shift: tl.int64):
    offs = tl.arange(0, 64)
    x = tl.load(x_ptr + offs * stride, offs < count, other=0)
    tl.device_assert(x >= 0, "negative")
    tl.store(out_ptr + offs, x * tl.cast(scale, tl.float32) + shift, offs < count)


def affine_into(plan, out, x, scale=1.0, shift=0):
    plan.launch(affine, (1,), out_ptr=out, x_ptr=x, stride=x.stride(0), count=len(x), scale=scale, shift=shift)
    return out


@pytest.fixture
def scaled():
    @planned
    def scaled(plan, x, scale: Scalar = 1.0, shift: Scalar = 0, *ignored):
        return affine_into(plan, plan.empty(x.shape, x.dtype), x, scale, shift)

    return scaled


def test_one_plan_serves_other_values_addresses_and_scalars(scaled):
    results = [scaled(torch.arange(20.0)[start : start + 4], start / 2, -start) for start in (0, 4, 8)]
    assert [each.tolist() for each in results] == [[0] * 4, [4, 6, 8, 10], [24, 28, 32, 36]]
    assert len(scaled.plans) == 1


def test_each_difference_makes_another_plan(scaled):
    x = torch.arange(12.0)
    tensors = [x[:4], x[:5], x[:8:2], x[1:5], x[:4].double()]
    for tensor in tensors:
        assert scaled(tensor).tolist() == tensor.tolist()
    others = [0, 1, 0.0, -0.0, 1.0, True, None, 2**64, 2**65, "", "abcdefgh", "abcdefghi", (), [], (1,), ((1,),)]
    others += [((), 1), ((1,), ()), torch.int8, torch.uint8]
    for other in others * 2:
        scaled(x[:4], 1.0, 0, other)
    assert len(scaled.plans) == len(tensors) + len(others)


def test_settings_are_part_of_the_key(scaled, set_threads):
    def plans_made():
        before = len(scaled.plans)
        scaled(torch.ones(4))
        return len(scaled.plans) - before

    assert [plans_made(), plans_made()] == [1, 0]
    for made in (1, 0):
        with map_tile.pinned(rows=2):
            assert plans_made() == made
        assert plans_made() == 0
    set_threads(torch.get_num_threads() + 1)
    assert plans_made() == 1
    with tiles_for(GPU_TARGETS["sm_90"]):
        assert [plans_made(), plans_made()] == [1, 0]
        before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
        try:
            assert plans_made() == 1
        finally:
            torch.backends.cuda.matmul.fp32_precision = before


def test_an_observer_sees_every_launch(scaled):
    scaled(torch.ones(4))
    seen = []
    with observing(lambda kernel, grid, args, keywords: seen.append(keywords["scale"])):
        scaled(torch.ones(4), 2.0), scaled(torch.ones(4), 3.0)
    assert seen == [2, 3]


def test_the_oldest_plan_makes_room(scaled, monkeypatch):
    monkeypatch.setattr(executor, "MOST_PLANS", 3)
    for size in (2, 3, 4):
        scaled(torch.ones(size))
    younger = list(scaled.plans)[1:]
    scaled(torch.ones(5))
    assert list(scaled.plans)[:-1] == younger


def test_a_planner_cannot_read_data():
    for planner in (lambda plan, x: bool(x), lambda plan, x: x.tolist(), lambda plan, x: x[0] > 0):
        with pytest.raises((TypeError, AttributeError)):
            planned(planner)(torch.ones(1))


def test_bad_calls_are_refused_after_good_ones(scaled):
    scaled(torch.ones(4), 1.0, 0)
    with pytest.raises(KernelAssertionError, match="negative"):
        scaled(-torch.ones(4), 1.0, 0)
    with pytest.raises(OverflowError):
        scaled(torch.ones(4), 1.0, 2**64)
    with pytest.raises(LaunchError, match="cannot depend on a ndarray"):
        scaled(torch.ones(4), 1.0, 0, np.ones(2))
    with pytest.raises(LaunchError, match="not views or arguments"):
        planned(lambda plan, x: x)(torch.ones(4))


@pytest.mark.parametrize("name", WITHOUT_STORAGE)
def test_a_tensor_without_storage_is_refused_after_one_with(name, scaled):
    bad = WITHOUT_STORAGE[name]()
    scaled(torch.ones(bad.numel()))
    with pytest.raises(LaunchError, match="storage"):
        scaled(bad)


def test_scratch_is_reused_but_never_while_it_is_needed():
    @planned
    def chain(plan, x):
        kept = last = affine_into(plan, plan.empty(x.shape, x.dtype), x, 100.0)
        for _ in range(20):
            last = affine_into(plan, plan.empty(x.shape, x.dtype), last, shift=1)
        last = plan.copy(plan.empty(x.shape, torch.float64), last)
        return plan.copy(plan.empty(x.shape, x.dtype), kept), None, plan.contiguous(last, x.dtype)

    kept, nothing, last = chain(torch.ones(60))
    assert (kept.unique().item(), nothing, last.unique().item()) == (100, None, 120)
    (plan,) = chain.plans.values()
    _, (slab_shape, _, _) = plan.allocations[-1]
    assert slab_shape[0] <= 5 * 256


def test_checked_mode_knows_where_scratch_ends():
    @planned
    def overrun(plan, x):
        short, after = plan.empty((3,), x.dtype), plan.zeros((64,), x.dtype)
        affine_into(plan, short, x)
        affine_into(plan, after, x)

    with checked_mode(), pytest.raises(MemoryFaultError, match="Out of bounds"):
        overrun(torch.ones(4))


@triton.jit
def store_then_use(out_ptr, copy_ptr, x_ptr):
    offs = tl.arange(0, 64)
    x = tl.load(x_ptr + offs)
    tl.store(out_ptr + offs, tl.zeros_like(x))
    tl.store(copy_ptr + offs, x)


def test_arguments_may_overlap_in_one_call_and_not_in_another():
    @planned
    def move(plan, out, x):
        plan.launch(store_then_use, (1,), out_ptr=out, copy_ptr=(copy := plan.empty_like(x)), x_ptr=x)
        return copy

    for overlaps in (False, True, False):
        x = torch.ones(64)
        assert move(torch.from_numpy(x.numpy()) if overlaps else torch.ones(64), x).tolist() == [1] * 64
    assert len(move.plans) == 1


def test_deterministic_mode_fills_what_no_kernel_writes():
    unwritten = planned(lambda plan, x: plan.empty_like(x))
    unwritten(torch.ones(4))
    torch.use_deterministic_algorithms(True)
    try:
        assert unwritten(torch.ones(4)).isnan().all()
    finally:
        torch.use_deterministic_algorithms(False)


def test_more_arguments_than_fit_on_the_stack():
    @planned
    def doubled(plan, tensors):
        return tuple(affine_into(plan, plan.empty_like(x), x, 2.0) for x in tensors)

    for _ in range(2):
        tensors = list(torch.rand(200, 4))
        assert torch.equal(torch.stack(doubled(tensors)), 2 * torch.stack(tensors))


def test_offsets_beyond_32_bits():
    far = planned(lambda plan, x: affine_into(plan, plan.empty((4,), x.dtype), x[-4:]))
    x = torch.frombuffer(mmap.mmap(-1, 2**33), dtype=torch.float32)
    x[-4:] = 7
    assert far(x).tolist() == [7] * 4


def test_threads_plan_and_run_at_once(scaled, monkeypatch):
    monkeypatch.setattr(executor, "MOST_PLANS", 4)

    def is_right(number):
        x = torch.rand(2 + number % 9)
        return torch.equal(scaled(x, 2.0, 0), 2 * x)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(400)))


def test_no_reference_is_kept_or_lost(scaled):
    x, bad, scale, listed = torch.ones(4), -torch.ones(4), float("1.5"), [torch.ones(1), "text"]

    def counts_after_calls():
        for _ in range(20):
            result = weakref.ref(scaled(x, scale, 0, listed))
            assert result() is None
            with pytest.raises(KernelAssertionError):
                scaled(bad, scale, 0, listed)
        return [sys.getrefcount(each) for each in (x, scale, listed, listed[0], *scaled.plans.values())]

    assert counts_after_calls() == counts_after_calls()
    given = weakref.ref(listed.pop(0))
    assert given() is None


@triton.jit
def add(out_ptr, x_ptr, y_ptr, count: tl.int64):
    offs = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store(out_ptr + offs, tl.load(x_ptr + offs, offs < count) + tl.load(y_ptr + offs, offs < count), offs < count)


@pytest.fixture
def added():
    @planned
    def added(plan, x: Varying, y: Varying):
        if x.shape != y.shape:
            raise ValueError("unequal")
        out, x, y = plan.empty(x.shape, x.dtype), plan.contiguous(x), plan.contiguous(y)
        plan.launch(add, (-(-x.numel() // 16),), out_ptr=out, x_ptr=x, y_ptr=y, count=x.exact_numel())
        return out

    return added


@pytest.mark.parametrize(("lengths", "plans"), [(range(64), 64), (range(512, 1024, 7), 32), ([2**20, 2**20 + 4095], 1)])
def test_nearby_lengths_share_a_plan_and_get_exact_results(added, lengths, plans):
    for length in lengths:
        x, y = torch.rand(length), torch.rand(2 * length)[::2]
        found = added(x, y)
        assert torch.equal(found, x + y) and found.untyped_storage().nbytes() == 4 * length
    assert len(added.plans) == plans


def test_each_length_of_a_call_varies_on_its_own_and_may_count_rows():
    @planned
    def doubled(plan, tensors: list[Varying]):
        results = tuple(plan.empty(x.shape, x.dtype) for x in tensors)
        for out, x in zip(results, tensors, strict=True):
            plan.launch(add, (-(-x.numel() // 16),), out_ptr=out, x_ptr=x, y_ptr=x, count=x.exact_numel())
        return results

    for rows in (1024, 1030, 1055):
        tensors = [torch.rand(rows, 3), torch.rand(5), torch.rand(3103 - rows)]
        assert all(torch.equal(found, 2 * x) for found, x in zip(doubled(tensors), tensors, strict=True))
    assert len(doubled.plans) == 1


@pytest.mark.parametrize("other", [512, 514, 527])
def test_lengths_that_differ_are_told_apart_though_they_round_alike(added, other):
    added(torch.ones(513), torch.ones(513))
    with pytest.raises(ValueError, match="unequal"):
        added(torch.ones(513), torch.ones(other))
