"""What our own kernels never do, and others may."""

import math

import pytest
import torch
import triton
import triton.language as tl

import tilewright as tw
from tests.compare import assert_matches_torch
from tilewright.cases import gpu_style

pytestmark = pytest.mark.usefixtures("enabled")
LARGEST = 2**31 - 1


@triton.jit
def copy_where_negative(x_ptr, loaded_ptr, stored_ptr, base, ROWS: tl.constexpr, LENGTH: tl.constexpr):
    offs = tl.arange(0, ROWS)[:, None] * LENGTH + tl.arange(0, LENGTH)[None, :]
    tl.store(loaded_ptr + offs, tl.load(x_ptr + offs, base + offs < 0, other=-1))
    tl.store(stored_ptr + offs, tl.load(x_ptr + offs), base + offs < 0)


@pytest.mark.parametrize("shape", [(1, 32), (1, 256), (4, 4), (4, 32)], ids=str)
def test_a_mask_that_wraps_inside_a_row(every_vector_width, shape):
    x = torch.arange(1.0, math.prod(shape) + 1)
    for base in (LARGEST - 6, LARGEST - 1000, -7):
        copy_where_negative[(1,)](x, loaded := torch.zeros_like(x), stored := torch.zeros_like(x), base, *shape)
        negative = torch.arange(len(x), dtype=torch.int32) + base < 0
        assert torch.equal(loaded, x.where(negative, -1)) and torch.equal(stored, x.where(negative, 0))


@triton.jit
def copy_at_wrapped(x_ptr, out_ptr, base):
    lanes = tl.arange(0, 32)
    offs = (base + lanes).to(tl.int64) + 2**31
    tl.store(out_ptr + lanes, tl.load(x_ptr + offs, lanes >= 8, other=0))


def test_an_address_that_wraps_inside_a_row():
    copy_at_wrapped[(1,)](x := torch.arange(1.0, 25), out := torch.zeros(32), LARGEST - 7)
    assert torch.equal(out[8:], x)
    with tw.triton.checked(), pytest.raises(tw.triton.MemoryFaultError, match="Address overflow"):
        copy_at_wrapped[(1,)](x, out, LARGEST - 7)


@triton.jit
def move(x_ptr, from_ptr, to_ptr, wanted_ptr, out_ptr, ROWS: tl.constexpr):
    lanes = tl.arange(0, ROWS)[:, None] * 64 + tl.arange(0, 64)[None, :]
    wanted = tl.load(wanted_ptr + lanes)
    values = tl.load(x_ptr + tl.load(from_ptr + lanes), wanted, other=3)
    tl.store(out_ptr + tl.load(to_ptr + lanes), values, wanted | (lanes % 2 == 0))


