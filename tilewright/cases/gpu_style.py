"""Kernels as people write them for a GPU, with no thought of our compiler. They run through `tw.triton`."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def add_kernel(a_ptr, b_ptr, sum_ptr, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = places < count
    tl.store(sum_ptr + places, tl.load(a_ptr + places, inside) + tl.load(b_ptr + places, inside), inside)


def add(a: Tensor, b: Tensor) -> Tensor:
    total = torch.empty_like(a)
    add_kernel[lambda meta: (triton.cdiv(a.numel(), meta["BLOCK"]),)](a, b, total, a.numel(), BLOCK=1024)
    return total


@triton.jit
def scale_channels_kernel(x_ptr, scale_ptr, out_ptr, count, plane, channels, BLOCK: tl.constexpr):
    """One flat index, taken apart by division."""
    flat = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = flat < count
    scale = tl.load(scale_ptr + flat // plane % channels, inside)
    tl.store(out_ptr + flat, tl.load(x_ptr + flat, inside) * scale, inside)


def scale_channels(x: Tensor, scale: Tensor) -> Tensor:
    out, count = torch.empty_like(x), x.numel()
    scale_channels_kernel[(triton.cdiv(count, 1024),)](x, scale, out, count, x.stride(1), x.shape[1], BLOCK=1024)
    return out


@triton.jit
def choose_kernel(x_ptr, y_ptr, out_ptr, count, BLOCK: tl.constexpr):
    """A mask that comes from the data."""
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + places, places < count, other=0)
    tl.store(out_ptr + places, tl.load(y_ptr + places, (places < count) & (x > 0), other=0), places < count)


def where_positive(x: Tensor, y: Tensor) -> Tensor:
    out = torch.empty_like(x)
    choose_kernel[(triton.cdiv(x.numel(), 1024),)](x, y, out, x.numel(), BLOCK=1024)
    return out


@triton.jit
def softmax_kernel(x_ptr, out_ptr, rows, length, x_pitch, out_pitch, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=4):
        logits = tl.load(x_ptr + row * x_pitch + columns, columns < length, other=float("-inf"))
        weights = tl.exp(logits - tl.max(logits, 0))
        tl.store(out_ptr + row * out_pitch + columns, weights / tl.sum(weights, 0), columns < length)


def softmax(x: Tensor) -> Tensor:
    """A few programs for each processor take the rows in turn."""
    out, (rows, length), active = torch.empty_like(x), x.shape, triton.runtime.driver.active
    programs = 8 * active.utils.get_device_properties(active.get_current_device())["multiprocessor_count"]
    block = triton.next_power_of_2(length)
    softmax_kernel[(min(programs, rows),)](x, out, rows, length, x.stride(0), out.stride(0), BLOCK=block, num_warps=8)
    return out


@triton.jit
def layer_norm_kernel(x_ptr, weight_ptr, bias_ptr, out_ptr, statistics_ptr, length, epsilon, BLOCK: tl.constexpr):
    """Three passes over a row, a block at a time."""
    row = tl.program_id(0)
    x_ptr, out_ptr = x_ptr + row * length, out_ptr + row * length
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, length, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        sums += tl.load(x_ptr + columns, columns < length, other=0).to(tl.float32)
    mean, squares = tl.sum(sums, 0) / length, tl.zeros((BLOCK,), tl.float32)
    for start in range(0, length, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + columns, columns < length, other=0).to(tl.float32)
        centred = tl.where(columns < length, x - mean, 0)
        squares += centred * centred
    gain = 1 / tl.sqrt(tl.sum(squares, 0) / length + epsilon)
    tl.store(statistics_ptr + 2 * row, mean)
    tl.store(statistics_ptr + 2 * row + 1, gain)
    for start in range(0, length, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < length
        weight, bias = tl.load(weight_ptr + columns, inside), tl.load(bias_ptr + columns, inside)
        x = tl.load(x_ptr + columns, inside, other=0).to(tl.float32)
        tl.store(out_ptr + columns, (x - mean) * gain * weight + bias, inside)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    out, (rows, length) = torch.empty_like(x), x.shape
    statistics = x.new_empty(rows, 2, dtype=torch.float32)
    layer_norm_kernel[(rows,)](x, weight, bias, out, statistics, length, 1e-5, BLOCK=triton.next_power_of_2(length))
    return out


_GPU_TILES = [
    triton.Config({"TILE_M": m, "TILE_N": n, "TILE_K": k, "BAND": 8}, num_warps=warps, num_stages=stages)
    for m, n in ((128, 256), (256, 128), (128, 128), (64, 256), (128, 64), (64, 128), (64, 32), (32, 64))
    for k in (32, 64)
    for warps, stages in ((4, 4), (8, 3))
]


@triton.autotune(_GPU_TILES, key=["M", "N", "K"])
@triton.jit
def matmul_kernel(
    a_ptr, b_ptr, c_ptr, M, N, K, a_row, a_column, b_row, b_column,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    """Rows and columns past the end wrap around, which saves their masks."""
    in_band = BAND * tl.cdiv(N, TILE_N)
    top, place = tl.program_id(0) // in_band * BAND, tl.program_id(0) % in_band
    height = min(tl.cdiv(M, TILE_M) - top, BAND)
    rows = (top + place % height) * TILE_M + tl.arange(0, TILE_M)
    columns, depths = place // height * TILE_N + tl.arange(0, TILE_N), tl.arange(0, TILE_K)
    a_ptrs = a_ptr + ((rows % M)[:, None] * a_row + depths[None, :] * a_column)
    b_ptrs = b_ptr + (depths[:, None] * b_row + (columns % N)[None, :] * b_column)
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in range(tl.cdiv(K, TILE_K)):
        left = K - step * TILE_K
        total += tl.dot(tl.load(a_ptrs, depths[None, :] < left, 0), tl.load(b_ptrs, depths[:, None] < left, 0))
        a_ptrs += TILE_K * a_column
        b_ptrs += TILE_K * b_row
    tl.store(c_ptr + rows[:, None] * N + columns[None, :], total, (rows[:, None] < M) & (columns[None, :] < N))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    launch = matmul_kernel[lambda meta: (triton.cdiv(m, meta["TILE_M"]) * triton.cdiv(n, meta["TILE_N"]),)]
    launch(a, b, c, m, n, k, *a.stride(), *b.stride())
    return c


@triton.jit
def _attend(state, q, keys, values, head, rows, start, stop, rate, IS_DIAGONAL: tl.constexpr, STEP: tl.constexpr):
    result, total, largest = state
    for first in tl.range(start, stop, STEP):
        scores = tl.dot(q, keys.load([head + first, 0]).T) * rate
        if IS_DIAGONAL:
            scores += tl.where(rows[:, None] >= first + tl.arange(0, STEP)[None, :], 0, -1e6)
        raised = tl.maximum(largest, tl.max(scores, 1))
        weights, decay = tl.math.exp2(scores - raised[:, None]), tl.math.exp2(largest - raised)
        result = tl.dot(weights.to(q.dtype), values.load([head + first, 0]), result * decay[:, None])
        total, largest = total * decay + tl.sum(weights, 1), raised
    return result, total, largest


@triton.jit
def attention_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, length, rate, WIDTH: tl.constexpr, OWNED: tl.constexpr, STEP: tl.constexpr
):
    """Causal flash attention, through tensor descriptors. `length` is a multiple of OWNED."""
    count, head, first = tl.num_programs(1) * length, tl.program_id(1) * length, tl.program_id(0) * OWNED
    queries = tl.make_tensor_descriptor(q_ptr, [count, WIDTH], [WIDTH, 1], [OWNED, WIDTH])
    keys = tl.make_tensor_descriptor(k_ptr, [count, WIDTH], [WIDTH, 1], [STEP, WIDTH])
    values = tl.make_tensor_descriptor(v_ptr, [count, WIDTH], [WIDTH, 1], [STEP, WIDTH])
    q, rows = queries.load([head + first, 0]), first + tl.arange(0, OWNED)
    state = tl.zeros((OWNED, WIDTH), tl.float32), tl.zeros((OWNED,), tl.float32), tl.full((OWNED,), -1e30, tl.float32)
    state = _attend(state, q, keys, values, head, rows, 0, first, rate, False, STEP)
    result, total, _ = _attend(state, q, keys, values, head, rows, first, first + OWNED, rate, True, STEP)
    out = tl.make_tensor_descriptor(out_ptr, [count, WIDTH], [WIDTH, 1], [OWNED, WIDTH])
    out.store([head + first, 0], (result / total[:, None]).to(q.dtype))


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out, (batch, heads, length, width) = torch.empty_like(q), q.shape
    rate = math.log2(math.e) / math.sqrt(width)
    attention_kernel[(length // 128, batch * heads)](q, k, v, out, length, rate, WIDTH=width, OWNED=128, STEP=64)
    return out
