import inspect
import math
import re

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice

from tilewright.compiler.libdevice import meaning_of

pytestmark = pytest.mark.usefixtures("enabled")
SPECIAL = [0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 2, 3, -3, 1e-40, -1e-20, 1e30, -1e30, 88.7, 200]
SPECIAL += [math.inf, -math.inf, math.nan]
ONE_OPERAND = {
    name: getattr(torch, name)
    for name in "rsqrt tanh exp exp2 erf erfc erfinv log log2 log10 log1p expm1 sqrt sin cos tan sinh cosh asin acos "
    "atan asinh acosh atanh lgamma floor ceil trunc abs isnan isinf signbit".split()
}
ONE_OPERAND |= {
    "rint": torch.round,
    "round": lambda x: (x.abs() + 0.5).floor().copysign(x),
    "erfcx": torch.special.erfcx,
    "normcdfinv": torch.special.ndtri,
    "cyl_bessel_i0": lambda x: torch.special.i0(x).where(~x.isinf(), math.inf),
    "cyl_bessel_i1": lambda x: torch.special.i1(x).where(~x.isinf(), x).copysign(x),
    "fast_expf": torch.exp,
}


@triton.jit
def apply(out_ptr, pointers, count, NAME: tl.constexpr):
    offs, operands = tl.program_id(0) * 32 + tl.arange(0, 32), ()
    for position in tl.static_range(len(pointers)):
        operands += (tl.load(pointers[position] + offs, offs < count, other=1),)
    tl.store(out_ptr + offs, getattr(libdevice, NAME)(*operands), offs < count)


def call(name, *operands, dtype=None):
    out = torch.zeros_like(operands[0], dtype=dtype)
    apply[(triton.cdiv(len(out), 32),)](out, operands, len(out), name)
    return out


def samples(dtype):
    spread = torch.randn(20_000, dtype=dtype) * 10 ** torch.randint(-6, 3, (20_000,)).to(dtype)
    return torch.cat([torch.tensor(SPECIAL, dtype=dtype), spread, torch.rand(2000, dtype=dtype) * 2 - 1])


def assert_within(found, exact, units):
    """Of the last place. libdevice itself promises 1 to 6 for these functions."""
    limits, expected = torch.finfo(found.dtype), exact.to(found.dtype)
    torch.testing.assert_close(found, expected, rtol=units * limits.eps, atol=limits.tiny, equal_nan=True)
    assert torch.equal(found.signbit()[exact == 0], expected.signbit()[exact == 0])


def test_every_function_of_libdevice_has_a_meaning():
    symbols = set(re.findall(r'"(__nv_\w+)"', inspect.getsource(cuda_libdevice)))
    assert len(symbols) > 200 and not [symbol for symbol in symbols if meaning_of(symbol) is None]


@pytest.mark.parametrize("name", ONE_OPERAND)
def test_functions_of_one_float32(name):
    x = samples(torch.float32)
    assert_within(call(name, x), ONE_OPERAND[name](x.double()), 2)


@pytest.mark.parametrize("name", ["rsqrt", "tanh", "erf", "erfinv", "log1p", "rint", "normcdfinv"])
def test_functions_of_one_float64(name):
    x = samples(torch.float64)
    assert_within(call(name, x), ONE_OPERAND[name](x), 6)


@pytest.mark.parametrize("name", ["pow", "atan2", "hypot", "fmod", "copysign", "nextafter"])
def test_functions_of_two(every_vector_width, name):
    pairs = torch.cartesian_prod(*[torch.tensor(SPECIAL)] * 2).T
    x, y = torch.cat([pairs[0], samples(torch.float32)]), torch.cat([pairs[1], samples(torch.float32).flip(0)])
    exact = getattr(torch, name)(*([x, y] if name == "nextafter" else [x.double(), y.double()]))
    assert_within(call(name, x, y), exact, 1)


def test_whole_powers_are_exact():
    x, y = torch.cartesian_prod(torch.arange(-12.0, 13), torch.arange(7.0)).T.contiguous()
    expected = (x.double() ** y).float()
    assert torch.equal(call("pow", x, y), expected) and torch.equal(call("pow", x, y.int()), expected)


def test_directed_rounding():
    x, y = torch.tensor([1.0, -1.0]), torch.full((2,), 2.0**-30)
    below, above = 1 - 2.0**-24, 1 + 2.0**-23
    found = [call(f"add_{mode}", x, y).tolist() for mode in ("rn", "rz", "rd", "ru")]
    assert found == [[1, -1], [1, -below], [1, -1], [above, -below]]
    x = torch.tensor([2.5, -2.5, 1e20])
    found = [call(f"float2int_{mode}", x, dtype=torch.int32).tolist() for mode in ("rn", "rd", "ru")]
    assert found == [[2, -2, 2**31 - 1], [2, -3, 2**31 - 1], [3, -2, 2**31 - 1]]
    assert call("int2float_ru", torch.tensor([2**24 + 1], dtype=torch.int32), dtype=torch.float32) == 2**24 + 2


def test_functions_of_integers():
    x = torch.tensor([0, 1, 12, -1], dtype=torch.int32)
    found = [call(name, x).tolist() for name in ("clz", "popc", "ffs", "brev")]
    assert found == [[32, 31, 28, 0], [0, 1, 2, 32], [0, 1, 3, 1], [0, -(2**31), 3 << 28, -1]]
    assert call("mulhi", x, torch.full_like(x, 2**30)).tolist() == [0, 0, 3, -1]
