"""tl.dot. The operands are small integers, so every result is exact in any order of summation."""

import pytest
import torch
import triton
import triton.language as tl

from tests.runtime.support import assert_same, guarded
from tilewright.runtime.launch import checked_mode, launch


def integers(*shape, dtype=torch.float32):
    return torch.randint(-3, 4, shape).to(dtype)


@triton.jit
def tile(ptr, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TRANSPOSED: tl.constexpr = False):
    i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    return ptr + (j * rows + i if TRANSPOSED else i * columns + j), (i < rows) & (j < columns)


@triton.jit(do_not_specialize=["m", "n", "k"])
def all_layouts(a_ptrs, b_ptrs, c_ptr, m, n, k, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    for layout in tl.static_range(4):
        a_at, a_mask = tile(a_ptrs[layout // 2], m, k, M, K, layout // 2)
        b_at, b_mask = tile(b_ptrs[layout % 2], k, n, K, N, layout % 2)
        c_at, _ = tile(c_ptr + layout * M * N, M, N, M, N)
        a, b = tl.load(a_at, a_mask, 0.0), tl.load(b_at, b_mask, 0.0)
        tl.store(c_at, tl.dot(a, b, tl.load(c_at), input_precision="ieee", out_dtype=c_ptr.dtype.element_ty))


def check_layouts(dtype, total, block, sizes):
    for m, n, k in sizes:
        a, b, c = integers(m, k), integers(k, n), integers(4, *block[:2], dtype=total)
        expected = c.clone()
        expected[:, :m, :n] += (a @ b).to(total)
        operands = [(guarded(x.to(dtype)), guarded(x.T.to(dtype))) for x in (a, b)]
        launch(all_layouts, (1,), *operands, c, m, n, k, *block)
        assert torch.equal(c, expected), (m, n, k)


@pytest.mark.parametrize(
    ("dtype", "total"),
    [(torch.float32,) * 2, (torch.bfloat16, torch.float32), (torch.float64,) * 2],
    ids=lambda dtype: str(dtype)[6:],
)
def test_every_remainder_in_every_layout(dtype, total, every_vector_width):
    sizes = [(m, n, 1 + (7 * m + n) % 32) for m in range(1, 17) for n in (1, 5, 16, 17, 33, 48, 63, 65, 100, 128)]
    check_layouts(dtype, total, (16, 128, 32), [*sizes, (16, 128, 32)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=lambda dtype: str(dtype)[6:])
def test_long_products_of_few_rows(dtype, every_vector_width):
    sizes = [(m, n, k) for m in (1, 2, 3) for n in (1, 16, 37, 64) for k in (65, 128, 131, 256)]
    check_layouts(dtype, torch.float32, (4, 64, 256), sizes)


@pytest.mark.parametrize(
    ("dtype", "total"),
    [
        (torch.float16, torch.float32),
        (torch.float16, torch.float16),
        (torch.float8_e4m3fn, torch.float32),
        (torch.float8_e5m2, torch.float32),
        (torch.int8, torch.int32),
    ],
    ids=lambda dtype: str(dtype)[6:],
)
def test_other_types(dtype, total):
    check_layouts(dtype, total, (16, 32, 32), [(16, 32, 32), (13, 21, 19)])


@pytest.mark.parametrize("block", [(1, 1, 16), (1, 32, 16), (32, 1, 16), (2, 4, 16), (64, 2, 128)], ids=str)
def test_tiles_narrower_than_a_vector(block):
    check_layouts(torch.float32, torch.float32, block, [block, tuple(max(1, extent - 1) for extent in block)])


@triton.jit
def batched(a_ptr, b_ptr, c_ptr, count, N: tl.constexpr):
    h, i = tl.arange(0, 4)[:, None, None], tl.arange(0, 8)[None, :, None]
    k, j = tl.arange(0, 16), tl.arange(0, N)
    a = tl.load(a_ptr + h * 128 + i * 16 + k[None, None, :], h < count, 0.0)
    b = tl.load(b_ptr + h * 16 * N + j[None, :, None] * 16 + k[None, None, :], h < count, 0.0)
    shared = tl.load(b_ptr + 0 * h + k[None, :, None] + j[None, None, :] * 16)
    c = tl.dot(a, shared, tl.dot(a, tl.permute(b, 0, 2, 1), input_precision="ieee"), input_precision="ieee")
    tl.store(c_ptr + h * 8 * N + i * N + j[None, None, :], c)


@pytest.mark.parametrize("n", [2, 32])
def test_batches(n):
    a, b, c = guarded(integers(3, 8, 16)), guarded(integers(3, n, 16)), torch.ones(4, 8, n)
    launch(batched, (1,), a, b, c, 3, n)
    assert torch.equal(c, torch.cat([a @ (b + b[0]).mT, torch.zeros(1, 8, n)]))


@triton.jit
def odd_operands(a_ptr, b_ptr, out_ptr, n):
    i, j = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    offs = i * 16 + j
    b = tl.load(b_ptr + offs)
    operands = (
        tl.load(a_ptr + offs, j < n, other=2.0),
        tl.load(a_ptr + offs, (j <= i) & (j > i - n), other=0.0),
        tl.load(a_ptr + offs, (i >= n) & (j >= 3), other=0.0),
        tl.load(a_ptr + offs, (i + j) % 2 == 0, other=0.0),
        tl.load(a_ptr + offs, (i < 0) & (j < n), other=0.0),
        tl.trans(tl.load(a_ptr + offs, i < n, other=0.0)),
        tl.trans(tl.load(a_ptr + i + j, i % 2 == 0, other=0.0)),
        tl.load(a_ptr + j + 0 * i),
        tl.load(a_ptr + i + 0 * j),
        tl.full((16, 16), 2.0, tl.float32),
        tl.trans(b * 2),
        tl.load(a_ptr + 255 - offs),
    )
    for k in tl.static_range(len(operands)):
        tl.store(out_ptr + k * 512 + offs, tl.dot(operands[k], b, input_precision="ieee"))
        tl.store(out_ptr + k * 512 + 256 + offs, tl.dot(b, operands[k], input_precision="ieee"))


def test_masked_broadcast_and_computed_operands():
    a, b, n, out = integers(16, 16), integers(16, 16), 5, torch.ones(12, 2, 16, 16)
    i, j = torch.arange(16)[:, None], torch.arange(16)
    operands = [torch.where(j < n, a, 2), a * ((j <= i) & (j > i - n)), a * ((i >= n) & (j >= 3))]
    operands += [a * ((i + j) % 2 == 0), a * 0, (a * (i < n)).T, (a.flatten()[i + j] * (i % 2 == 0)).T]
    operands += [a[0].expand(16, 16), a[0].expand(16, 16).T, torch.full((16, 16), 2.0), 2 * b.T, a.flip(0, 1)]
    launch(odd_operands, (1,), a, b, out, n)
    for number, operand in enumerate(operands):
        assert torch.equal(out[number], torch.stack([operand @ b, b @ operand])), number


@triton.jit
def reused_totals(a_ptr, out_ptr, turns):
    offs = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    a = tl.load(a_ptr + offs)
    first = tl.dot(a, a)
    lazy_reader = first + 1
    second = tl.dot(a, a, first)
    squared = tl.dot(second, a, second)
    outside, total, previous, history = tl.dot(a, tl.trans(a)), a, a + 1, a
    for _ in range(turns):
        previous = total
        total = tl.dot(a, a, total)
        history += tl.dot(a, a, outside)
    results = (lazy_reader, second, squared, total, previous, history)
    for k in tl.static_range(len(results)):
        tl.store(out_ptr + k * 256 + offs, results[k])


def test_an_accumulator_that_is_read_again_is_not_overwritten():
    a, out = integers(16, 16), torch.ones(6, 16, 16)
    launch(reused_totals, (1,), a, out, 3)
    p = a @ a
    assert torch.equal(out, torch.stack([p + 1, 2 * p, 2 * p @ a + 2 * p, a + 3 * p, a + 2 * p, a + 3 * (p + a @ a.T)]))


@triton.jit
def clear(ptrs):
    tl.store(ptrs, 0.0)


@triton.jit
def writes_before_the_dot(x_ptr, out_ptr, yes):
    offs = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    for k in tl.static_range(4):
        ptrs = x_ptr + k * 256 + offs
        x = tl.load(ptrs)
        if k == 0:
            tl.store(ptrs, 0.0)
        elif k == 1:
            tl.atomic_xchg(ptrs, 0.0)
        elif k == 2:
            if yes:
                clear(ptrs)
        else:
            x = tl.trans(x)
            clear(ptrs)
        tl.store(out_ptr + k * 256 + offs, tl.dot(x, x))


def test_a_store_between_the_load_and_the_dot():
    x, out = integers(4, 16, 16), torch.ones(4, 16, 16)
    expected = x @ x
    launch(writes_before_the_dot, (1,), x, out, True)
    assert torch.equal(out, torch.cat([expected[:3], expected[3:].mT]))
    assert not x.any()


@triton.jit
def matmul(a_ptr, b_ptr, c_ptr, k):
    i, j, r = tl.arange(0, 16)[:, None], tl.arange(0, 32)[None, :], tl.arange(0, 16)
    a_ptrs, b_ptrs = a_ptr + i * k + r[None, :], b_ptr + r[:, None] * 32 + j
    total = tl.zeros((16, 32), tl.float32)
    for done in range(0, k, 16):
        a, b = tl.load(a_ptrs, r[None, :] < k - done, 0.0), tl.load(b_ptrs, r[:, None] < k - done, 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
        a_ptrs += 16
        b_ptrs += 16 * 32
    tl.store(c_ptr + i * 32 + j, total)


def test_a_main_loop_keeps_all_bits_and_propagates_infinity_and_nan():
    a, b, c = guarded(integers(16, 75) + 1024.5), guarded(integers(75, 32)), torch.ones(16, 32)
    a[3, 74], b[20, 7] = float("inf"), float("nan")
    launch(matmul, (1,), a, b, c, 75)
    assert_same(c, (a[:, :, None] * b).sum(1))


@triton.jit
def ragged_lines(a_ptr, b_ptr, c_ptr, spans_ptr, pitch, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    i, j, r = tl.arange(0, M), tl.arange(0, N), tl.arange(0, K)
    firsts, stops = tl.load(spans_ptr + r)[:, None], tl.load(spans_ptr + K + r)[:, None]
    across = tl.load(a_ptr + r[:, None] * pitch + i[None, :], (i[None, :] >= firsts) & (i[None, :] < stops), 0.0)
    b = tl.load(b_ptr + r[:, None] * pitch + j[None, :], (j[None, :] >= firsts // 4) & (j[None, :] < 2 * stops), 0.0)
    tl.store(c_ptr + i[:, None] * N + j[None, :], tl.dot(across.T, b, input_precision="ieee"))
    whole = tl.load(b_ptr + i[:, None] * pitch + j[None, :])
    tl.store(c_ptr + M * N + r[:, None] * N + j[None, :], tl.dot(across, whole, input_precision="ieee"))


@pytest.mark.parametrize("n", [8, 16, 128])
def test_many_lines_that_are_whole_partly_masked_or_absent(n, every_vector_width):
    m, k = 64, 128
    for pitch in (16, 200):
        a, b = (guarded(integers(k * pitch + 128)) for _ in range(2))
        spans = torch.tensor([[0, m], [0, m], [0, m], [0, 0], [5, m], [0, 9], [20, 41]])[torch.randint(7, (k,))]
        firsts, stops, c = spans[:, :1], spans[:, 1:], torch.ones(m + k, n)
        launch(ragged_lines, (1,), a, b, c, spans.T.int().contiguous(), pitch, m, n, k)
        i, j, lines = torch.arange(m), torch.arange(n), b.as_strided((k, n), (pitch, 1))
        across = a.as_strided((k, m), (pitch, 1)) * ((i >= firsts) & (i < stops))
        masked = lines * ((j >= firsts // 4) & (j < 2 * stops))
        assert torch.equal(c, torch.cat([across.T @ masked, across @ lines[:m]]))


@triton.jit(do_not_specialize=["steps"])
def sum_of_steps(a_ptr, b_ptr, c_ptr, depths_ptr, firsts_ptr, steps, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    """Each step has its own depth, and each row of A its own first element. Programs take rows, and share B."""
    i, j, k = tl.program_id(0) * M + tl.arange(0, M), tl.arange(0, N), tl.arange(0, K)
    total, rows = tl.zeros((M, N), tl.float32), tl.num_programs(0) * M
    for step in range(steps):
        in_k, firsts = k < tl.load(depths_ptr + step), tl.load(firsts_ptr + step * rows + i)
        a_mask = in_k[None, :] & (k[None, :] >= firsts[:, None])
        a = tl.load(a_ptr + (step * rows + i[:, None]) * K + k[None, :], a_mask, 0)
        b = tl.load(b_ptr + (step * K + k[:, None]) * N + j[None, :], in_k[:, None] & (j < N - 3)[None, :], 0)
        total = tl.dot(a, b, total, input_precision="ieee")
    tl.store(c_ptr + i[:, None] * N + j[None, :], total)


def check_sum_of_steps(dtype, n, depths, absent_share):
    steps, rows, depths = len(depths), 3 * 64, torch.tensor(depths, dtype=torch.int32)
    firsts = torch.randint(8, (steps, rows), dtype=torch.int32) * (torch.rand(steps, rows) < 0.1)
    firsts[torch.rand(steps, rows) < absent_share] = 64
    k = torch.arange(64)
    in_a = (k < depths[:, None, None]) & (k >= firsts[..., None])
    in_b = (k < depths[:, None])[..., None] & (torch.arange(n) < n - 3)
    a, b, c = integers(steps, rows, 64), integers(steps, 64, n), torch.empty(rows, n)
    hidden = [guarded(x.where(mask, torch.nan).to(dtype)) for x, mask in ((a, in_a), (b, in_b))]
    launch(sum_of_steps, (3,), *hidden, c, depths, firsts, steps, 64, n, 64)
    assert torch.equal(c, ((a * in_a) @ (b * in_b)).sum(0)), depths


@pytest.mark.parametrize("n", [16, 32, 128])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=lambda dtype: str(dtype)[6:])
def test_loops_of_short_steps(dtype, n, every_vector_width):
    for depths in ([21] * 7, [48] * 3, [32] * 17, [1, 2, 3], [63, 64, 0, 17, 63, 63, 63, 63, 63, 5] * 4, [64] * 16):
        for absent_share in (0, 0.05, 0.7):
            check_sum_of_steps(dtype, n, depths, absent_share)


def test_a_step_that_fills_its_tile_is_summed_from_zero():
    a, b, c = torch.ones(2, 64, 64), torch.ones(2, 64, 32), torch.empty(64, 32)
    a[0, :, 0] = 2**24
    a[0, :, 1:] = 0
    depths, firsts = torch.full((2,), 64, dtype=torch.int32), torch.zeros(2, 64, dtype=torch.int32)
    launch(sum_of_steps, (1,), a, b, c, depths, firsts, 2, 64, 32, 64)
    assert (c[:, :29] == 2**24 + 64).all()


@triton.jit
def multiply_then_overwrite(a_ptr, b_ptr, c_ptr):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tl.store(c_ptr + at, tl.dot(tl.load(a_ptr + at), tl.load(b_ptr + tl.trans(at)), input_precision="ieee"))


def test_a_packed_operand_is_not_used_after_its_memory_changed(set_threads):
    a, b, c = torch.eye(32).roll(1, 0), integers(32, 32), torch.empty(32, 32)
    for _ in range(2):
        launch(multiply_then_overwrite, (2,), a, b.add_(1), c)
        assert torch.equal(c, a @ b.T)
    # The programs of one thread run in order.
    expected = a @ (a @ b.T).T
    set_threads(1)
    with checked_mode(False):
        launch(multiply_then_overwrite, (2,), a, b, b)
    assert torch.equal(b, expected)
