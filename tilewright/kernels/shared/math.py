"""Arithmetic that every kernel shares. It avoids libdevice, so it serves GPUs, CPUs and Triton's interpreter alike."""

import triton
import triton.language as tl


@triton.jit
def widen(x):
    """To the type that arithmetic uses: float64 stays, and other floats become float32."""
    if x.dtype != tl.float64:
        x = x.to(tl.float32)
    return x


@triton.jit
def cdiv(count, size):
    """`tl.cdiv` adds before it divides, and so wraps for a 32-bit count near its limit."""
    return count // size + (count % size != 0)


@triton.jit
def is_within(position, size):
    """0 <= position < size, in one comparison."""
    if position.dtype == tl.int64:
        within = position.to(tl.uint64) < tl.cast(size, tl.uint64)
    else:
        within = position.to(tl.uint32) < tl.cast(size, tl.uint32)
    return within


@triton.jit
def assume_multiples_of_8(values, MULTIPLES_OF_8: tl.constexpr, FIRST: tl.constexpr):
    """Triton notices only multiples of 16, but 8 is enough for wide loads. This shows it those that are marked."""
    shown = ()
    for i in tl.static_range(len(values)):
        shown += (values[i] // 8 * 8 if MULTIPLES_OF_8[FIRST + i] else values[i],)
    return shown


@triton.jit
def divide(x, y):
    """Correctly rounded. On a GPU, `/` is approximate in float32."""
    if x.dtype == tl.float64:
        quotient = x / y
    else:
        quotient = tl.div_rn(x, y)
    return quotient


@triton.jit
def sqrt(x):
    """Correctly rounded. On a GPU, `tl.sqrt` is approximate in float32."""
    if x.dtype == tl.float64:
        root = tl.sqrt(x)
    else:
        root = tl.sqrt_rn(x)
    return root


@triton.jit
def maximum(x, y):
    """NaN if either is. `tl.maximum` and `tl.max` drop NaN."""
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def round_to_tf32(x):
    """Tensor cores drop the last 13 bits of a float32, which would shrink every product."""
    rounded = (x.to(tl.int32, bitcast=True) + 0x1000) & ~0x1FFF
    return tl.where(x == x, rounded.to(tl.float32, bitcast=True), x)


@triton.jit
def sigmoid(x):
    return 1 / (1 + tl.exp(-x))


@triton.jit
def tanh(x):
    size = tl.abs(x)
    decay = tl.exp(-2 * size)
    far = 1 - 2 * decay / (1 + decay)
    # Near zero that subtraction cancels. Lambert's continued fraction does not.
    square = x * x
    if x.dtype == tl.float64:
        tail = 17 + square / 19
        for term in tl.static_range(15, 1, -2):
            tail = term + square / tail
        shortfall = square / (tail + square)
    else:
        shortfall = square * (315 + square * 14) / (945 + square * (420 + square * 15))
    return tl.where(size < 0.75, x - x * shortfall, tl.where(x < 0, -far, far))


@triton.jit
def expm1(x):
    """Near zero, where the subtraction would cancel, by Taylor's series."""
    TERMS: tl.constexpr = 15 if x.dtype == tl.float64 else 8
    series = x * (1 / TERMS)
    for term in tl.static_range(TERMS - 1, 1, -1):
        series = x * (1 / term) * (1 + series)
    return tl.where(tl.abs(x) < 0.5, x + x * series, tl.exp(x) - 1)


@triton.jit
def log1p_of_fraction(x):
    """For x from 0 to 1, as the series of 2 atanh(x / (2 + x))."""
    TERMS: tl.constexpr = 17 if x.dtype == tl.float64 else 7
    ratio = x / (2 + x)
    square, series = ratio * ratio, tl.zeros_like(x)
    for term in tl.static_range(TERMS, 0, -1):
        series = square * (series + 2 / (2 * term + 1))
    return x - ratio * (x - series)


@triton.jit
def finite_shift(peak):
    """What to subtract before `exp`. A stretch of -inf must add zero to a row's sum, not NaN."""
    return tl.where(peak == float("-inf"), 0, peak)
