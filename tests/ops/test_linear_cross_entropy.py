from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.compare import DTYPES, assert_matches_torch
from tilewright.ops import linear_cross_entropy
from tilewright.ops.linear_cross_entropy_options import LinearCrossEntropyOptions, Options
from tilewright.runtime.launch import observing

REDUCTIONS = ["mean", "sum", "none"]
CHUNKED = LinearCrossEntropyOptions(batch_chunk_size=8)


def apart(x, matrix, target, linear_bias=None, options=None, **settings):
    logits = F.linear(x, matrix.flatten(0, -2), None if linear_bias is None else linear_bias.flatten())
    return F.cross_entropy(logits.view(*x.shape[:-1], *matrix.shape[:-1]), target, **settings)


def layer(device, dtype=torch.float32, rows=(21,), classes=(33,), features=9):
    """The input, the matrix, the bias and the labels."""
    shapes = (*rows, features), (*classes, features), classes
    labels = torch.randint(classes[0], (*rows, *classes[1:]), device=device)
    return *(torch.randn(shape, device=device, dtype=dtype) for shape in shapes), labels


def loss(function, x, matrix, bias, target, weight=None, options=CHUNKED, **settings):
    weight = weight if weight is None else weight.to(x.dtype)
    return function(x, matrix, target, linear_bias=bias, weight=weight, options=options, **settings)


def check(*inputs, grad=None, **settings):
    ours, theirs = (partial(loss, function, **settings) for function in (linear_cross_entropy, apart))
    assert_matches_torch(ours, theirs, *inputs, grad=grad)


@pytest.fixture
def products():
    """The shape of each product's result."""
    shapes = []

    def see(kernel, grid, args, keywords):
        if "gemm" in kernel.__name__:
            shapes.append((keywords["M"], keywords["N"]))

    with observing(see):
        yield shapes


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(device, dtype):
    *tensors, labels = layer(device, dtype)
    labels[::3] = -100
    check(*tensors, labels)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("classes", [(33,), (5, 3, 2)])
def test_labels_with_weights_and_smoothing(device, reduction, classes):
    weight = torch.rand(classes[0], device=device) + 0.5
    check(*layer(device, classes=classes), weight=weight, reduction=reduction, ignore_index=2, label_smoothing=0.1)


@pytest.mark.parametrize(("reduction", "classes"), [("mean", (5, 3, 2)), ("none", (33,))])
def test_probabilities_and_their_weights_get_gradients(device, reduction, classes):
    target = torch.randn(21, *classes, device=device).softmax(1)
    weight = torch.rand(classes[0], device=device)
    check(*layer(device, classes=classes)[:3], target, weight, reduction=reduction, label_smoothing=0.1)


def test_unbatched_empty_and_wholly_ignored(device):
    check(*layer(device, rows=()), reduction="none")
    check(*layer(device, rows=(0,)))
    *tensors, labels = layer(device)
    check(*tensors, torch.full_like(labels, -100))


def test_strided_tensors_without_a_bias(device):
    x, matrix, _, labels = layer(device, rows=(42,))
    grad = torch.randn(42, device=device)[::2]
    check(x[::2], matrix.t().contiguous().t(), None, labels[::2], grad=grad, reduction="none", options=None)


@pytest.mark.parametrize(("reduction", "forward", "backward"), [("mean", 3, 0), ("none", 1, 3)])
def test_products_for_each_chunk(device, products, reduction, forward, backward):
    x, matrix, bias, labels = layer(device, rows=(24,))
    call = partial(loss, linear_cross_entropy, x.requires_grad_(), matrix.requires_grad_(), bias, labels)
    with torch.no_grad():
        call(reduction=reduction)
    assert products == [(8, 33)] * 3
    result = call(reduction=reduction)
    assert len(products) == 3 * (1 + forward)
    result.sum().backward()
    assert len(products) == 3 * (1 + forward + backward)


