"""Reductions and scans."""

import pytest
import torch
import triton
import triton.language as tl

from tests.runtime.support import INF, NAN, assert_same
from tilewright.runtime.launch import launch


@triton.jit
def offsets(SHAPE: tl.constexpr):
    count: tl.constexpr = SHAPE[0] * SHAPE[1] * SHAPE[2]
    return tl.reshape(tl.arange(0, count), SHAPE)


@triton.jit
def compose(scale, shift, next_scale, next_shift):
    """Not commutative, so a scan must keep its order."""
    return scale * next_scale, shift * next_scale + next_shift


@triton.jit
def along_every_axis(x_ptr, reduced, scanned_ptr, SHAPE: tl.constexpr):
    offs = offsets(SHAPE)
    x = tl.load(x_ptr + offs)
    for axis in tl.static_range(3):
        largest, where = tl.max(x, axis, return_indices=True, keep_dims=True)
        results = (tl.sum(x, axis, keep_dims=True), tl.min(x, axis, keep_dims=True), largest, where)
        for k in tl.static_range(4):
            tl.store(reduced[axis] + k * largest.numel + offsets(largest.shape), results[k])
        tl.store(scanned_ptr + 2 * axis * x.numel + offs, tl.cumsum(x, axis))
        signs = tl.where(x > 0, 1, -1).to(x.dtype)
        tl.store(scanned_ptr + (2 * axis + 1) * x.numel + offs, tl.associative_scan((signs, x), axis, compose, True)[1])


def check_every_axis(shape, dtype):
    x = torch.randint(-5, 6, shape).to(dtype)
    reduced = tuple(torch.zeros(4, *x.sum(axis).shape, dtype=dtype) for axis in range(3))
    scanned = torch.zeros(3, 2, *shape, dtype=dtype)
    launch(along_every_axis, (1,), x, reduced, scanned, shape)
    for axis in range(3):
        expected = [x.sum(axis), x.amin(axis), x.amax(axis), x.argmax(axis)]
        assert torch.equal(reduced[axis], torch.stack([each.to(dtype) for each in expected])), axis
        states = [0]
        for part in reversed(x.unbind(axis)):
            states.insert(0, states[0] * torch.where(part > 0, 1, -1) + part)
        assert torch.equal(scanned[axis], torch.stack([x.cumsum(axis), torch.stack(states[:-1], axis)]).to(dtype)), axis


@pytest.mark.parametrize(("shape", "dtype"), [((2, 8, 128), torch.float32), ((4, 32, 16), torch.int64)], ids=str)
def test_every_axis(shape, dtype, every_vector_width):
    check_every_axis(shape, dtype)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((1, 1, 1), torch.float32), ((32, 1, 2), torch.float64), ((1, 16, 1), torch.float16), ((2, 4, 16), torch.int8)],
    ids=str,
)
def test_every_axis_of_small_tiles(shape, dtype):
    check_every_axis(shape, dtype)


@triton.jit
def welford(mean, spread, count, other_mean, other_spread, other_count):
    total, gap = count + other_count, other_mean - mean
    share = tl.where(total == 0, 0, other_count / total)
    return mean + gap * share, spread + other_spread + gap * gap * count * share, total


@triton.jit
def moments(x_ptr, out_ptr, n):
    i, j = tl.arange(0, 16), tl.arange(0, 256)
    x = tl.load(x_ptr + i[:, None] * n + j[None, :], j[None, :] < n, 0.0)
    state = (x, tl.zeros_like(x), tl.broadcast_to((j < n).to(x.dtype)[None, :], x.shape))
    mean, spread, count = tl.reduce(state, 1, welford)
    tl.store(out_ptr + i, mean)
    tl.store(out_ptr + 16 + i, spread / count)


def test_welford(every_vector_width):
    x, out = torch.randn(16, 201, dtype=torch.float64) + 1000, torch.zeros(2, 16, dtype=torch.float64)
    launch(moments, (1,), x, out, 201)
    torch.testing.assert_close(out, torch.stack([x.mean(1), x.var(1, correction=0)]), rtol=1e-11, atol=0)


@triton.jit
def by_branch(a, b):
    if a > b:
        larger = a
    else:
        larger = b
    return larger


@triton.jit
def by_early_return(a, b):
    if a > b:
        return a
    return b


@triton.jit
def by_loop(a, b):
    """The greatest common divisor."""
    a, b = tl.abs(a), tl.abs(b)
    while b != 0:
        a, b = b, a % b
    return a


def with_combiner(combine):
    @triton.jit
    def kernel(x_ptr, out_ptr):
        i = tl.arange(0, 16)
        offs = i[:, None] * 16 + i[None, :]
        x = tl.load(x_ptr + offs)
        tl.store(out_ptr + offs, tl.associative_scan(x, 0, combine))
        tl.store(out_ptr + 256 + i, tl.reduce(x, 0, combine))
        tl.store(out_ptr + 272 + i, tl.reduce(x, 1, combine))

    return kernel


@pytest.mark.parametrize(
    ("combiner", "twin"),
    [(by_branch, torch.maximum), (by_early_return, torch.maximum), (by_loop, torch.gcd)],
    ids=["branch", "early return", "loop"],
)
def test_combiners_with_control_flow(combiner, twin):
    def scan(rows):
        results = [rows[0]]
        for row in rows[1:]:
            results.append(twin(results[-1], row))
        return torch.stack(results)

    factors = torch.randint(1, 30, (2, 16))
    x, out = torch.randint(1, 9, (16, 16)) * factors[0, :, None] * factors[1], torch.zeros(18, 16, dtype=torch.int64)
    launch(with_combiner(combiner), (1,), x, out)
    assert_same(out, torch.cat([scan(x), scan(x)[-1:], scan(x.T)[-1:]]))


@triton.jit
def keep_nan(a, b):
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def extremes(x_ptr, out_ptr):
    x = tl.load(x_ptr + tl.program_id(0) * 64 + tl.arange(0, 64))
    results = (tl.max(x), tl.min(x), tl.reduce(x, 0, keep_nan), tl.sum(x))
    for k in tl.static_range(4):
        tl.store(out_ptr + tl.program_id(0) * 4 + k, results[k])


def test_nan_infinity_and_negative_zero_in_any_lane():
    x = torch.cat([torch.full((64, 64), -5.0).fill_diagonal_(NAN), torch.tensor([[-INF], [-0.0]]).expand(2, 64)])
    out = torch.zeros(66, 4)
    launch(extremes, (66,), x, out)
    assert_same(out, torch.tensor([[-5, -5, NAN, NAN]] * 64 + [[-INF] * 4, [-0.0] * 4]))
