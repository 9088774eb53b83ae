"""Loads and stores. Tensors end, or begin, at a page that may not be touched."""

import itertools
import mmap

import pytest
import torch
import triton
import triton.language as tl

from tests.runtime.support import assert_same, guarded
from tilewright.runtime.launch import launch

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int8, torch.int16, torch.bool]


def numbers(*shape, dtype=torch.float32):
    return torch.randint(0, 2 if dtype == torch.bool else 100, shape).to(dtype)


@triton.jit
def copy_windows(sources, copies, seen, start, stop, BLOCK: tl.constexpr):
    offs = tl.arange(0, BLOCK)
    mask = (offs >= start) & (offs < stop)
    for i in tl.static_range(len(sources)):
        x = tl.load(sources[i] + (offs - start), mask, other=1)
        tl.store(copies[i] + (offs - start), x, mask)
        tl.store(seen[i] + offs, x)


@pytest.mark.parametrize("block", [2, 32])
def test_every_window_of_a_row(block, every_vector_width):
    for side in ("start", "end"):
        room = [[guarded(numbers(block, dtype=dtype), side) for dtype in DTYPES] for _ in range(2)]
        for start, stop in itertools.combinations(range(block + 1), 2):
            part = slice(0, stop - start) if side == "start" else slice(start - stop, None)
            sources, copies = (tuple(x[part] for x in group) for group in room)
            seen = tuple(torch.zeros(block, dtype=dtype) for dtype in DTYPES)
            for x in room[1]:
                x.zero_()
            launch(copy_windows, (1,), sources, copies, seen, start, stop, block)
            for source, whole_copy, tile in zip(sources, room[1], seen, strict=True):
                expected_copy, expected_tile = torch.zeros_like(tile), torch.ones_like(tile)
                expected_copy[part] = expected_tile[start:stop] = source
                assert torch.equal(whole_copy, expected_copy), (source.dtype, start, stop)
                assert torch.equal(tile, expected_tile), (source.dtype, start, stop)


MASKS = [
    lambda i, j, n: (i < n) & (j < n),
    lambda i, j, n: i < n,
    lambda i, j, n: j <= n,
    lambda i, j, n: n > j + 3,
    lambda i, j, n: n - j >= 0,
    lambda i, j, n: n - j < 2,
    lambda i, j, n: (j <= i + n) & (j > i - 2),
    lambda i, j, n: (j < n) | (j > 20),
    lambda i, j, n: ~(j < n),
    lambda i, j, n: (j % 3 == 0) & (j < n),
    lambda i, j, n: j * 2 < n,
    lambda i, j, n: j == n,
    lambda i, j, n: torch.tensor(n > 4),
    lambda i, j, n: i * 32 + j < n * 5,
    lambda i, j, n: (j < n) & (j > 9) & (j < 25),
    lambda i, j, n: (j - n >= 0) & (j - n < 6),
]


@triton.jit
def under_masks(x_ptr, loaded_ptr, stored_ptr, n):
    i, j = tl.arange(0, 8)[:, None], tl.arange(0, 32)[None, :]
    masks = ((i < n) & (j < n), i < n, j <= n, n > j + 3, n - j >= 0, n - j < 2, (j <= i + n) & (j > i - 2))
    masks += ((j < n) | (j > 20), ~(j < n), (j % 3 == 0) & (j < n), j * 2 < n, j == n, n > 4, i * 32 + j < n * 5)
    masks += ((j.to(tl.int64) < n) & (j > 9) & (j < 25), (j - n).to(tl.uint32) < 6)
    offs = i * 32 + j
    for k in tl.static_range(len(masks)):
        tl.store(loaded_ptr + k * 256 + offs, tl.load(x_ptr + offs, masks[k], other=-offs))
        tl.store(stored_ptr + k * 256 + offs, offs, masks[k])


