"""Small kernels that both the compiler and Triton's interpreter can run.

Each `program_` takes 4096 small integers, an output of zeros, and a number that is known only at run time.
"""

# Triton cannot unpack with * inside a tuple.
# ruff: noqa: RUF005

import triton
import triton.language as tl


@triton.jit
def offsets(shape):
    if len(shape) == 1:
        offs = tl.arange(0, shape[0])
    elif len(shape) == 2:
        offs = tl.arange(0, shape[0])[:, None] * shape[1] + tl.arange(0, shape[1])[None, :]
    else:
        rows = tl.arange(0, shape[0])[:, None, None] * shape[1] + tl.arange(0, shape[1])[None, :, None]
        offs = rows * shape[2] + tl.arange(0, shape[2])[None, None, :]
    return offs


@triton.jit
def emit(out_ptr, results):
    """Store the results one after another."""
    for k in tl.static_range(len(results)):
        if len(results[k].shape) == 0:
            tl.store(out_ptr, results[k])
        else:
            tl.store(out_ptr + offsets(results[k].shape), results[k])
        out_ptr += results[k].numel


@triton.jit
def program_transposes(x_ptr, out_ptr, n):
    x, cube = tl.load(x_ptr + offsets((16, 32))), tl.load(x_ptr + offsets((2, 16, 32)))
    square = tl.load(x_ptr + offsets((16, 16)))
    flat = (
        tl.trans(x),
        square * n + tl.trans(square),
        tl.sum(tl.trans(x) * 2, 0),
        tl.trans(x.to(tl.int64) << 33) >> 32,
    )
    emit(out_ptr, flat + (tl.permute(cube, 2, 0, 1), tl.permute(cube, 1, 0, 2), tl.permute(cube, 2, 1, 0) + n))


@triton.jit
def program_reshapes(x_ptr, out_ptr, n):
    x, row = tl.load(x_ptr + offsets((8, 32))), tl.load(x_ptr + tl.arange(0, 32))
    wide = tl.broadcast_to(row[None, :], (8, 32))
    merged = (tl.ravel(x), tl.reshape(x + n, (32, 8)), tl.ravel(tl.trans(x)), tl.reshape(wide, (4, 64)))
    parted = (tl.reshape(x, (2, 4, 32)), tl.reshape(tl.trans(x), (4, 8, 8)), tl.reshape(x, (8, 1, 32)))
    single = tl.sum(row, 0, keep_dims=True)
    emit(out_ptr, merged + parted + (tl.reshape(single, (1, 1)), single + row, tl.arange(5, 6), tl.arange(16, 48)))


@triton.jit
def program_joins_and_splits(x_ptr, out_ptr, n):
    x, y = tl.load(x_ptr + offsets((4, 16))), tl.load(x_ptr + 64 + offsets((4, 16)))
    even, odd = tl.split(tl.reshape(x, (4, 8, 2)))
    first, second = tl.split(tl.load(x_ptr + tl.arange(0, 2)))
    left, right = tl.split(tl.permute(tl.reshape(x * n, (4, 2, 8)), 0, 2, 1))
    joined = (
        tl.join(x, y + 1),
        tl.interleave(x, y),
        tl.sum(tl.join(x, y), 2),
        tl.trans(tl.join(tl.sum(x, 0), tl.sum(y, 0))),
    )
    emit(out_ptr, joined + (even, odd, first, second, left - right))


@triton.jit
def program_gathers_and_histograms(x_ptr, out_ptr, n):
    x, ids = tl.load(x_ptr + offsets((8, 16))), tl.load(x_ptr + 128 + offsets((8, 32)))
    row, rows = tl.load(x_ptr + tl.arange(0, 128)), tl.load(x_ptr + 500 + offsets((2, 16)))
    gathered = (tl.gather(x + n, ids & 15, 1), tl.gather(x, rows & 7, 0), tl.gather(tl.trans(x), tl.trans(x & 15), 0))
    twice = tl.gather(tl.gather(row, row & 127, 0), 127 - tl.arange(0, 128), 0)
    emit(out_ptr, gathered + (twice, tl.histogram(row & 31, 32), tl.histogram(row & 7, 8, tl.arange(0, 128) < n * 9)))


@triton.jit
def program_random_numbers(x_ptr, out_ptr, n):
    offs = tl.arange(0, 64)
    uniform = tl.rand(n, offs).to(tl.int32, bitcast=True)
    emit(
        out_ptr, (tl.randint(n, offs), uniform, tl.randint(2**40 + 7, offs + n), (tl.randn(n, offs) * 64).to(tl.int32))
    )


@triton.jit
def program_simultaneous_yields(x_ptr, out_ptr, n):
    offs = offsets((16, 16))
    a, b, c = tl.load(x_ptr + offs), tl.load(x_ptr + 256 + offs), tl.load(x_ptr + 512 + offs)
    d, e, f = a + 1, b + 2, c + 3
    p, q = n + 1, n + 2
    for i in range(n):
        a, b, c = b, c, a
        d, e = e + p, d * 2 + e
        f = tl.trans(f) + i
        p, q = q, p + q
    emit(out_ptr, (a, b, c, d, e, f, p, q))


