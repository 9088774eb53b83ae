import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.compare import DTYPES, TORCH_ACTIVATIONS, assert_as_accurate, assert_compiles, assert_matches_torch
from tests.operators import operators_of
from tilewright.kernels.shared.activations import ACTIVATIONS
from tilewright.ops import activations as ops
from tilewright.ops.elementwise import activation_backward

UNARY = {
    "relu": (ops.relu, F.relu),
    "relu6": (ops.relu6, F.relu6),
    "leaky_relu": (ops.leaky_relu, F.leaky_relu),
    "gelu": (ops.gelu, F.gelu),
    "gelu_tanh": (partial(ops.gelu, approximate="tanh"), partial(F.gelu, approximate="tanh")),
    "silu": (ops.silu, F.silu),
    "sigmoid": (ops.sigmoid, F.sigmoid),
    "tanh": (ops.tanh, F.tanh),
    **{name: (getattr(ops, name), TORCH_ACTIVATIONS[name]) for name in ("quick_gelu", "hardsigmoid", "hardswish")},
    **{name: (getattr(ops, name), TORCH_ACTIVATIONS[name]) for name in ("mish", "elu", "softplus")},
}
GATED = {
    "swiglu": (ops.swiglu, lambda gate, up: F.silu(gate) * up),
    "geglu": (ops.geglu, lambda gate, up: F.gelu(gate) * up),
    "geglu_tanh": (partial(ops.geglu, approximate="tanh"), lambda gate, up: F.gelu(gate, approximate="tanh") * up),
}
IN_PLACE = ["relu", "relu6", "leaky_relu", "silu", "hardsigmoid", "hardswish", "mish", "elu"]


def biased(name):
    twin = UNARY[name][1] if name else torch.clone
    return (
        lambda x, bias, residual=None: ops.bias_act(x, bias, name, residual=residual),
        lambda x, bias, residual=None: twin(x + bias if residual is None else x + bias + residual),
    )


def leaves(device, *shapes):
    return [(2 * torch.randn(shape, dtype=torch.float64, device=device)).requires_grad_() for shape in shapes]


def test_every_activation_is_covered():
    assert UNARY.keys() == ACTIVATIONS.keys()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", UNARY)
def test_unary(name, dtype, device):
    assert_matches_torch(*UNARY[name], 4 * torch.randn(37, 501, dtype=dtype, device=device))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", GATED)
def test_gated(name, dtype, device):
    assert_matches_torch(*GATED[name], *(3 * torch.randn(2, 19, 70, dtype=dtype, device=device)))


def test_gated_reads_the_halves_of_one_projection_in_place(device):
    assert_matches_torch(*GATED["swiglu"], *torch.randn(3, 7, 100, device=device).chunk(2, -1))


@pytest.mark.parametrize(
    ("name", "dtype"), [(name, torch.float32) for name in [*UNARY, None]] + [("gelu", d) for d in DTYPES[1:]], ids=str
)
def test_bias_act(name, dtype, device):
    x, residual = torch.randn(2, 33, 50, dtype=dtype, device=device)
    assert_matches_torch(*biased(name), x, torch.randn(50, dtype=dtype, device=device), residual)


def test_bias_act_without_a_bias(device):
    ours = lambda x, residual: ops.bias_act(x, None, "silu", residual=residual)  # noqa: E731
    assert_matches_torch(ours, lambda x, residual: F.silu(x + residual), *torch.randn(2, 5, 9, device=device))


@pytest.mark.parametrize("name", UNARY)
def test_nan_infinity_and_kinks(name, device):
    ours, theirs = UNARY[name]
    values = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-30, -1e-30, 100.0, -100.0, 1e10, -1e10]
    if name == "relu6":
        values.append(6.0)
    if name.startswith("hard"):
        values += [-3.0, 3.0]
    x = torch.tensor(values, device=device, requires_grad=True)
    wide = x.detach().double().requires_grad_()
    found, expected = ours(x), theirs(wide)
    torch.testing.assert_close(found, expected.float(), rtol=1e-6, atol=1e-36, equal_nan=True)
    found.sum().backward()
    expected.sum().backward()
    # At NaN, PyTorch's own gradient of these depends on the tensor's length.
    compared = slice(1 if name in ("relu6", "hardswish", "elu") else 0, None)
    torch.testing.assert_close(x.grad[compared], wide.grad.float()[compared], rtol=1e-6, atol=1e-36, equal_nan=True)


