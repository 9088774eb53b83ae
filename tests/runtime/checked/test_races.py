"""Accesses whose order a GPU leaves open."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from tests.runtime.support import faults, line_of, untouched
from tilewright.common.errors import MemoryFaultError
from tilewright.runtime.launch import launch


@triton.jit
def fill_rows(out_ptr, row_stride, stride, n):
    offs = tl.arange(0, 32)
    row = tl.program_id(1) + tl.program_id(2) * tl.num_programs(1)
    tl.store(out_ptr + row.to(tl.int64) * row_stride + offs * stride, 1, offs < n)


@pytest.mark.parametrize("stride", [1, 2])
def test_two_programs_store_one_element(stride):
    out = torch.zeros(200)
    launch(fill_rows, (1, 2, 3), out, 10 * stride, stride, 10)
    assert out.sum() == 60
    message = f"program (0, 0, 0) stores offset {10 * stride} of out_ptr, which program (0, 1, 0) stores"
    with faults(f"Racing stores: {message} at {line_of(fill_rows, 'tl.store')}", fill_rows, "tl.store"):
        launch(fill_rows, (1, 2), out, 10 * stride, stride, 11)


def test_programs_may_interleave_single_bytes():
    out = torch.zeros(64, dtype=torch.int8)
    launch(fill_rows, (1, 2), out, 1, 2, 32)
    assert out.all()


def test_a_huge_storage_that_is_barely_touched():
    out = untouched(2**33 + 32, torch.int8)
    launch(fill_rows, (1, 3), out, 2**32, 1, 32)
    assert out[2**33 :].all()
    with faults("Racing stores: ...", fill_rows, "tl.store"):
        launch(fill_rows, (2, 3), out, 2**32, 1, 32)


@triton.jit
def pass_on(x_ptr, out_ptr, loader, storer):
    if tl.program_id(0) == storer:
        tl.store(x_ptr + 3, 5)
    if tl.program_id(0) == loader:
        tl.store(out_ptr, tl.sum(tl.load(x_ptr + tl.arange(0, 4))))


@pytest.mark.parametrize(("loader", "storer"), [(0, 2), (2, 0), (2, 2)])
def test_a_load_of_what_the_launch_stores_whichever_runs_first(loader, storer):
    message = f"Racing load: program ({loader}, 0, 0) loads offset 3 of x_ptr, which program ({storer}, 0, 0) stores"
    with faults(f"{message} at {line_of(pass_on, 'x_ptr + 3')}", pass_on, "tl.load"):
        launch(pass_on, (3,), torch.zeros(4), torch.zeros(1), loader, storer)


def test_a_later_launch_may_load_it():
    x, out = torch.zeros(4), torch.zeros(1)
    launch(pass_on, (3,), x, out, -1, 0)
    launch(pass_on, (3,), x, out, 0, -1)
    assert out == 5


@triton.jit
def all_load_one_stores(x_ptr, out_ptr, storer):
    tl.store(out_ptr + tl.program_id(0), tl.load(x_ptr))
    if tl.program_id(0) == storer:
        tl.store(x_ptr, 1)


@pytest.mark.parametrize("storer", [0, 2, 3, 4])
def test_a_programs_own_load_does_not_hide_those_of_others(storer):
    with faults("Racing load: ...", all_load_one_stores, "tl.load"):
        launch(all_load_one_stores, (5,), torch.zeros(1), torch.zeros(5), storer)


@triton.jit
def increment(x_ptr, out_ptr):
    offs = tl.program_id(0) * 16 + tl.arange(0, 16)
    x = tl.load(x_ptr + offs)
    tl.store(out_ptr + offs, x)
    tl.store(out_ptr + offs, x + 1)


def test_a_program_may_load_and_then_store_its_own_elements():
    x = torch.zeros(64)
    launch(increment, (4,), x, x)
    assert torch.equal(x, torch.ones(64))


@pytest.mark.parametrize("share", [lambda x: x, lambda x: torch.from_numpy(np.asarray(x))], ids=["view", "storage"])
def test_arguments_that_overlap(share):
    x = torch.zeros(64)
    launch(increment, (2,), x[:32], share(x[32:]))
    assert x.sum() == 32
    with faults("Racing load: ...", increment, "tl.load"):
        launch(increment, (2,), x[:32], share(x[31:]))


@triton.jit
def store_each(first_ptr, second_ptr):
    if tl.program_id(0) == 0:
        tl.store(first_ptr, 1)
    else:
        tl.store(second_ptr, 1)


def test_views_of_different_types():
    narrow = torch.zeros(16, dtype=torch.int8)
    wide = narrow.view(torch.int64)
    launch(store_each, (2,), wide, narrow[8:])
    assert wide.tolist() == [1, 1]
    with faults("Racing stores: ...", store_each, "store(first_ptr"):
        launch(store_each, (2,), wide, narrow[7:])


def test_neighbours_in_a_storage_that_starts_between_elements():
    memory = bytearray(16)
    first, second = (torch.frombuffer(memory, dtype=torch.int32, offset=offset) for offset in (4, 8))
    odd = torch.frombuffer(memory, dtype=torch.int8, offset=1)
    launch(store_beside, (2,), odd, first, second)
    assert first.tolist() == [1, 1, 0]


@triton.jit
def store_beside(unused_ptr, first_ptr, second_ptr):
    store_each(first_ptr, second_ptr)


@triton.jit
def tally(total_ptr, seen_ptr):
    tl.store(total_ptr + 1 + tl.program_id(0), 1)
    tl.atomic_add(total_ptr + 1 + tl.program_id(0), 1)
    tl.atomic_add(total_ptr, 1)
    tl.store(seen_ptr + tl.program_id(0), tl.load(total_ptr))


def test_atomics_race_with_nothing():
    total = torch.zeros(4)
    launch(tally, (3,), total, torch.zeros(3))
    assert total.tolist() == [3, 2, 2, 2]


@triton.jit
def store_and_read_back(x_ptr, out_ptr, shift, EARLY: tl.constexpr, LATE: tl.constexpr):
    offs = tl.program_id(0) * 4 + tl.arange(0, 4)
    if EARLY:
        tl.debug_barrier()
    tl.store(x_ptr + offs, offs)
    if LATE:
        tl.debug_barrier()
    tl.store(out_ptr + offs, tl.load(x_ptr + (offs ^ shift)))


def test_a_barrier_shows_a_program_its_own_earlier_stores_and_no_others():
    x, out = torch.zeros(8, dtype=torch.int32), torch.zeros(8, dtype=torch.int32)
    launch(store_and_read_back, (2,), x, out, 3, False, True)
    assert out.tolist() == [3, 2, 1, 0, 7, 6, 5, 4]
    for shift, early, late in [(3, True, False), (4, False, True)]:
        with pytest.raises(MemoryFaultError, match="Racing load"):
            launch(store_and_read_back, (2,), x, out, shift, early, late)