def test_every_shape_of_mask(every_vector_width):
    dtype = torch.int32
    x, offs = guarded(numbers(8, 32, dtype=dtype)), torch.arange(256).view(8, 32).to(dtype)
    for n in (-(2**30) // 5, -3, 0, 2, 5, 7, 8, 17, 31, 32, 33, 2**30 // 5):
        loaded, stored = torch.full((2, len(MASKS), 8, 32), -1, dtype=dtype)
        launch(under_masks, (1,), x, loaded, stored, n)
        masks = torch.stack([mask(torch.arange(8)[:, None], torch.arange(32), n).expand(8, 32) for mask in MASKS])
        assert_same(loaded, torch.where(masks, x, -offs), f"load with n = {n}")
        assert_same(stored, torch.where(masks, offs, -1), f"store with n = {n}")


@triton.jit
def between(out_ptr, base: tl.int64, low: tl.int64, high: tl.int64):
    offs = tl.arange(0, 32)
    tl.store(out_ptr + offs, 1, (base + offs >= low) & (base + offs <= high))
    tl.store(out_ptr + 32 + offs, 1, (base + offs > low) & (base + offs < high))


def test_mask_bounds_at_the_ends_of_int64():
    bounds = [-(2**63), -(2**63) + 5, -(2**40), -7, 0, 9, 2**32 + 3, 2**63 - 9, 2**63 - 1]
    for base, low, high in itertools.product([-(2**63), -16, 0, 2**32, 2**63 - 32], bounds, bounds):
        out, values = torch.zeros(2, 32, dtype=torch.int32), range(base, base + 32)
        launch(between, (1,), out, base, low, high)
        expected = [[low <= value <= high for value in values], [low < value < high for value in values]]
        assert out.tolist() == expected, (base, low, high)


@triton.jit
def copy_matrix(x_ptr, y_ptr, m, n, x_strides, y_strides, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    j = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    mask = (i < m) & (j < n)
    x = tl.load(x_ptr + i * x_strides[0] + j * x_strides[1], mask)
    tl.store(y_ptr + i * y_strides[0] + j * y_strides[1], x + 1, mask)


def check_copy(x, y, block):
    grid = [triton.cdiv(size, extent) for size, extent in zip(x.shape, block, strict=True)]
    launch(copy_matrix, grid, x, y, *x.shape, x.stride(), y.stride(), *block)
    assert_same(y, x + 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_transposing_copy(dtype, every_vector_width):
    check_copy(guarded(numbers(45, 37, dtype=dtype)).T, guarded(torch.zeros(37, 45, dtype=dtype)), (16, 32))


@pytest.mark.parametrize("block", [(2, 32), (32, 2), (1, 1)], ids=str)
def test_transposing_copy_of_narrow_tiles(block):
    check_copy(guarded(numbers(37, 45)), guarded(torch.zeros(45, 37)).T, block)


def test_strided_and_broadcast_sources():
    for x in (guarded(numbers(21, 67))[::2, ::3], guarded(numbers(1, 1)).expand(11, 23)):
        y = guarded(torch.zeros(11, 45))
        check_copy(x, y[:, ::2], (8, 16))
        assert not y[:, 1::2].any()


def test_offsets_beyond_32_bits():
    memory = torch.frombuffer(mmap.mmap(-1, 2**32 + 16, flags=mmap.MAP_PRIVATE), dtype=torch.int8)
    x = memory.as_strided((5, 16), (2**30, 1)).copy_(numbers(5, 16))
    check_copy(x, torch.zeros(5, 16, dtype=torch.int8), (8, 16))


@triton.jit
def indirect(x_ptr, ids_ptr, addresses_ptr, out_ptr, n):
    i, j = tl.arange(0, 8), tl.arange(0, 16)
    ids = tl.load(ids_ptr + i)
    offs = i[:, None] * 16 + j[None, :]
    rows = tl.load(x_ptr + ids[:, None] * 16 + j[None, :], (ids < n)[:, None], other=0)
    tl.store(out_ptr + offs, rows)
    tl.store(out_ptr + 128 + offs, tl.load(x_ptr + n * 16 - 1 - offs, offs < n * 16, other=-1.0))
    pointers = tl.load(addresses_ptr + i).to(tl.pointer_type(tl.float32))
    tl.store(
        out_ptr + 256 + offs, tl.load(pointers[:, None] + j[None, :], pointers.to(tl.int64)[:, None] != 0, other=0)
    )
    tl.store(out_ptr + 384 + ids[:, None] * 16 + j[None, :], rows, (ids < n)[:, None])
    tl.store(out_ptr + 512 + offs, tl.load(x_ptr + n * 16, n < 0, other=7) + tl.load(x_ptr + 3, volatile=True))


def test_gathered_reversed_scattered_and_null_pointers():
    x, ids = guarded(numbers(5, 16)), torch.tensor([4, 2**40, 0, 5, 3, 1, 9, 2])
    addresses = torch.tensor([x[i].data_ptr() if i < 5 else 0 for i in ids.tolist()])
    out = torch.zeros(5, 8, 16)
    launch(indirect, (1,), x, ids, addresses, out, 5)
    rows, zeros = torch.where((ids < 5)[:, None], x[ids.clamp(max=4)], 0), torch.zeros(3, 16)
    filled = (7 + x[0, 3]).expand(8, 16)
    assert_same(out, torch.stack([rows, torch.cat([x.flip(0, 1), zeros - 1]), rows, torch.cat([x, zeros]), filled]))


@triton.jit
def through_descriptors(x_ptr, y_ptr, seen_ptr, m, n, stride):
    source = tl.make_tensor_descriptor(x_ptr, [m, n], [stride, 1], [8, 16])
    target = tl.make_tensor_descriptor(y_ptr, [m, n], [stride, 1], [8, 16])
    for row in range(0, m, 8):
        target.store([row, tl.program_id(0) * 16], source.load([row, tl.program_id(0) * 16]) + 1)
    tl.store(seen_ptr + tl.arange(0, 8)[:, None] * 16 + tl.arange(0, 16)[None, :], source.load([m - 3, -4]))


def test_tensor_descriptors():
    x, y, seen = guarded(numbers(13, 28)), guarded(torch.zeros(13, 28)), torch.ones(8, 16)
    launch(through_descriptors, (2,), x, y, seen, 13, 26, 28)
    assert_same(y, torch.nn.functional.pad(x[:, :26] + 1, (0, 2)))
    assert_same(seen, torch.nn.functional.pad(x[-3:, :12], (4, 0, 0, 5)))


@triton.jit
def through_block_pointers(x_ptr, y_ptr, m, n):
    source = tl.make_block_ptr(x_ptr, (m, n), (n, 1), (0, 0), (8, 32), (1, 0))
    target = tl.make_block_ptr(y_ptr, (m, n), (n, 1), (0, 0), (8, 32), (1, 0))
    for _ in range(0, m, 8):
        tl.store(target, tl.load(source, boundary_check=(0, 1), padding_option="zero") + 1, boundary_check=(0, 1))
        source, target = tl.advance(source, (8, 0)), tl.advance(target, (8, 0))


@pytest.mark.filterwarnings("ignore:.*make_block_ptr.*")
def test_block_pointers():
    x, y = guarded(numbers(13, 27)), guarded(torch.zeros(13, 27))
    launch(through_block_pointers, (1,), x, y, 13, 27)
    assert_same(y, x + 1)


@triton.jit
def centre(x_ptr, y_ptr, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offs)
    tl.store(y_ptr + offs, tl.cumsum(x, 0) - tl.sum(x))


def test_the_largest_tile_that_triton_allows(set_threads):
    """Two of these tiles would not fit on a thread's stack."""
    set_threads(2)
    x = numbers(2, 2**20, dtype=torch.int64)
    y = torch.zeros_like(x)
    launch(centre, (2,), x, y, 2**20)
    assert_same(y, x.cumsum(1) - x.sum(1, keepdim=True))
