from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.compare import assert_compiles, assert_matches_torch
from tilewright import ops

pytestmark = pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight")
both = pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])


def parameters(name, *shape, **options):
    return [torch.randn(shape, **options) for _ in range(2 if name == "layer_norm" else 1)]


def compare(name, x, shape, *affine, **options):
    assert_matches_torch(getattr(ops, name), getattr(F, name), x, shape, *affine, **options)


def unfused(name, x, residual, *arguments):
    summed = x + residual
    return getattr(F, name)(summed, *arguments), summed


def fused(name, x, residual, *arguments):
    return getattr(ops, name)(x, *arguments, residual=residual)


@both
@pytest.mark.parametrize(("rows", "length"), [(5, 1), (700, 33), (70, 768), (2, 131075)])
def test_widths(name, rows, length, device):
    x, affine = torch.randn(rows, length, device=device), parameters(name, length, device=device)
    if (name, length) == ("rms_norm", 1):
        # Otherwise the input's gradient is nothing but rounding error.
        affine.append(0.5)
    compare(name, x, (length,), *affine)


@both
def test_several_dimensions_without_affine(name):
    compare(name, torch.randn(2, 3, 5, 7), (5, 7))
    compare(name, torch.randn(5, 7), [5, 7], *parameters(name, 5, 7))


def test_bias_alone_and_frozen_weight():
    x, (weight, bias) = torch.randn(7, 33), parameters("layer_norm", 33)
    assert_matches_torch(*(lambda x, b, m=m: m.layer_norm(x, (33,), weight.to(x), b) for m in (ops, F)), x, bias)
    compare("layer_norm", x, (33,), None, bias)


@both
def test_any_strides(name):
    affine = [each[::2] for each in parameters(name, 66)]
    inputs = [torch.randn(33, 6).t(), torch.randn(6, 40)[:, 3:36], torch.randn(33).expand(6, 33)]
    inputs += [torch.randn(3, 2, 33).transpose(0, 1), torch.randn(2, 3, 33, 4).permute(0, 3, 1, 2)]
    for x in inputs:
        for grad in (torch.ones(()).expand(x.shape), torch.randn(*x.shape[:-1], 50)[..., :33]):
            compare(name, x, (33,), *affine, grad=grad)
        assert getattr(ops, name)(x, (33,), *affine).stride() == getattr(F, name)(x, (33,), *affine).stride()


@both
@pytest.mark.parametrize("shape", [(0, 33), (4, 0), (2, 0, 33)])
def test_empty(name, shape):
    compare(name, torch.randn(shape), shape[-1:], *parameters(name, shape[-1]))


@pytest.mark.parametrize("length", [33, 768])
def test_large_mean_with_small_variance(length):
    x, affine = 1e4 + 0.01 * torch.randn(4, length), parameters("layer_norm", length)
    compare("layer_norm", x, (length,), *affine)
    exact = F.layer_norm(x.double(), (length,), *(each.double() for each in affine))
    torch.testing.assert_close(ops.layer_norm(x, (length,), *affine), exact.float())
    constant = torch.full((2, length), 12345.678)
    assert torch.equal(ops.layer_norm(constant, (length,), *affine), affine[1].expand(2, length))


@both
@pytest.mark.parametrize("length", [33, 768])
def test_nan_and_infinity_stay_in_their_rows(name, length):
    x = torch.randn(5, length)
    x[0, 3], x[1, -1], x[2, 0] = torch.nan, torch.inf, -torch.inf
    compare(name, x, (length,), *parameters(name, length))


def test_default_eps_of_rms_norm_is_that_of_the_arithmetic():
    compare("rms_norm", (1e-4 * torch.randn(7, 33)).bfloat16(), (33,), torch.randn(33))


def test_float32_parameters_of_a_16_bit_input_get_unrounded_gradients():
    x, grad = torch.randn(2, 700, 33).bfloat16()
    affine = parameters("layer_norm", 33, requires_grad=True)
    with torch.autocast("cpu"):
        y = ops.layer_norm(x, (33,), *affine)
    assert y.dtype == torch.bfloat16
    exact = torch.autograd.grad(F.layer_norm(x.double(), (33,), *(p.double() for p in affine)), affine, grad.double())
    torch.testing.assert_close(torch.autograd.grad(y, affine, grad), exact)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "group_norm"])
