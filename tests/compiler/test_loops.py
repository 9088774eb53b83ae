"""The loop IR, the rewrites before it, and their loops. Values are small integers, so sums are exact."""

import pytest
import torch
import triton
import triton.language as tl

from tests.runtime.support import guarded
from tilewright.compiler.buffers import flat_offset
from tilewright.compiler.expr import binary, convert, index, read
from tilewright.compiler.loops import Nest, fused, with_dense_axes_merged
from tilewright.runtime.launch import checked_mode, cpu_vectors, launch

SHAPE = (32, 8)


def buffer(name, order=(0, 1)):
    return read(name, "f32", flat_offset(SHAPE, order))


def nest(place, value):
    return Nest(SHAPE, (0, 1), (place,), (value,))


A, B, C, X = map(buffer, "abcx")


def test_nests_that_share_work_are_fused():
    square = binary("mul", X, X)
    (both,) = fused([nest(A, binary("add", A, square)), nest(B, binary("add", B, square))], 16)
    assert both.places == (A, B)
    assert len(fused([nest(A, X), nest(B, C)], 16)) == 2


@pytest.mark.parametrize(
    "nests",
    [
        [nest(A, X), nest(B, binary("add", A, X))],
        [nest(A, binary("add", buffer("b", (1, 0)), X)), nest(B, X)],
        [nest(A, X), nest(C, B), nest(B, X)],
    ],
    ids=["needs the first's result", "overwrites what the first reads elsewhere", "overwrites what lies between"],
)
def test_nests_stay_apart_where_their_order_matters(nests):
    assert fused(nests, 16) == nests


def test_axes_merge_only_if_every_operand_is_dense():
    merged = with_dense_axes_merged(nest(A, binary("add", B, X)), 16)
    assert merged.domain == [(1, 256)] and merged.places == (read("a", "f32", index(1)),)
    for other in (buffer("b", (1, 0)), buffer("b", (1,)), convert(index(0), "f32")):
        apart = nest(A, binary("add", other, X))
        assert with_dense_axes_merged(apart, 16) == apart


def c_of(kernel, folder, monkeypatch, *arguments):
    monkeypatch.setenv("TILEWRIGHT_DUMP_DIR", str(folder))
    with checked_mode(False), cpu_vectors("avx512"):
        launch(kernel, (1,), *arguments)
    return next(folder.glob(f"{kernel.__name__}*")).read_text()


@triton.jit
def moments(out_ptr, x_ptr):
    x = tl.load(x_ptr + tl.arange(0, 1024))
    total = tl.sum(x)
    tl.store(out_ptr, total)
    tl.store(out_ptr + 1, tl.max(x * x))
    tl.store(out_ptr + 2, tl.sum(x - total))


def test_independent_reductions_share_a_loop(tmp_path, monkeypatch):
    x, out = torch.randint(-3, 4, (1024,)).float(), torch.empty(3)
    source = c_of(moments, tmp_path, monkeypatch, out, x)
    assert out.tolist() == [x.sum(), x.square().max(), (x - x.sum()).sum()]
    assert source.count("< 1024; i_") - source.count("+= 16") == 2


@triton.jit(do_not_specialize=["rows", "length"])
def centre_rows(out_ptr, x_ptr, rows, length, COLUMNS: tl.constexpr):
    i, j = tl.arange(0, 64)[:, None], tl.arange(0, COLUMNS)[None, :]
    mask = (i < rows) & (j < length)
    x = tl.load(x_ptr + i * length + j, mask, -9)
    tl.store(out_ptr + i * length + j, x - tl.max(x, 1)[:, None] + j, mask)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int8], ids=str)
@pytest.mark.parametrize("columns", [2, 4, 8])
def test_short_rows_across_the_lanes(columns, dtype, every_vector_width):
    for rows, length in [(64, columns), (37, columns - 1), (1, 1)]:
        x = guarded(torch.randint(-3, 4, (rows, length)).to(dtype))
        out = guarded(torch.zeros_like(x))
        launch(centre_rows, (1,), out, x, rows, length, columns)
        assert torch.equal(out, x - x.amax(1, keepdim=True) + torch.arange(length).to(dtype))


@triton.jit(do_not_specialize=["length"])
def column_maxima(out_ptr, x_ptr, present_ptr, length):
    i, j = tl.arange(0, 8)[:, None], tl.arange(0, 64)[None, :]
    x = tl.load(x_ptr + i * length + j, (tl.load(present_ptr + i) != 0) & (j < length), -9)
    tl.store(out_ptr + tl.arange(0, 64), tl.max(x.to(tl.float32), 0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int8], ids=str)
def test_rows_that_end_early_or_are_absent_are_read_in_place(dtype, every_vector_width):
    out, present = torch.empty(64), torch.tensor([1, 0, 1, 1, 0, 1, 1, 1])
    for length in (0, 1, 15, 16, 17, 63, 64):
        x = guarded(torch.randint(-8, 0, (8, max(length, 1))).to(dtype))
        launch(column_maxima, (1,), out, x, present, length)
        assert out.tolist() == x[present != 0].amax(0).tolist()[:length] + [-9] * (64 - length)


@triton.jit
def swap_if(out_ptr, x_ptr, turns, swaps):
    offs = tl.arange(0, 128)
    a, b = tl.load(x_ptr + offs), tl.zeros([128], tl.float32)
    for _ in range(turns):
        a, b = a + 1, b + a
    if swaps:
        a, b = b * 2, a
    tl.store(out_ptr + offs, a)
    tl.store(out_ptr + 128 + offs, b)


@pytest.mark.parametrize("swaps", [0, 2])
def test_a_branch_that_reuses_the_buffers_of_its_operands(swaps):
    x, out = torch.arange(128.0), torch.empty(2, 128)
    launch(swap_if, (1,), out, x, 2, swaps)
    a, b = x + 2, 2 * x + 1
    assert torch.equal(out, torch.stack((2 * b, a) if swaps else (a, b)))
