"""Math functions, in units of the last place."""

import torch
import triton
import triton.language as tl

from tests.runtime.support import INF, NAN, assert_same, evaluate

NAMES = ["exp", "exp2", "log", "log2", "erf", "sin", "cos", "sqrt", "rsqrt"]
MOST_UNITS = 2


@triton.jit
def functions(x):
    return tl.exp(x), tl.exp2(x), tl.log(x), tl.log2(x), tl.erf(x), tl.sin(x), tl.cos(x), tl.sqrt(x), tl.rsqrt(x)


def check_functions(x):
    info = torch.finfo(x.dtype)
    exact_results = [getattr(torch, name)(x.double()) for name in NAMES]
    for form in evaluate(functions, [x], [x.dtype] * len(NAMES)):
        for name, found, exact in zip(NAMES, form, exact_results, strict=True):
            rounded = exact.to(x.dtype)
            is_limit = ~rounded.isfinite() | (exact == 0) | (x == 0) | x.isinf()
            assert_same(found[is_limit], rounded[is_limit], name)
            unit = (2.0 ** (exact.frexp().exponent.double() - 1)).clamp(min=info.tiny) * info.eps
            error = ((found.double() - exact).abs() / unit)[~is_limit]
            assert error.max() <= MOST_UNITS, f"{name}({x[~is_limit][error.argmax()]}) is off by {error.max()} units"


def test_float32_over_its_whole_range(every_vector_width):
    everywhere = torch.arange(0, 2**32, 40_009).int().view(torch.float32)
    busy = [torch.linspace(-1, 1, 20_001) * width for width in (1.5, 5, 160)]
    # Each side of overflow and of underflow, and where the logarithm is nearly zero.
    edges = torch.tensor([88.72284, 128.0, -87.33655, -103.97208, -126.0, -149.0, -150.0, 1.0, 4.0, 2.0**-126])
    near_edges = (edges.view(torch.int32)[:, None] + torch.arange(-200, 200).int()).view(torch.float32).flatten()
    special = torch.tensor([0.0, INF, NAN, 1e-45, torch.finfo().max])
    check_functions(torch.cat([everywhere, *busy, near_edges, special, -special]))


def test_float64_over_its_whole_range():
    everywhere = torch.randint(-(2**63), 2**63 - 1, (5000,)).view(torch.float64)
    busy = [torch.linspace(-1, 1, 2001, dtype=torch.float64) * width for width in (5, 1100)]
    special = torch.tensor([0.0, INF, NAN, 5e-324], dtype=torch.float64)
    check_functions(torch.cat([everywhere, *busy, special, -special]))


def test_powers_of_two_are_exact():
    exponents = torch.arange(-149, 128).float()
    powers = (2 ** exponents.double()).float()
    for form in evaluate(functions, [torch.cat([exponents, powers])], [torch.float32] * len(NAMES)):
        assert_same(form[NAMES.index("exp2")][: len(powers)], powers)
        assert_same(form[NAMES.index("log2")][len(powers) :], exponents)
