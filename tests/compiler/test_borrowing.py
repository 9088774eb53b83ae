"""A load that is read in place must still give the values that memory held when it ran."""

import pytest
import torch
import triton
import triton.language as tl

from tilewright.runtime.launch import launch

pytestmark = pytest.mark.usefixtures("every_vector_width")


@triton.jit
def store_twice(x_ptr, first_ptr, second_ptr):
    offs = tl.arange(0, 64)
    x = tl.load(x_ptr + offs)
    tl.store(first_ptr + offs, x + 1)
    tl.store(second_ptr + offs, x * 2)


@pytest.mark.parametrize("shift", [0, 5, 64])
def test_a_store_through_an_overlapping_argument(shift):
    memory, doubled = torch.randn(128), torch.empty(64)
    x = memory[:64].clone()
    launch(store_twice, (1,), memory, memory[shift:], doubled)
    assert torch.equal(memory[shift : shift + 64], x + 1)
    assert torch.equal(doubled, x * 2)


@triton.jit
def sum_after_clearing(x_ptr, out_ptr, rounds):
    offs = tl.arange(0, 64)
    x = tl.load(x_ptr + offs)
    for turn in range(rounds):
        tl.store(out_ptr + turn, tl.sum(x))
        tl.store(x_ptr + offs, 0)


def test_a_store_later_in_a_loop_that_reads_the_tile():
    x, out = torch.ones(64), torch.empty(3)
    launch(sum_after_clearing, (1,), x, out, 3)
    assert out.tolist() == [64] * 3


@triton.jit
def masked_rows(x_ptr, lengths_ptr, out_ptr, transposed_ptr):
    rows, columns = tl.arange(0, 16)[:, None], tl.arange(0, 32)[None, :]
    x = tl.load(x_ptr + rows * 32 + columns, columns < tl.load(lengths_ptr + rows), other=-1)
    tl.store(out_ptr + rows * 32 + columns, x)
    tl.store(transposed_ptr + columns * 16 + rows, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_whole_partial_and_empty_rows(dtype):
    x, lengths = torch.arange(512).view(16, 32).to(dtype), torch.tensor([32, 0, 7, 40] * 4)
    out, transposed = torch.empty_like(x), x.new_empty(32, 16)
    launch(masked_rows, (1,), x, lengths, out, transposed)
    assert torch.equal(out, torch.where(torch.arange(32) < lengths[:, None], x, -1))
    assert torch.equal(transposed, out.t())
