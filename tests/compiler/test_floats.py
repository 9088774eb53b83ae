"""Float arithmetic that has one right answer."""

# Triton cannot unpack with * inside a tuple.
# ruff: noqa: RUF005

import pytest
import torch
import triton
import triton.language as tl

from tests.runtime.support import INF, NAN, assert_evaluates_to

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


def pairs(dtype):
    info = torch.finfo(dtype)
    special = [0.0, 1.0, 0.5, 2.5, 3.0, INF, NAN, info.max, info.tiny, info.tiny * info.eps, 1 + info.eps]
    values = torch.cat([torch.tensor(special, dtype=dtype), (torch.randn(12) * torch.logspace(-3, 3, 12)).to(dtype)])
    values = torch.cat([values, -values])
    return values.repeat_interleave(len(values)), values.repeat(len(values))


@triton.jit
def arithmetic(a, b):
    ALL: tl.constexpr = tl.PropagateNan.ALL
    # Which zero is the larger is not defined.
    c = tl.where(b == 0, 1, b).to(a.dtype)
    return (
        (a + b, a - b, a * b, a / b, tl.abs(a), (a + b) - b, tl.where(a > b, a, b))
        + (tl.minimum(a, c), tl.maximum(a, c), tl.minimum(a, c, ALL), tl.maximum(a, c, ALL))
        + (tl.clamp(a, -1.0, 2.0), tl.clamp(a, -1.0, 2.0, ALL))
        + (a < b, a <= b, a > b, a >= b, a == b, a != b, ~(a < b), a != a)
    )


def check_arithmetic(dtype):
    a, b = pairs(dtype)
    c = torch.where(b == 0, 1, b)
    expected = {"add": a + b, "sub": a - b, "mul": a * b, "div": a / b, "abs": a.abs()}
    expected |= {"rounds each step": (a + b) - b, "where": torch.where(a > b, a, b)}
    expected |= {"fmin": a.fmin(c), "fmax": a.fmax(c), "min": a.minimum(c), "max": a.maximum(c)}
    expected |= {"clamp drops NaN": torch.where(a != a, -1, a.clamp(-1, 2)), "clamp keeps NaN": a.clamp(-1, 2)}
    expected |= {"lt": a < b, "le": a <= b, "gt": a > b, "ge": a >= b, "eq": a == b, "ne": a != b}
    expected |= {"not lt": ~(a < b), "is NaN": a.isnan()}
    assert_evaluates_to(arithmetic, [a, b], expected)


@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
def test_narrow_arithmetic(dtype):
    check_arithmetic(dtype)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_arithmetic(dtype, every_vector_width):
    check_arithmetic(dtype)


@triton.jit
def exact_functions(a, b, wide):
    eps, one = 2.0**-23, tl.full(a.shape, 1, tl.float32)
    fused = tl.fma(tl.where(a == 1, one + eps, 0), one - eps, -one)
    return tl.floor(a), tl.ceil(a), tl.sqrt_rn(a), tl.div_rn(a, b), fused, tl.floor(wide), tl.ceil(wide), wide % 0.75


def test_exact_functions(every_vector_width):
    (a, b), (wide, _) = pairs(torch.float32), pairs(torch.float64)
    wide = torch.where(wide.abs() == torch.finfo(torch.float64).max, 2.0**60, wide)
    expected = {"floor": a.floor(), "ceil": a.ceil(), "sqrt": a.double().sqrt().float(), "div": a / b}
    expected |= {"fma rounds once": torch.where(a == 1, -(2.0**-46), -1.0)}
    expected |= {"floor64": wide.floor(), "ceil64": wide.ceil(), "remainder": wide.fmod(0.75)}
    assert_evaluates_to(exact_functions, [a, b, wide], expected)


@triton.jit
def constants_of(x, dtype: tl.constexpr):
    finite = tl.full(x.shape, 0.1, dtype), tl.full(x.shape, 0.00003, dtype)
    return finite + (tl.full(x.shape, -float("inf"), dtype), tl.full(x.shape, float("nan"), dtype))


@triton.jit
def constants(x):
    results = constants_of(x, tl.float32) + constants_of(x, tl.float64)
    results += constants_of(x, tl.float16) + constants_of(x, tl.bfloat16)
    ones = tl.full(x.shape, -1, tl.int32).to(tl.float32, bitcast=True)
    return results + (tl.where(x > 0, x, ones).to(tl.int32, bitcast=True),)


def test_constants():
    values = {"tenth": 0.1, "small": 0.00003, "infinity": -INF, "NaN": NAN}
    expected = {(name, t): torch.tensor([value], dtype=t) for t in FLOATS for name, value in values.items()}
    expected["a NaN keeps its bits"] = torch.tensor([-1], dtype=torch.int32)
    assert_evaluates_to(constants, [torch.zeros(1)], expected)