def test_autocast_on_a_gpu_gives_torchs_dtype(name):
    enabled = torch.is_autocast_enabled("cuda")
    torch.set_autocast_enabled("cuda", True)
    try:
        with FakeTensorMode():
            x, weight = (torch.empty(shape, dtype=torch.float16, device="cuda") for shape in ((4, 8), (8,)))
            ours, theirs = (getattr(m, name)(x, 2 if name == "group_norm" else (8,), weight) for m in (ops, F))
    finally:
        torch.set_autocast_enabled("cuda", enabled)
    assert ours.dtype == theirs.dtype


@pytest.mark.parametrize(("name", "length"), [("layer_norm", 33), ("rms_norm", 768)])
def test_residual(name, length):
    arguments = torch.randn(9, length), torch.randn(9, length), (length,), *parameters(name, length)
    for use in (torch.stack, lambda results: results[0]):
        assert_matches_torch(*(lambda *a, f=f, use=use: use(f(name, *a)) for f in (fused, unfused)), *arguments)


def test_only_the_sum_is_used():
    x, residual, weight = (torch.randn(shape, requires_grad=True) for shape in ((9, 33), (9, 33), (33,)))
    ops.rms_norm(x, (33,), weight, residual=residual)[1].sum().backward()
    assert weight.grad is None
    assert x.grad.eq(1).all()
    assert residual.grad.eq(1).all()


def test_residual_broadcasts_and_promotes():
    arguments = torch.randn(9, 33).bfloat16(), torch.randn(33), (33,), *parameters("layer_norm", 33)
    assert_matches_torch(*(lambda *a, f=f: torch.stack(f("layer_norm", *a)) for f in (fused, unfused)), *arguments)


def test_the_norm_is_that_of_the_rounded_sum():
    x, residual = torch.randn(2, 9, 33).bfloat16()
    weight = torch.randn(33)
    normed, summed = ops.rms_norm(x, (33,), weight, residual=residual)
    assert torch.equal(summed, x + residual)
    assert torch.equal(normed, ops.rms_norm(summed, (33,), weight))


def test_gradcheck():
    x, residual, weight, bias = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in [(3, 5)] * 2 + [5, 5])
    assert torch.autograd.gradcheck(partial(fused, "layer_norm"), (x, residual, (5,), weight, bias, 1e-3))


@both
@pytest.mark.parametrize(
    "arguments",
    [
        (torch.ones(4, 8), 8),
        (torch.ones(4, 8), (8.0,)),
        (torch.ones(4, 8), ()),
        (torch.ones(4, 8), (4,)),
        (torch.ones(8), (4, 8)),
        (torch.ones(4, 8), (8,), torch.ones(4)),
        (torch.ones(4, 8), (8,), 1.0),
        (torch.ones(4, 8).long(), (8,)),
    ],
)
def test_errors_have_torchs_types(name, arguments):
    with pytest.raises((TypeError, ValueError, RuntimeError)) as theirs:
        getattr(F, name)(*arguments)
    with pytest.raises(theirs.type, match=name):
        getattr(ops, name)(*arguments)


def test_bad_dtypes_eps_and_residuals():
    x = torch.ones(4, 8)
    with pytest.raises(RuntimeError, match="input's dtype"):
        ops.layer_norm(x, (8,), x[0].bfloat16())
    with pytest.raises(RuntimeError, match="same dtype"):
        ops.layer_norm(x.half(), (8,), x[0], x[0].half())
    with pytest.raises(TypeError, match="eps"):
        ops.layer_norm(x, (8,), eps=None)
    with pytest.raises(RuntimeError, match="must match"):
        ops.rms_norm(x, (8,), residual=x[:3])


def test_compiles():
    def block(x, residual, weight, bias):
        normed, summed = ops.layer_norm(x, x.shape[-1:], weight, bias, residual=residual)
        return ops.rms_norm(normed, (33,), weight) + summed

    assert_compiles(block, torch.randn(2, 3, 4, 33), torch.randn(2, 3, 4, 33), *parameters("layer_norm", 33))