@pytest.mark.parametrize("options", [None, Options(chunking_method=None), Options(chunking_method="aspect_ratio:2")])
def test_large_logits_are_cut_up_unasked(device, products, options):
    with torch.no_grad():
        loss(linear_cross_entropy, *layer(device, rows=(1024,), classes=(8192,), features=128), options=options)
    assert set(products) == {(8 if options and options.chunking_method else 128, 8192)}


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_backward_twice(device, reduction):
    x, matrix, bias, labels = layer(device)
    leaves = [tensor.requires_grad_() for tensor in (x, matrix, bias)]
    result = loss(linear_cross_entropy, *leaves, labels, reduction=reduction).sum()
    first = [grad.clone() for grad in torch.autograd.grad(4 * result, leaves, retain_graph=True)]
    for _ in range(4):
        result.backward(retain_graph=True)
    torch.testing.assert_close([leaf.grad for leaf in leaves], first)
    (grad,) = torch.autograd.grad(result, x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no derivative"):
        grad.sum().backward()


def autocast_gradients(dtype, x, matrix, bias, target, scale=1.0, **settings):
    leaves = [tensor.detach().requires_grad_() for tensor in (x, matrix, bias)]
    with torch.autocast(x.device.type, dtype):
        result = loss(linear_cross_entropy, *leaves, target, **settings)
    assert result.dtype == torch.float32
    return torch.autograd.grad(result.sum() * scale, leaves)


def test_the_weight_gradient_is_unrounded_and_independent_of_the_chunks(device):
    inputs = layer(device, rows=(512,))
    small, large = (
        autocast_gradients(torch.bfloat16, *inputs, options=Options(batch_chunk_size=rows))[1] for rows in (16, 64)
    )
    assert (small - large).abs().max() < 1e-6 * large.abs().max()
    assert (small != small.bfloat16()).float().mean() > 0.9


@pytest.mark.parametrize(("reduction", "scale"), [("mean", 1.0), ("mean", 2.0**16), ("none", 2.0**-10)])
def test_float16_loses_no_small_probability(device, reduction, scale):
    x, matrix, bias, labels = layer(device)
    # Float16 rounds these classes' probabilities, of about 1e-8, to zero.
    matrix, bias, labels = torch.zeros_like(matrix), torch.full_like(bias, -18.5), torch.zeros_like(labels)
    bias[0] = 0
    found = autocast_gradients(torch.float16, x.abs(), matrix, bias, labels, scale, reduction=reduction)[1]
    exact = matrix.double().requires_grad_()
    (scale * apart(x.abs().double(), exact, labels, bias.double(), reduction=reduction).sum()).backward()
    torch.testing.assert_close(found[1:], exact.grad[1:].float(), rtol=2 * torch.finfo(torch.float16).eps, atol=0)


def test_float16_overflows_only_where_the_gradient_does(device):
    x, matrix, bias, _ = layer(device)
    target, weight = 50 * torch.rand(21, 33, device=device), 1000 * torch.rand(33, device=device)
    found = autocast_gradients(torch.float16, x, matrix, bias, target, weight=weight)[1]
    exact = matrix.half().double().requires_grad_()
    apart(x.half().double(), exact, target.double(), bias.double(), weight=weight.double()).backward()
    assert (found - exact.grad).norm() < torch.finfo(torch.float16).eps * exact.grad.norm()
    assert not autocast_gradients(torch.float16, x, matrix, bias, target, torch.inf)[1].isfinite().any()


def test_vmap(device):
    x, *rest = layer(device)
    batch = torch.stack([x, -x]).requires_grad_()
    ours = torch.vmap(lambda each: loss(linear_cross_entropy, each, *rest))(batch)
    theirs = torch.stack([loss(apart, each, *rest) for each in batch])
    torch.testing.assert_close(*[(result, torch.autograd.grad(result.sum(), batch)) for result in (ours, theirs)])


def test_errors(device):
    x, matrix, bias, labels = layer(device)
    conflict = Options(batch_chunk_size=3, chunking_method="aspect_ratio")
    for error, message, inputs, settings in [
        (RuntimeError, "1D or 2D", (x[None], matrix, bias, labels), {}),
        (RuntimeError, r"shape \[classes, ..., 9\]", (x, matrix[:, 1:], bias, labels), {}),
        (RuntimeError, "linear_bias must have shape", (x, matrix, bias[1:], labels), {}),
        (RuntimeError, "needs a batched input", (x[0], matrix[:, None], None, labels[:1]), {}),
        (RuntimeError, "same dtype", (x, matrix.double(), bias, labels), {}),
        (ValueError, "batch size 21", (x, matrix, bias, labels[1:]), {}),
        (IndexError, "Target 33 is out of bounds", (x, matrix, bias, torch.full_like(labels, 33)), {}),
        (RuntimeError, "holds probabilities", (x, matrix, bias, x @ matrix.t()), {"ignore_index": -100}),
        (RuntimeError, "each of 33 classes", (x, matrix, bias, labels, bias[1:]), {}),
        (ValueError, "not a valid value for reduction", (x, matrix, bias, labels), {"reduction": "max"}),
        (TypeError, "options must be", (x, matrix, bias, labels), {"options": 8}),
        (ValueError, "Pass only one", (x, matrix, bias, labels), {"options": conflict}),
    ]:
        if error is not IndexError or device.type == "cpu":
            with pytest.raises(error, match=message):
                loss(linear_cross_entropy, *inputs, **settings)


@pytest.mark.parametrize(
    ("name", "value"),
    [("batch_chunk_size", 0), ("chunking_method", "aspect_ratio:0"), ("acc_policy", "fast"), ("acc_dtype", torch.int8)],
)
def test_the_stand_in_for_torchs_options_checks_them(name, value):
    with pytest.raises(ValueError, match=name):
        Options(**{name: value})
