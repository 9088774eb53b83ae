"""Integer arithmetic, against Python's own integers."""

# Triton cannot unpack with * inside a tuple.
# ruff: noqa: RUF005

import itertools
import random

import pytest
import torch
import triton
import triton.language as tl

from tests.runtime.support import assert_evaluates_to

INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64]


def wrapped(values, dtype):
    low, span = torch.iinfo(dtype).min, 1 << torch.iinfo(dtype).bits
    return torch.tensor([(value - low) % span + low for value in values], dtype=dtype)


def pairs(dtype):
    info, rng = torch.iinfo(dtype), random.Random(0)
    values = [0, 1, 2, 7, -1, -7, info.min, info.min + 1, info.max, info.max - 1, info.max // 2 + 1]
    values += [rng.getrandbits(rng.randint(1, info.bits)) * rng.choice([1, -1]) for _ in range(30)]
    return list(itertools.product(wrapped(values, dtype).tolist(), repeat=2))


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@triton.jit
def arithmetic(a, b, divisor, shift):
    return (
        (a + b, a - b, a * b, a // divisor, a % divisor, -a, tl.abs(a), tl.minimum(a, b), tl.maximum(a, b))
        + (a & b, a | b, a ^ b, ~a, a << shift, a >> shift, (a * b) >> shift, tl.where(a < b, b - a, a))
        + (a < b, a <= b, a > b, a >= b, a == b, a != b, a + b < a)
    )


def check_arithmetic(dtype):
    info, cases = torch.iinfo(dtype), pairs(dtype)
    cases = [(a, b, b if b and (a, b) != (info.min, -1) else 3, b % info.bits) for a, b in cases]
    a, b, divisor, shift = zip(*cases, strict=True)
    products = wrapped([x * y for x, y in zip(a, b, strict=True)], dtype).tolist()
    sums = wrapped([x + y for x, y in zip(a, b, strict=True)], dtype).tolist()
    numbers = {
        "add": sums,
        "sub": map(int.__sub__, a, b),
        "mul": products,
        "div": map(quotient, a, divisor),
        "rem": map(lambda x, y: x - quotient(x, y) * y, a, divisor),
        "neg": map(int.__neg__, a),
        "abs": map(abs, a),
        "min": map(min, a, b),
        "max": map(max, a, b),
        "and": map(int.__and__, a, b),
        "or": map(int.__or__, a, b),
        "xor": map(int.__xor__, a, b),
        "not": map(int.__invert__, a),
        "shift left": map(int.__lshift__, a, shift),
        "shift right": map(int.__rshift__, a, shift),
        "wraps before it shifts": map(int.__rshift__, products, shift),
        "where": map(lambda x, y: y - x if x < y else x, a, b),
    }
    truths = {name: map(getattr(int, f"__{name}__"), a, b) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
    truths["wraps before it compares"] = map(int.__lt__, sums, a)
    expected = {name: wrapped(values, dtype) for name, values in numbers.items()}
    expected |= {name: torch.tensor(list(values)) for name, values in truths.items()}
    assert_evaluates_to(arithmetic, [wrapped(values, dtype) for values in (a, b, divisor, shift)], expected)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_arithmetic(dtype):
    check_arithmetic(dtype)


def test_arithmetic_across_two_registers(every_vector_width):
    check_arithmetic(torch.int64)


@triton.jit
def high_halves(a, b, c, d):
    signed = (a.to(tl.int32).to(tl.int64) * b.to(tl.int32).to(tl.int64)).to(tl.uint64) >> 32
    unsigned = (a.to(tl.uint64) * b.to(tl.uint64)) >> 32
    return tl.umulhi(a, b), tl.umulhi(c, d), unsigned.to(tl.uint32), signed.to(tl.int32)


def test_high_half_of_a_product():
    narrow, wide = pairs(torch.uint32), pairs(torch.uint64)
    inputs = [wrapped(column, torch.uint32) for column in zip(*narrow, strict=True)]
    inputs += [wrapped(column, torch.uint64) for column in zip(*wide, strict=True)]
    expected = {
        "32 bits": wrapped([a * b >> 32 for a, b in narrow], torch.uint32),
        "64 bits": wrapped([a * b >> 64 for a, b in wide], torch.uint64),
        "spelled out": wrapped([a * b >> 32 for a, b in narrow], torch.uint32),
        "signed": (inputs[0].int().long() * inputs[1].int().long() >> 32).int(),
    }
    assert_evaluates_to(high_halves, inputs, expected)


@triton.jit
def guarded_division(a, b, c, d):
    return tl.where(b > 0, a // b + a % b, 0), tl.where(d > 0, c // d + c % d, 0)


def test_division_in_a_discarded_lane_does_not_trap():
    b, expected = torch.tensor([0, -1, 2]), torch.tensor([0, 0, 4])
    inputs = [torch.tensor([5, -(2**31), 7]).int(), b.int(), torch.tensor([5, -(2**63), 7]), b]
    assert_evaluates_to(guarded_division, inputs, {"int32": expected.int(), "int64": expected})


@triton.jit
def logic(a, b):
    return a & b, a | b, a ^ b, ~a, a == b, a != b, a < b, a >= b, tl.where(a, b, ~b), a.to(tl.int32), b.to(tl.float32)


def test_booleans():
    a, b = torch.tensor([False, False, True, True]), torch.tensor([False, True, False, True])
    results = [a & b, a | b, a ^ b, ~a, a == b, a != b, a < b, a >= b, torch.where(a, b, ~b), a.int(), b.float()]
    assert_evaluates_to(logic, [a, b], dict(enumerate(results)))
