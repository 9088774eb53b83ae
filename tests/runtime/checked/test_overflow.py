"""Each formula gives 16 offsets. With a stride of 2^30, the fourth step wraps round to where it began."""

import pytest
import torch
import triton
import triton.language as tl

from tests.runtime.support import faults, untouched
from tilewright.runtime.launch import launch


@triton.jit
def product(offs, steps, stride):
    return steps * stride + offs


@triton.jit
def widened_too_late(offs, steps, stride):
    return (steps * stride).to(tl.int64) + offs


@triton.jit
def narrowed(offs, steps, stride):
    return (steps.to(tl.int64) * stride + offs).to(tl.int32)


@triton.jit
def shifted(offs, steps, stride):
    return (stride << steps // 2) + offs


@triton.jit
def subtracted(offs, steps, stride):
    return offs - steps * -stride


@triton.jit
def selected(offs, steps, stride):
    return tl.maximum(tl.where(steps > 0, steps * stride + offs, 0), 0)


@triton.jit
def viewed(offs, steps, stride):
    first, _ = tl.split(tl.join(steps * stride + offs, offs))
    return tl.ravel(tl.trans(tl.reshape(first, (4, 4))))


@triton.jit
def for_loop(offs, steps, stride):
    for _ in range(steps):
        offs += stride
    return offs


@triton.jit
def while_loop(offs, steps, stride):
    while steps > 0:
        offs += stride
        steps -= 1
    return offs


@triton.jit
def branch(offs, steps, stride):
    if steps > 0:
        for _ in range(steps):
            offs += stride
    return offs


@triton.jit
def early_return(offs, steps, stride):
    if steps < 0:
        return offs
    for _ in range(steps):
        offs += stride
    return offs


@triton.jit(noinline=True)
def multiply(a, b):
    return a * b


@triton.jit
def called(offs, steps, stride):
    return multiply(steps, stride) + multiply(steps, stride * 0) + offs


@triton.jit
def gather(x_ptr, out_ptr, steps, stride, n, FORMULA: tl.constexpr):
    offs = tl.arange(0, 16)
    x = tl.load(x_ptr + FORMULA(offs, steps, stride), offs < n, other=0)
    tl.store(out_ptr + offs, x)


WRAPPING = [product, widened_too_late, narrowed, shifted, subtracted, selected, viewed]
WRAPPING += [for_loop, while_loop, branch, early_return, called]


@pytest.mark.parametrize("formula", WRAPPING, ids=lambda function: function.__name__)
def test_an_offset_that_wraps_to_a_valid_one(formula):
    x, out = torch.arange(64.0), torch.zeros(16)
    launch(gather, (1,), x, out, 4, 8, 16, formula)
    assert torch.equal(out.sort().values, x[32:48])
    launch(gather, (1,), x, out, 4, 2**30, 0, formula)
    assert not out.any()
    message = f"Address overflow: program (0, 0, 0) loads offset 0 of x_ptr in place of offset {2**32} of x_ptr"
    with faults(message, gather, "tl.load"):
        launch(gather, (1,), x, out, 4, 2**30, 16, formula)


@triton.jit
def hashed(offs, steps, stride):
    return ((offs + steps) * stride >> 7) & 31


@triton.jit
def hashed_to_remainder(offs, steps, stride):
    return ((offs + steps) * stride).to(tl.uint32) % 61


@triton.jit
def cancelling(offs, steps, stride):
    return offs * (stride + 2) - offs * stride


@pytest.mark.parametrize(
    ("formula", "offset"),
    [
        (hashed, lambda i: ((i + 4) * 1_640_531_527 >> 7) & 31),
        (hashed_to_remainder, lambda i: (i + 4) * 1_640_531_527 % 2**32 % 61),
        (cancelling, lambda i: 2 * i),
    ],
    ids=["masked hash", "remainder", "cancelling"],
)
def test_wrapping_that_does_not_reach_the_address(formula, offset):
    out = torch.zeros(16)
    launch(gather, (1,), torch.arange(64.0), out, 4, 1_640_531_527, 16, formula)
    assert out.tolist() == [offset(i) for i in range(16)]


@triton.jit
def fill(x_ptr, start, n, INDEX: tl.constexpr, MASK_OFFSETS: tl.constexpr):
    offs = start.to(INDEX) + tl.arange(0, 32)
    tl.store(x_ptr + offs, 1, offs < start + n if MASK_OFFSETS else tl.arange(0, 32) < n)


def test_a_row_that_crosses_the_largest_int32():
    x, start = untouched(2**31 + 32, torch.int8), 2**31 - 8
    message = f"Address overflow: ... stores offset {-(2**31)} of x_ptr in place of offset {2**31} of x_ptr"
    launch(fill, (1,), x, start, 8, tl.int32, False)
    assert x[start:].sum() == 8
    with faults(message, fill, "tl.store"):
        launch(fill, (1,), x, start, 9, tl.int32, False)
    # The lanes that wrap are negative, so this mask lets them through.
    with faults(message, fill, "tl.store"):
        launch(fill, (1,), x, start, 4, tl.int32, True)
    launch(fill, (1,), x, start, 32, tl.int64, False)
    assert x[start:].sum() == 32


@triton.jit
def add_rows(table_ptr, ids_ptr, steps, width):
    ptrs = table_ptr + tl.load(ids_ptr + tl.arange(0, 16))[:, None] * width + tl.arange(0, 2)[None, :]
    for _ in range(steps):
        tl.atomic_add(ptrs, 1)
        ptrs += 2


def test_loaded_ids_in_a_pointer_that_a_loop_moves():
    table, ids = torch.zeros(16, 64), torch.arange(16, dtype=torch.int32)
    launch(add_rows, (1,), table, ids, 32, 64)
    assert torch.equal(table, torch.ones(16, 64))
    ids[9] = 2**26
    with faults(f"Address overflow: ... in place of offset {2**32} of table_ptr", add_rows, "atomic_add"):
        launch(add_rows, (1,), table, ids, 32, 64)
