# Triton cannot unpack with * inside a tuple.
# ruff: noqa: RUF005

import pytest
import torch
import triton
import triton.language as tl

from tests.runtime.support import INF, NAN, assert_evaluates_to

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
NARROW = [torch.float16, torch.bfloat16, E4M3, E5M2]
INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64]


def every_value(dtype):
    return torch.arange(1 << 16).to(torch.int16 if dtype.itemsize == 2 else torch.int8).view(dtype)


def ties(dtype):
    """The midpoints between neighbouring values, in float64, and the neighbours below and above."""
    values = every_value(dtype).double().unique()
    values = values[values.isfinite()]
    return (values[:-1] + values[1:]) / 2, values[:-1], values[1:]


@triton.jit
def narrow(x):
    rounded = x.to(tl.float16), x.to(tl.bfloat16), x.to(tl.float8e4nv), x.to(tl.float8e5)
    # A store does its own rounding, so the values are also widened again in registers.
    return rounded + tuple_of_floats(rounded)


@triton.jit
def tuple_of_floats(values):
    return values[0].to(tl.float32), values[1].to(tl.float32), values[2].to(tl.float32), values[3].to(tl.float32)


def test_float32_rounds_to_nearest_even_and_eight_bits_saturate(every_vector_width):
    middle = torch.cat([ties(dtype)[0].float() for dtype in NARROW])
    special = torch.tensor([0.0, -0.0, INF, -INF, NAN, 1e-45, 65519.9, 65520.0, 3.39e38, 3.4e38, 464.0, 500.0, 61440.0])
    odd_nans = torch.tensor([0x7F800001, 0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    x = torch.cat([middle, middle.nextafter(torch.tensor(INF)), middle.nextafter(torch.tensor(-INF))])
    x = torch.cat([x, special, -special, odd_nans])
    rounded = [x.half(), x.bfloat16(), x.clamp(-448, 448).to(E4M3), x.clamp(-57344, 57344).to(E5M2)]
    assert_evaluates_to(narrow, [x], dict(enumerate([*rounded, *(each.float() for each in rounded)])))


@triton.jit
def widen(a, b, c, d):
    return tuple_of_floats((a, b, c, d)) + (a, b, c, d, a.to(tl.bfloat16), b.to(tl.float16), d.to(tl.float16))


def test_every_narrow_float_widens_and_copies_exactly(every_vector_width):
    a, b, _, d = inputs = [every_value(dtype) for dtype in NARROW]
    results = [*(x.float() for x in inputs), *inputs, a.bfloat16(), b.half(), d.half()]
    assert_evaluates_to(widen, inputs, dict(enumerate(results)))


@triton.jit
def each_to_half(a, b):
    return a.to(tl.float16), b.to(tl.bfloat16)


def test_float64_is_rounded_once():
    """Through float32, a value just off a tie would land on it."""
    inputs, expected = [], {}
    for dtype in (torch.float16, torch.bfloat16):
        middle, below, above = (column[torch.linspace(0, len(column) - 1, 4000).long()] for column in ties(dtype))
        special = torch.tensor([INF, -INF, NAN, 1e300, -1e300, 1e-300, 0.0], dtype=torch.float64)
        nudge = middle.abs() * 2.0**-40
        inputs.append(torch.cat([middle - nudge, middle + nudge, middle, special]))
        signed = [neighbour.copysign(middle) for neighbour in (below, above)]
        expected[dtype] = torch.cat([*signed, middle, special]).to(dtype)
    assert_evaluates_to(each_to_half, inputs, expected)


@triton.jit
def to_bfloat16(a, b, c, d):
    return a.to(tl.bfloat16), b.to(tl.bfloat16), c.to(tl.bfloat16), d.to(tl.bfloat16)


def test_wide_integers_are_rounded_once():
    inputs, expected = [], {}
    for dtype, power in ((torch.int32, 30), (torch.uint32, 31), (torch.int64, 62), (torch.uint64, 63)):
        base, place, sign = 2**power, 2 ** (power - 7), -1 if dtype.is_signed else 1
        tie = base + place // 2
        inputs.append(torch.tensor([tie - 1, tie, tie + 1, sign * (tie + 1), sign * (tie - 1), 3], dtype=dtype))
        nearest = [base, base, base + place, sign * (base + place), sign * base, 3]
        expected[dtype] = torch.tensor([float(value) for value in nearest]).bfloat16()
    assert_evaluates_to(to_bfloat16, inputs, expected)


@triton.jit
def toward_zero(x):
    return x.to(tl.float16, fp_downcast_rounding="rtz"), x.to(tl.bfloat16, fp_downcast_rounding="rtz")


def test_rounding_toward_zero():
    x = torch.cat([torch.randn(500) * torch.logspace(-10, 10, 500), torch.tensor([INF, -INF, 3.4e38, 1.0, -0.0])])
    expected = {}
    for dtype in (torch.float16, torch.bfloat16):
        sizes = every_value(dtype)[: 1 << 15].float()
        sizes = sizes[~sizes.isnan()]
        expected[dtype] = sizes[torch.searchsorted(sizes, x.abs(), right=True) - 1].copysign(x).to(dtype)
    assert_evaluates_to(toward_zero, [x], expected)


@triton.jit
def to_every_integer(x):
    signed = x.to(tl.int8), x.to(tl.int16), x.to(tl.int32), x.to(tl.int64)
    return signed + (x.to(tl.uint8), x.to(tl.uint16), x.to(tl.uint32), x.to(tl.uint64))


@triton.jit
def to_every_type(x):
    return to_every_integer(x) + (x.to(tl.int1), x.to(tl.float16), x.to(tl.float32), x.to(tl.float64))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_to_every_type(dtype):
    x = torch.randint(-(2**63), 2**63 - 1, (256,)) >> torch.arange(256) % 64
    x = torch.cat([x, torch.tensor([0, 256, 2**32])]).to(dtype)
    targets = [*INTEGERS, torch.bool, torch.float16, torch.float32, torch.float64]
    assert_evaluates_to(to_every_type, [x], {target: x.to(target) for target in targets})


@triton.jit
def truncate(x, size):
    signed = (x * 127).to(tl.int8), (x * 2.0**14).to(tl.int16), (x * 2.0**31).to(tl.int32), (x * 2.0**63).to(tl.int64)
    unsigned = (size * 256).to(tl.uint8), (size * 2.0**32).to(tl.uint32), (size * 2.0**64).to(tl.uint64)
    return signed + unsigned + (x.to(tl.int1), x.to(tl.float32), x.to(tl.float64))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_float_to_integer_truncates(dtype):
    x = torch.cat([torch.rand(200, dtype=dtype) * 2 - 1, torch.tensor([0.0, -0.0, 1e-20, -1.0]).to(dtype)])
    size = torch.rand(len(x), dtype=dtype)
    scaled = [x * 127, x * 2.0**14, x * 2.0**31, x * 2.0**63, size * 256, size * 2.0**32, size * 2.0**64]
    targets = [*INTEGERS[:5], *INTEGERS[6:]]
    expected = {t: torch.tensor([int(v) for v in y.tolist()], dtype=t) for t, y in zip(targets, scaled, strict=True)}
    expected |= {target: x.to(target) for target in (torch.bool, torch.float32, torch.float64)}
    assert_evaluates_to(truncate, [x, size], expected)


@triton.jit
def flip_signs(a, b, c, d, e):
    return (
        (a.to(tl.int16, bitcast=True) ^ -0x8000).to(a.dtype, bitcast=True),
        (b.to(tl.uint16, bitcast=True) ^ 0x8000).to(b.dtype, bitcast=True),
        (c.to(tl.int32, bitcast=True) ^ -0x8000_0000).to(c.dtype, bitcast=True),
        (d.to(tl.uint64, bitcast=True) ^ (1 << 63)).to(d.dtype, bitcast=True),
        (e.to(tl.uint8, bitcast=True) ^ 0x80).to(e.dtype, bitcast=True),
        a.to(tl.int16, bitcast=True).to(tl.int32),
        b.to(tl.float16, bitcast=True),
    )


def test_bitcasts():
    x = torch.tensor([0.0, -0.0, 1.5, -3.0, 2.0**-15, INF, -INF])
    a, b, c, d, e = x.half(), x.bfloat16(), x, x.double(), x.to(E5M2)
    results = [-a, -b, -c, -d, (-x).to(E5M2), a.view(torch.int16).int(), b.view(torch.float16)]
    assert_evaluates_to(flip_signs, [a, b, c, d, e], dict(enumerate(results)))