@pytest.mark.parametrize(
    ("dtype", "index"),
    [
        (torch.float32, torch.int32),
        (torch.bfloat16, torch.int64),
        (torch.int8, torch.int32),
        (torch.int64, torch.int64),
    ],
    ids=str,
)
def test_addresses_and_masks_from_data(every_vector_width, dtype, index):
    x, lanes = torch.randint(4, 100, (128,)).to(dtype), torch.arange(128)
    for sources, targets in ((lanes, lanes), (lanes // 32, lanes.roll(5)), (lanes * 7 % 128, lanes.flip(0))):
        for wanted in (torch.rand(128) < 0.5, lanes >= 0, lanes < 0):
            wild = sources.where(wanted, LARGEST)
            move[(1,)](x, wild.to(index), targets.to(index), wanted, out := torch.zeros_like(x), 2)
            expected = x[sources].where(wanted, 3 * (lanes % 2 == 0)).to(dtype)
            assert torch.equal(out[targets], expected)


@triton.jit
def rotate_columns(x_ptr, out_ptr, shift, length):
    rows, columns = tl.arange(0, 4)[:, None] * 64, tl.arange(0, 32)[None, :]
    tl.store(out_ptr + rows + (columns + shift) % length, tl.load(x_ptr + rows + (columns + 2 * shift) % length))


@pytest.mark.parametrize("shift", [0, 5, 10, 30])
def test_rows_that_may_or_may_not_wrap_around(shift):
    rotate_columns[(1,)](x := torch.randn(4, 64), out := torch.zeros(4, 64), shift, 45)
    expected, columns = torch.zeros(4, 64), torch.arange(32)
    expected[:, (columns + shift) % 45] = x[:, (columns + 2 * shift) % 45]
    assert torch.equal(out, expected)


@triton.jit
def masked_product(a_ptr, b_ptr, c_ptr, m, n, a_depth, b_depth, TRANSPOSED: tl.constexpr):
    down, across = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
    offs = down + across * 32 if TRANSPOSED else down * 32 + across
    a = tl.load(a_ptr + offs, (down < m) & (across < a_depth), other=0)
    b = tl.load(b_ptr + offs, (down < b_depth) & (across < n), other=0)
    tl.store(c_ptr + down * 32 + across, tl.dot(a, b, input_precision="ieee"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_dot_multiplies_masked_zeros_by_infinities(dtype, transposed):
    for m, n, a_depth, b_depth in ((5, 32, 32, 32), (32, 7, 32, 32), (0, 32, 32, 32), (2, 9, 20, 32), (20, 20, 32, 4)):
        a, b = torch.randint(1, 4, (2, 32, 32)).to(dtype)
        a[1, 25], b[30, 2], b[3, 4] = math.inf, math.nan, -math.inf
        stored = [x.T.contiguous() if transposed else x for x in (a, b)]
        masked_product[(1,)](*stored, c := torch.zeros(32, 32), m, n, a_depth, b_depth, transposed)
        a[m:], a[:, a_depth:], b[b_depth:], b[:, n:] = 0, 0, 0, 0
        torch.testing.assert_close(c, (a.float()[:, :, None] * b.float()).sum(1), rtol=0, atol=0, equal_nan=True)


def test_a_dot_keeps_subnormal_bfloat16():
    a, b = torch.zeros(32, 32, dtype=torch.bfloat16), torch.full((32, 32), 2.0**120, dtype=torch.bfloat16)
    a[31, 30] = 2.0**-130
    masked_product[(1,)](a, b, c := torch.zeros(32, 32), 32, 32, 32, 31, False)
    assert c[31].eq(2**-10).all() and not c[:31].any()


@triton.jit
def cast(x_ptr, out_ptr):
    tl.store(out_ptr + tl.arange(0, 16), tl.load(x_ptr + tl.arange(0, 16) % 4))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.uint32], ids=str)
def test_a_float_out_of_range_becomes_the_nearest_integer(dtype):
    cast[(1,)](torch.tensor([1e30, -math.inf, math.nan, 7.9]), out := torch.zeros(16, dtype=dtype))
    assert out.tolist() == [torch.iinfo(dtype).max, torch.iinfo(dtype).min, 0, 7] * 4


@triton.jit
def _steps_to_one(x):
    steps = 0
    while x > 1:
        x, steps = x // 2 if x % 2 == 0 else 3 * x + 1, steps + 1
    return steps


@triton.jit
def _swapped(first, second):
    return second, first


@triton.jit
def _negated(x):
    return -x


@triton.jit
def mapped(x_ptr, WAY: tl.constexpr):
    ptrs = x_ptr + tl.arange(0, 2)[:, None] * 2 + tl.arange(0, 2)[None, :]
    if WAY == "a loop":
        tl.store(ptrs, tl.map_elementwise(_steps_to_one, tl.load(ptrs)))
    elif WAY == "pairs":
        tl.store(ptrs, tl.map_elementwise(_swapped, tl.load(ptrs), pack=2)[0])
    else:
        tl.store(ptrs, tl.map_elementwise(_negated, tl.load(ptrs)))


@pytest.mark.parametrize(
    ("way", "expected"), [("a loop", [0, 8, 16, 111]), ("pairs", [6, 1, 27, 7]), ("arithmetic", [-1, -6, -7, -27])]
)
def test_map_elementwise(way, expected):
    mapped[(1,)](x := torch.tensor([1, 6, 7, 27], dtype=torch.int32), way)
    assert x.tolist() == expected


@triton.jit
def _matrix(x_ptr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return x_ptr + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def scaled_product(a_ptr, a_scales_ptr, b_ptr, b_scales_ptr, c_ptr):
    a, a_scales = tl.load(_matrix(a_ptr, 16, 64)), tl.load(_matrix(a_scales_ptr, 16, 2))
    b, b_scales = tl.load(_matrix(b_ptr, 32, 32)), tl.load(_matrix(b_scales_ptr, 32, 2))
    tl.store(_matrix(c_ptr, 16, 32), tl.dot_scaled(a, a_scales, "e4m3", b, b_scales, "e2m1"))


def test_dot_scaled():
    a, codes = torch.randint(-8, 8, (16, 64)).to(torch.float8_e4m3fn), torch.randint(16, (64, 32), dtype=torch.uint8)
    a_scales, b_scales = (torch.randint(125, 130, (rows, 2), dtype=torch.uint8) for rows in (16, 32))
    a_scales[3, 1] = 255
    scaled_product[(1,)](a, a_scales, codes[0::2] | codes[1::2] << 4, b_scales, c := torch.zeros(16, 32))
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    left, right = (each.view(torch.float8_e8m0fnu).float().repeat_interleave(32, 1) for each in (a_scales, b_scales))
    expected = (a.float() * left) @ (torch.cat([sizes, -sizes])[codes.long()] * right.T)
    torch.testing.assert_close(c, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_product_whose_tiles_wrap_around(dtype):
    a, b = torch.randn(70, 600, dtype=dtype), torch.randn(600, 300, dtype=dtype)
    assert_matches_torch(gpu_style.matmul, torch.matmul, a, b, backward=False)


@triton.jit
def sum_in_blocks(x_ptr, total_ptr, count):
    sums, turns = tl.zeros((32,), tl.float32), 0
    for start in range(0, count, 32):
        offs = start + tl.arange(0, 32)
        sums, turns = sums + tl.load(x_ptr + offs, offs < count, other=0), turns + 1
    tl.store(total_ptr, tl.sum(sums) + 1000 * turns)


def test_a_loop_that_turns_once_in_some_launches():
    for count, turns in ((20, 1), (32, 1), (33, 2), (0, 0), (-5, 0), (70, 3), (2, 1)):
        sum_in_blocks[(1,)](torch.ones(70), total := torch.zeros(1), count)
        assert total == max(count, 0) + 1000 * turns


@triton.jit
def shift_from_afar(x_ptr, out_ptr, distance, length, ROWS: tl.constexpr, WAY: tl.constexpr):
    columns = tl.arange(0, 1024)[None, :]
    offs = tl.arange(0, ROWS)[:, None] * 2048 + columns
    x = tl.load(x_ptr + offs, columns < length, other=0)
    if WAY == "rows":
        tl.store(out_ptr + distance + offs + 1, x, columns < length)
    elif WAY == "scattered":
        tl.store(out_ptr + distance + offs * 3 % 1024, 0)
    else:
        tl.store(out_ptr + distance + 700, 0)
    tl.store(out_ptr + offs, x)


@pytest.mark.parametrize("way", ["rows", "scattered", "one"])
@pytest.mark.parametrize("rows", [1, 2])
def test_a_store_that_reaches_one_argument_from_another(rows, way):
    for length in (1024, 1000):
        x, out = (before := torch.randn(rows, 2048)).clone(), torch.zeros(rows, 2048)
        shift_from_afar[(1,)](x, out, (x.data_ptr() - out.data_ptr()) // 4, length, rows, way)
        assert torch.equal(out[:, :length], before[:, :length]) and not torch.equal(x, before)
        assert way != "rows" or torch.equal(x[:, 1 : length + 1], before[:, :length])


@triton.jit
def multiply_and_double(a_ptr, b_ptr, c_ptr, distance, turns, SIZE: tl.constexpr):
    for _ in range(turns):
        product = tl.zeros((SIZE, SIZE), tl.float32)
        for _ in range(turns):
            product += tl.dot(tl.load(_matrix(a_ptr, SIZE, SIZE)), tl.load(_matrix(b_ptr, SIZE, SIZE)))
        tl.store(_matrix(c_ptr, SIZE, SIZE), product)
        tl.store(_matrix(c_ptr + distance, SIZE, SIZE), product)


def test_a_dot_sees_a_store_that_reached_its_operand_from_another_argument():
    a, b, c = torch.eye(128), torch.ones(128, 128), torch.zeros(128, 128)
    multiply_and_double[(1,)](a, b, c, (b.data_ptr() - c.data_ptr()) // 4, 2, 128)
    assert c.eq(4).all()
