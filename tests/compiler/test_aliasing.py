"""A loaded tile may be read where it lies, but must keep its values when that memory is written."""

import pytest
import torch
import triton
import triton.language as tl

from tests.runtime.support import assert_same
from tilewright.runtime.launch import launch


@triton.jit
def double(x_ptr, y_ptr):
    offs = tl.arange(0, 64)
    tl.store(y_ptr + offs, tl.load(x_ptr + offs) * 2)


@pytest.mark.parametrize("share", [lambda x: x, lambda x: torch.from_numpy(x.numpy())], ids=["views", "two storages"])
@pytest.mark.parametrize("shift", [0, 1, 63, 64])
def test_arguments_that_overlap(share, shift):
    memory = torch.arange(1.0, 129.0)
    x, y = share(memory[:64]), share(memory[shift : shift + 64])
    launch(double, (1,), x, y)
    assert_same(y, torch.arange(1.0, 65.0) * 2)


@triton.jit(noinline=True)
def clear(ptr):
    tl.store(ptr + tl.arange(0, 64), 0.0)


@triton.jit
def overwrite_before_the_last_use(x_ptr, spare_ptr, out_ptr, turns):
    offs = tl.arange(0, 64)
    for k in tl.static_range(7):
        row = x_ptr + k * 64
        doubled = tl.load(row + offs) * 2
        if k == 0:
            tl.store(row + offs, 0.0)
        elif k == 1:
            tl.atomic_xchg(row + offs, 0.0)
        elif k == 2:
            clear(row)
        elif k == 3:
            tl.store(tl.where(turns > 0, row, spare_ptr) + offs, 0.0)
        elif k == 4:
            doubled = tl.ravel(tl.reshape(doubled, (4, 16)) + 1) - 1
            if turns > 0:
                tl.store(row + offs, 0.0)
        elif k == 5:
            doubled = tl.load(spare_ptr + offs, offs >= turns * 64, other=doubled)
            tl.store(row + offs, 0.0)
        for _ in range(turns):
            tl.store(out_ptr + k * 64 + offs, doubled)
            if k == 6:
                tl.store(row + offs, 0.0)


def test_every_way_to_overwrite_what_was_loaded():
    x, out = torch.arange(1.0, 449.0), torch.zeros(448)
    launch(overwrite_before_the_last_use, (1,), x, torch.zeros(64), out, 2)
    assert_same(out, torch.arange(1.0, 449.0) * 2)
    assert not x.any()
