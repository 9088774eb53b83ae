"""A repeated launch skips Python's sorting of arguments, and must still do what the first one did."""

import sys
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl

from tests.runtime.test_arguments import WITHOUT_STORAGE, checksum, describe, of_constant
from tilewright.common.errors import KernelAssertionError, LaunchError
from tilewright.runtime import launch as launch_module
from tilewright.runtime.launch import checked_mode, launch, observing


@pytest.fixture(autouse=True)
def unchecked():
    with checked_mode(False):
        yield


@pytest.fixture
def sorted_in_python(monkeypatch):
    calls, flatten = [], launch_module.flatten
    monkeypatch.setattr(launch_module, "flatten", lambda *args: calls.append(None) or flatten(*args))
    return calls


class View(NamedTuple):
    data: torch.Tensor
    stride: int


@triton.jit
def mixed(out_ptr, view, absent, flag, precise: tl.float64, scale=10, MODE: tl.constexpr = "add"):
    value = tl.load(view.data + view.stride) * scale + flag
    tl.store(out_ptr + tl.program_id(1), value + precise if MODE == "add" else value - precise)


def test_new_values_of_a_known_kind_stay_out_of_python(sorted_in_python):
    def run(stride, flag, precise, mode, **rest):
        out, view = torch.zeros(3, dtype=torch.float64), View(torch.arange(9.0), stride)
        launch(mixed, (1, 2), out, view, None, flag, precise=precise, MODE="".join(mode), **rest)
        return out.tolist()

    for _ in range(2):
        sorted_in_python.clear()
        assert run(2, True, 0.1, "add") == [21.1, 21.1, 0]
        assert run(5, False, -0.5, "add") == [49.5, 49.5, 0]
        assert run(1, False, 3, "sub", scale=-4) == [-7, -7, 0]
    assert not sorted_in_python


def test_kinds_that_python_tells_apart_stay_apart():
    widths = {0: 32, 1: 0, 2**31 - 1: 32, -(2**31): 32, 2**31: 64, -(2**31) - 1: 64}
    constants = [0.0, -0.0, 1, True, 1.0, "a", "b"]
    for _ in range(2):
        for value, width in widths.items():
            out = torch.zeros(2, dtype=torch.int64)
            launch(describe, (1,), out, value)
            assert out.tolist() == [value, width]
        found = torch.zeros(7, dtype=torch.int32)
        for number, constant in enumerate(constants):
            launch(of_constant, (1,), found[number:], constant)
        assert (found - found[0]).tolist() == [checksum(constant) - checksum(0.0) for constant in constants]


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
@pytest.mark.parametrize("name", WITHOUT_STORAGE)
def test_a_tensor_without_storage_is_refused_after_one_with(name):
    launch(describe, (1,), torch.zeros(4), 5)
    with pytest.raises(LaunchError, match="storage"):
        launch(describe, (1,), WITHOUT_STORAGE[name](), 5)


@pytest.mark.parametrize("grid", [(), (-1,), (2**31,), (2**64,), (1, 65_536), (1, 1, 1, 1), (2.0,), 4])
def test_a_bad_grid_is_refused_after_a_good_one(grid):
    launch(describe, (1,), torch.zeros(4), 5)
    with pytest.raises(LaunchError, match="grid"):
        launch(describe, grid, torch.zeros(4), 5)


@triton.jit
def shift(to_ptr, from_ptr, limit):
    tl.device_assert(limit > 2, "too small")
    offs = tl.arange(0, 64)
    tl.store(to_ptr + offs, tl.load(from_ptr + offs))


def test_overlap_and_assertions_are_judged_in_each_launch():
    launch(shift, (1,), torch.zeros(64), torch.zeros(64), 5)
    x = torch.arange(65.0)
    launch(shift, (1,), x[1:], x, 5)
    assert x.tolist() == [0, *range(64)]
    with pytest.raises(KernelAssertionError, match="too small"):
        launch(shift, (1,), x[1:], x, 0)


def test_an_observer_sees_a_known_launch():
    out, seen = torch.zeros(2), []
    launch(describe, (1,), out, 5)
    with observing(lambda *launched: seen.append(launched), execute=False):
        launch(describe, (1,), out, 6)
    assert (len(seen), out[0]) == (1, 5)


def test_no_reference_is_kept_or_lost():
    to, source = torch.zeros(64), torch.zeros(64)
    watched = [to, source, to.untyped_storage(), torch.float32, torch.Tensor]
    launch(shift, (1,), to, source, 5)
    before = list(map(sys.getrefcount, watched))
    for _ in range(100):
        launch(shift, (1,), to, source, 5)
    assert list(map(sys.getrefcount, watched)) == before