@pytest.mark.parametrize("slope", [0.3, -0.5, 0, 1])
def test_the_slope_keeps_all_its_digits(slope, device):
    x = torch.randn(100, dtype=torch.float64, device=device)
    assert_matches_torch(partial(ops.leaky_relu, negative_slope=slope), partial(F.leaky_relu, negative_slope=slope), x)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("elu", {"alpha": -0.3}), ("softplus", {"beta": 0.3}), ("softplus", {"beta": -2, "threshold": 1})],
    ids=str,
)
def test_settings(name, settings, device):
    ours, theirs = (partial(function, **settings) for function in UNARY[name])
    assert_matches_torch(ours, theirs, 20 * torch.randn(500, dtype=torch.float64, device=device))
    assert torch.autograd.gradgradcheck(ours, leaves(device, (7,)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", ["elu", "softplus", "mish"])
def test_tiny_results_keep_their_digits(name, dtype, device):
    x = -torch.logspace(-20, 1.8, 400, dtype=dtype, device=device)
    found, expected = UNARY[name][0](x), UNARY[name][1](x.double())
    torch.testing.assert_close(found.double(), expected, rtol=4 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("shape", [(), (1,), (0,), (3, 0, 2)], ids=str)
def test_empty_and_single_elements(shape, device):
    x, y = torch.randn(shape, device=device), torch.randn(shape, device=device)
    assert_matches_torch(*UNARY["gelu"], x)
    assert_matches_torch(*GATED["swiglu"], x, y)
    assert_matches_torch(*biased("tanh"), x, torch.randn(shape[-1:], device=device))


@pytest.mark.parametrize("name", IN_PLACE)
def test_inplace(name, device):
    def on_a_view(function, x):
        whole = x * 2
        part = whole[1:]
        assert function(part, inplace=True) is part
        return whole

    ours, theirs = (partial(on_a_view, function) for function in UNARY[name])
    assert_matches_torch(ours, theirs, 3 * torch.randn(5, 8, device=device))


@pytest.mark.parametrize("name", ["relu", "relu6", "leaky_relu", "silu"])
def test_inplace_on_a_whole_tensor_copies_nothing_back(name, device):
    def overwritten(function, x):
        whole = x * 2
        version, alias = whole._version, whole[1:]
        assert function(whole, inplace=True) is whole
        assert whole._version > version
        return whole[1:] + alias

    ours, theirs = (partial(overwritten, function) for function in UNARY[name])
    x = 3 * torch.randn(5, 8, device=device)
    assert_matches_torch(ours, theirs, x)
    assert torch.autograd.gradgradcheck(ours, leaves(device, (7,)))
    torch.testing.assert_close(ours(x), theirs(x))
    assert operators_of(ours, x) == ["activation_"]
    torch.library.opcheck(torch.ops.tilewright.activation_, (x, name, 0.2))


@pytest.mark.parametrize("name", UNARY)
def test_unary_derivatives(name, device):
    assert torch.autograd.gradcheck(UNARY[name][0], leaves(device, (7,)))
    assert torch.autograd.gradgradcheck(UNARY[name][0], leaves(device, (7,)))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [(GATED[name][0], [(2, 3), (2, 3)]) for name in GATED]
    + [(ops.swiglu, [(2, 1), (3,)])]
    + [(biased(name)[0], [(2, 3), (3,), (2, 3)]) for name in ("gelu", "tanh", "leaky_relu", None)],
)
def test_fused_derivatives(function, shapes, device):
    assert torch.autograd.gradcheck(function, leaves(device, *shapes))
    assert torch.autograd.gradgradcheck(function, leaves(device, *shapes))


def test_the_second_derivative_of_relu_is_zero_and_not_missing(device):
    (x,) = leaves(device, (5,))
    (slope,) = torch.autograd.grad(ops.relu(x).sum(), x, create_graph=True)
    assert torch.equal(torch.autograd.grad(slope.sum(), x)[0], torch.zeros_like(x))


def test_a_third_derivative_is_an_error(device):
    (x,) = leaves(device, (5,))
    (first,) = torch.autograd.grad(ops.gelu(x).sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no derivative"):
        second.sum().backward()


@pytest.mark.parametrize("name", ["relu", "gelu"])
def test_activation_backward_is_laid_out_like_what_was_saved(name, device):
    x = torch.randn(2, 16, 5, 5, device=device).contiguous(memory_format=torch.channels_last).requires_grad_()
    y, grad = UNARY[name][1](x), torch.randn(x.shape, device=device)
    found = activation_backward(grad, y if ACTIVATIONS[name].saves_result else x, name)
    torch.testing.assert_close(found, torch.autograd.grad(y, x, grad)[0])
    assert found.stride() == x.stride()


@pytest.mark.parametrize(
    ("first", "second", "shape"),
    [
        (torch.bfloat16, torch.float32, (9,)),
        (torch.bfloat16, torch.float16, (9,)),
        (torch.float32, torch.float64, (9,)),
        (torch.bfloat16, torch.float32, ()),
    ],
    ids=str,
)
def test_dtypes_promote(first, second, shape, device):
    x, bias = torch.randn(4, 9, dtype=first, device=device), torch.randn(shape, dtype=second, device=device)
    assert_matches_torch(*biased("tanh"), x, bias)


def test_autocast_keeps_16_bits_and_gives_the_bias_a_float32_gradient(device):
    x = torch.randn(8, 50, dtype=torch.bfloat16, device=device)
    bias = torch.randn(50, device=device, requires_grad=True)
    with torch.autocast(device.type, torch.bfloat16):
        y = ops.bias_act(x, bias, "gelu")
        assert ops.gelu(bias).dtype == F.gelu(bias).dtype
    assert_as_accurate(y, F.gelu(x + bias.bfloat16()), F.gelu(x.double() + bias.bfloat16().double()))
    y.sum().backward()
    assert bias.grad.dtype == torch.float32


def test_opcheck(device):
    def tensor(*shape):
        return torch.randn(shape, device=device, requires_grad=True)

    operators = torch.ops.tilewright
    crossed = torch.randn(5, 4, device=device).t().requires_grad_()
    constants = [torch.randn(4, 5, device=device) for _ in range(5)]
    for operator, tensors in [
        (operators.activation, (crossed, tensor(5), tensor(4, 5))),
        (operators.activation_backward, (tensor(4, 5), crossed, None, None)),
        (operators.activation_double_backward, (*constants[:3], None, None)),
        (operators.gated, (tensor(4, 1), tensor(5))),
        (operators.gated_backward, (tensor(4, 5), tensor(4, 5), tensor(4, 5))),
        (operators.gated_double_backward, constants),
    ]:
        assert set(torch.library.opcheck(operator, (*tensors, "silu", 0.0)).values()) == {"SUCCESS"}


def every_function(x, bias):
    y = ops.bias_act(x, bias, "gelu", residual=ops.leaky_relu(x, 0.2))
    y = ops.swiglu(ops.relu(y, inplace=True), ops.silu(x * 2, inplace=True))
    return ops.geglu(ops.tanh(y), ops.sigmoid(ops.relu6(ops.gelu(x, "tanh"))))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_compiles(memory_format, device):
    x = torch.randn(2, 3, 4, 5, device=device).contiguous(memory_format=memory_format)
    assert_compiles(every_function, x, torch.randn(3, 1, 1, device=device))


def test_one_graph_serves_every_size(device):
    torch.compiler.reset()
    compiled = torch.compile(biased("gelu")[0], fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows, columns in [(5, 7), (9, 3), (40, 41)]:
            x, bias = torch.randn(rows, columns, device=device), torch.randn(columns, device=device)
            assert_matches_torch(compiled, biased("gelu")[1], x, bias)


def test_function_transforms_are_right_or_refuse(device):
    x = torch.randn(3, 4, device=device)
    torch.testing.assert_close(torch.vmap(ops.gelu, 1)(x), F.gelu(x.t()))
    torch.testing.assert_close(torch.vmap(ops.swiglu, (0, None))(x, x[0]), F.silu(x) * x[0])
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(ops.gelu, (x,), (x,))
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda x: ops.gelu(x).sum())(x)


@pytest.mark.parametrize(
    "call",
    [
        lambda f, x: f.relu([1.0]),
        lambda f, x: f.gelu(x, approximate="fast"),
        lambda f, x: f.gelu(x, approximate=None),
        lambda f, x: f.gelu(x.long()),
        lambda f, x: f.leaky_relu(x, "steep"),
        lambda f, x: f.relu(x.requires_grad_(), inplace=True),
        lambda f, x: f.silu(x.expand(2, 3), inplace=True),
    ],
)
def test_error_types_are_torchs(call, device):
    with pytest.raises((TypeError, RuntimeError)) as expected:
        call(F, torch.randn(3, device=device))
    with pytest.raises(expected.type):
        call(ops, torch.randn(3, device=device))


def test_errors_of_the_fused_functions(device):
    x = torch.randn(2, 3, device=device)
    with pytest.raises(RuntimeError, match=r"\(3\) must match .* \(2\) at non-singleton dimension 1"):
        ops.swiglu(x, x[:, 0])
    with pytest.raises(ValueError, match="unknown activation 'swish'"):
        ops.bias_act(x, x[0], "swish")
    with pytest.raises(RuntimeError, match="same device"):
        ops.bias_act(x, x[0].to("meta"), "relu")
    with pytest.raises(TypeError, match="up must be a Tensor"):
        ops.geglu(x, None)
    with pytest.raises(NotImplementedError, match="dense"):
        ops.relu(x.to_sparse())