@triton.jit
def program_lazy_readers(x_ptr, out_ptr, n):
    offs = offsets((16, 16))
    total = tl.load(x_ptr + offs)
    lagging, row, turned = total + 1, tl.sum(total, 0), total - 1
    for i in range(n):
        lagging = total * 2
        turned = tl.reshape(tl.trans(tl.reshape(turned, (8, 32))), (16, 16))
        total += row[None, :] + i
        row = tl.gather(row, 15 - tl.arange(0, 16), 0) + 1
    before = total + 5
    kept = total
    for _ in range(n):
        total = total * 3
    emit(out_ptr, (lagging, row, turned, before, kept, total))


@triton.jit
def program_moving_pointers(x_ptr, out_ptr, n):
    offs = tl.arange(0, 32)
    forward, backward, uneven, ids = x_ptr + offs, x_ptr + 2000 + offs, x_ptr + offs * 2, offs + 1
    total, stride, old = tl.zeros((32,), tl.int32), n + 1, offs * 3
    for i in range(n):
        old = ids
        forward += 32
        total += tl.load(forward) + tl.load(backward) * tl.load(uneven)
        forward += stride
        backward -= i
        uneven += offs
        ids -= stride
        stride += 1
        for _ in range(2):
            forward += 3
    emit(out_ptr, (total, tl.load(forward), tl.load(backward), tl.load(uneven), ids, old))


@triton.jit
def program_loop_bounds(x_ptr, out_ptr, n):
    down, stepped, never, wide, nested = n + 1, n + 2, n + 3, n + 4, n + 5
    for i in range(n * 3, -2, -2):
        down = down * 3 + i
    for i in tl.range(1, 40, n + 1, num_stages=2):
        stepped = stepped * 3 + i
    for i in range(n, 0):
        never += i
    for i in range(2**33, 2**33 + n.to(tl.int64)):
        wide = wide * 2 + tl.cast(i % 1000, tl.int32)
    for i in range(n):
        for j in range(i, n):
            nested = nested * 2 + tl.load(x_ptr + i * n + j)
    emit(out_ptr, (down, stepped, never, wide, nested))


@triton.jit
def program_while_loops(x_ptr, out_ptr, n):
    offs = tl.arange(0, 32)
    x, steps = tl.abs(tl.load(x_ptr + offs)) * n, tl.zeros((32,), tl.int32)
    while tl.max(x) > 1:
        steps += (x > 1).to(tl.int32)
        x = tl.where(x > 1, tl.where(x % 2 == 0, x // 2, 3 * x + 1), x)
    a, b, ptrs, left, alive = offs + 1, offs * 2, x_ptr + offs, n + 0, offs < 20
    while left > 0:
        a, b = b + tl.load(ptrs, alive, other=3), a
        ptrs += 7
        alive &= a % 3 != 0
        left -= 1
    emit(out_ptr, (x, steps, a, b, left, alive))


@triton.jit
def program_branches(x_ptr, out_ptr, n):
    offs = offsets((4, 16))
    a, b, ptrs = tl.load(x_ptr + offs), tl.load(x_ptr + 64 + offs), x_ptr + offs
    for i in range(n + 2):
        if i % 3 == 0:
            a, b = b, a + tl.load(ptrs)
        elif tl.sum(a) > 0 and i > 1:
            b = tl.cumsum(b, 1)
            ptrs += 5
        else:
            tl.store(out_ptr + 1000 + i, tl.max(b))
        a = a + 1 if i == 2 else a
    emit(out_ptr, (a, b, tl.load(ptrs)))


@triton.jit
def classify(x, n):
    if n == 0:
        return x + 1, n + 7
    doubled = x * 2
    if n < 3:
        return doubled, n
    return doubled - tl.sum(x), n * n


@triton.jit(noinline=True)
def scaled(ptr, n, NAME: tl.constexpr):
    return tl.load(ptr + n) * n, n + 1


@triton.jit
def program_early_returns(x_ptr, out_ptr, n):
    x = tl.load(x_ptr + tl.arange(0, 32))
    first, count = classify(x, n)
    for i in range(4):
        x, more = classify(x, i)
        count += more
    emit(out_ptr, (first, x, count) + scaled(x_ptr, n, "größe") + scaled(x_ptr, count, "größe"))
    if n == 0:
        return
    y = x + first
    emit(out_ptr + 100, (y,))
    if n == 2:
        return
    emit(out_ptr + 200, (y * x,))


@triton.jit
def program_long_chain(x_ptr, out_ptr, n):
    x = tl.load(x_ptr + tl.arange(0, 16))
    mask = x > -9
    for i in tl.static_range(150):
        x = (x ^ n) * 3 + i
        mask = (mask & (x != i)) & (mask & (x != n))
    emit(out_ptr, (x, tl.load(x_ptr + tl.arange(0, 16), mask, other=0)))
