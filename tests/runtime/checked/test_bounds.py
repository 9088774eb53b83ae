"""An access must stay inside the storage of the argument that its pointer derives from."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.runtime.support import faults, guarded
from tilewright.runtime.launch import launch


@triton.jit
def copy(x_ptr, out_ptr, start, stride, n):
    offs = tl.program_id(0) * 32 + tl.arange(0, 32)
    x = tl.load(x_ptr + start + offs * stride, offs < n)
    tl.store(out_ptr + offs, x, offs < n)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("stride", [1, 3])
def test_a_load_past_the_end_is_stopped_before_it_happens(stride, dtype):
    x, out = torch.arange(40 * stride).to(dtype), torch.zeros(64, dtype=dtype)
    x = torch.from_dlpack(np.from_dlpack(guarded(x).view(torch.uint8))).view(dtype)
    launch(copy, (2,), x, out, 0, stride, 40)
    assert torch.equal(out[:40], x[::stride])
    message = f"program (1, 0, 0) loads offset {len(x)} of x_ptr, whose storage holds offsets 0 to {len(x) - 1}"
    with faults(f"Out of bounds: {message}", copy, "tl.load"):
        launch(copy, (2,), x, out, 0, stride, 41)


def test_a_view_may_reach_all_of_its_storage_and_no_further():
    x, out = torch.arange(32.0), torch.zeros(32)
    launch(copy, (1,), x[4:8], out, -4, 1, 32)
    assert torch.equal(out, x)
    with faults("Out of bounds: ... loads offset -5 of x_ptr, whose storage holds offsets -4 to 27", copy, "tl.load"):
        launch(copy, (1,), x[4:8], out, -5, 1, 32)


def test_an_empty_tensor_is_only_safe_under_a_mask():
    launch(copy, (1,), torch.zeros(0), torch.zeros(32), 0, 1, 0)
    with faults("Out of bounds: ... offset 0 of x_ptr, whose storage holds no element", copy, "tl.load"):
        launch(copy, (1,), torch.zeros(0), torch.zeros(32), 0, 1, 2)


def neighbours(*sizes):
    """Separate storages that lie end to end."""
    return tuple(map(torch.from_numpy, np.split(np.zeros(sum(sizes), np.float32), np.cumsum(sizes)[:-1])))


def test_a_store_may_not_stray_into_another_argument():
    out, x = neighbours(32, 64)
    with faults("Out of bounds: program (1, 0, 0) stores offset 32 of out_ptr, ...", copy, "tl.store"):
        launch(copy, (2,), x, out, 0, 1, 64)


@triton.jit
def by_select(ptrs, which):
    return tl.where(which == 0, ptrs[0], ptrs[1]) + tl.arange(0, 16)


@triton.jit
def by_lane(ptrs, which):
    offs = tl.arange(0, 16)
    return tl.where(offs * which == 0, ptrs[0], ptrs[1]) + offs


@triton.jit
def by_loop(ptrs, which):
    chosen, other = ptrs[0] + tl.arange(0, 16), ptrs[1] + tl.arange(0, 16)
    for _ in range(which):
        chosen, other = other, chosen
    return chosen


@triton.jit
def fill_chosen(ptrs, which, start, CHOOSE: tl.constexpr):
    tl.store(CHOOSE(ptrs, which) + start, 1)


@pytest.mark.parametrize("choose", [by_select, by_lane, by_loop], ids=lambda function: function.__name__)
def test_a_pointer_chosen_at_run_time_keeps_its_own_bounds(choose):
    tensors = neighbours(16, 32)
    launch(fill_chosen, (1,), tensors, 0, 0, choose)
    launch(fill_chosen, (1,), tensors, 3, 0, choose)
    assert tensors[0].all()
    assert tensors[1][1:16].all()
    with faults("Out of bounds: ... offset 16 of tensor 0 in ptrs, ...", fill_chosen, "tl.store"):
        launch(fill_chosen, (1,), tensors, 0, 16, choose)


@triton.jit
def through_table(table_ptr, x_ptr):
    tl.store(tl.load(table_ptr).to(tl.pointer_type(tl.float32)), 1)


def test_a_pointer_of_unknown_origin_may_reach_any_argument():
    x, stranger = neighbours(4, 4)
    launch(through_table, (1,), torch.tensor(x[3:].data_ptr()), x)
    assert x.tolist() == [0, 0, 0, 1]
    message = f"Out of bounds: ... stores the address {stranger.data_ptr():#x}, which is in no argument's storage"
    with faults(message, through_table, "tl.store"):
        launch(through_table, (1,), torch.tensor(stranger.data_ptr()), x)


@triton.jit
def count(counts_ptr, n, slot):
    offs = tl.arange(0, 8)
    tl.atomic_add(counts_ptr + offs, 1, offs < n)
    tl.atomic_cas(counts_ptr + slot, 1, 7)


def test_atomics_have_bounds():
    counts = torch.zeros(4, dtype=torch.int32)
    launch(count, (1,), counts, 4, 3)
    assert counts.tolist() == [1, 1, 1, 7]
    for n, slot, line in ((5, 3, "atomic_add"), (4, 4, "atomic_cas")):
        with faults("Out of bounds: ... atomically updates offset 4 of counts_ptr, ...", count, line):
            launch(count, (1,), counts, n, slot)


@triton.jit
def square(x_desc, out_desc):
    x = x_desc.load([0, 0])
    out_desc.store([0, 0], tl.dot(x, x))


def test_a_descriptor_that_claims_more_than_its_storage():
    x, out = torch.eye(12, 16), torch.zeros(16, 16)
    out_desc = TensorDescriptor.from_tensor(out, [16, 16])
    launch(square, (1,), TensorDescriptor(x, [12, 16], [16, 1], [16, 16]), out_desc)
    assert torch.equal(out[:12], x)
    with faults("Out of bounds: ... loads offset 192 of x_desc, ...", square, "x_desc.load"):
        launch(square, (1,), TensorDescriptor(x, [13, 16], [16, 1], [16, 16]), out_desc)
