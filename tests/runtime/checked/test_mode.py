"""Switching checked mode on, its order of programs, and its poison."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from tests.runtime.support import run_python
from tilewright.common.errors import KernelAssertionError, LaunchError
from tilewright.runtime.launch import checked_mode, launch


@triton.jit
def take_tickets(next_ptr, tickets_ptr):
    program = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
    tl.store(tickets_ptr + program, tl.atomic_add(next_ptr, 1))


def tickets(*grid):
    taken = torch.full((np.prod(grid),), -1)
    launch(take_tickets, grid, torch.zeros(1, dtype=torch.int64), taken)
    return taken.tolist()


@pytest.mark.parametrize("grid", [(2,), (3,), (50, 4, 3)])
def test_each_program_runs_once_in_a_shuffled_order_that_repeats(grid, set_threads):
    set_threads(3)
    first = tickets(*grid)
    assert first != sorted(first) == list(range(np.prod(grid)))
    assert tickets(*grid) == first


def test_the_global_generators_are_left_alone():
    def draws(work):
        torch.manual_seed(1)
        np.random.seed(1)
        work()
        return torch.rand(()).item(), np.random.rand()

    assert draws(lambda: tickets(77)) == draws(lambda: None)


def test_the_variable_switches_it_on_and_each_mode_has_its_own_cache_entry(tmp_path):
    script = "from tests.runtime.checked.test_mode import tickets; print(tickets(9))"
    for setting, expected in (("1", tickets(9)), ("0", list(range(9)))):
        printed = run_python("-c", script, TILEWRIGHT_CHECKED=setting, TILEWRIGHT_CACHE_DIR=tmp_path, OMP_NUM_THREADS=1)
        assert printed.strip() == str(expected)
    assert len(list(tmp_path.glob("cpu/take_tickets-*"))) == 2


def test_the_context_manager_nests(set_threads):
    set_threads(1)
    with checked_mode(False):
        assert tickets(2) == [0, 1]
    assert tickets(2) == [1, 0]


@triton.jit
def load_three(x_ptr, out_ptr, stride):
    offs = tl.arange(0, 32)
    tl.store(out_ptr + offs, tl.load(x_ptr + offs * stride, offs < 3))
    tl.store(out_ptr + 32 + offs, tl.load(x_ptr + offs * stride, offs < 3, other=0))


POISONS = dict.fromkeys([torch.float16, torch.bfloat16, torch.float32, torch.float64], torch.nan)
POISONS |= {torch.int8: 0x5A, torch.int32: 0x5A5A_5A5A, torch.int64: 0x5A5A_5A5A_5A5A_5A5A, torch.bool: True}


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("dtype", POISONS, ids=str)
def test_masked_lanes_without_a_fill_value_are_poisoned(dtype, stride):
    out = torch.zeros(64, dtype=dtype)
    launch(load_three, (1,), torch.ones(5, dtype=dtype), out, stride)
    expected = torch.tensor([1] * 3 + [POISONS[dtype]] * 29 + [1] * 3 + [0] * 29, dtype=dtype)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@triton.jit
def square(x_ptr, out_ptr, k):
    offs = tl.arange(0, 16)
    offsets = offs[:, None] * 16 + offs[None, :]
    x = tl.load(x_ptr + offsets, offs[None, :] < k)
    tl.store(out_ptr + offsets, tl.dot(x, tl.trans(x)))


def test_poison_reaches_a_dot():
    out = torch.zeros(16, 16)
    launch(square, (1,), torch.ones(16, 16), out, 16)
    assert (out == 16).all()
    launch(square, (1,), torch.ones(16, 16), out, 15)
    assert out.isnan().all()


@triton.jit
def asserting(x_ptr: tl.pointer_type(tl.float32)):
    tl.device_assert(tl.load(x_ptr) > 0, "x is not positive")


def test_an_assertion_is_not_taken_for_a_fault():
    with pytest.raises(KernelAssertionError, match="x is not positive"):
        launch(asserting, (1,), torch.zeros(1))


def test_a_bare_address_has_no_bounds_to_check():
    x = torch.ones(1)
    with pytest.raises(LaunchError, match="needs a tensor, not an address"):
        launch(asserting, (1,), x.data_ptr())
