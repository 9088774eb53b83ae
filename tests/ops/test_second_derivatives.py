"""Of the norms, softmax, cross entropy and max pooling."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tests.compare import DTYPES, TORCH_ACTIVATIONS
from tilewright import ops
from tilewright.cases.case import Case
from tilewright.cases.maker import Maker
from tilewright.verify.accuracy import averaged, measure

IMAGES, CHANNELS = (3, 6, 5, 7), (6,)


def batch_norm(library, x, weight, bias, training=True, activation=None):
    mean, variance = torch.full_like(weight, 0.25).detach(), torch.full_like(weight, 1.5).detach()
    if library is ops:
        return ops.batch_norm(x, mean, variance, weight, bias, training, activation=activation)
    return TORCH_ACTIVATIONS[activation](F.batch_norm(x, mean, variance, weight, bias, training))


def with_residual(library, x, residual, weight, bias):
    if library is ops:
        return torch.stack(ops.layer_norm(x, (7,), weight, bias, residual=residual))
    return torch.stack((F.layer_norm(summed := x + residual, (7,), weight, bias), summed))


def with_labels(library, x, weighted=False, **options):
    labels = torch.arange(x[:, 0].numel(), device=x.device).view_as(x[:, 0]) % x.shape[1]
    weight = torch.arange(1, 7).to(x) / 4 if weighted else None
    return library.cross_entropy(x, labels, weight, ignore_index=2, **options)


FUNCTIONS = {
    "layer_norm": (lambda f, x, weight, bias: f.layer_norm(x, (5, 7), weight, bias), IMAGES, (5, 7), (5, 7)),
    "layer_norm without parameters": (lambda f, x: f.layer_norm(x.mT, (5,)), IMAGES),
    "layer_norm with a residual": (with_residual, IMAGES, IMAGES, (7,), (7,)),
    "rms_norm": (lambda f, x, weight: f.rms_norm(x, (7,), weight, 1e-3), IMAGES, (7,)),
    "group_norm": (lambda f, x, *affine: f.group_norm(x, 2, *affine), IMAGES, CHANNELS, CHANNELS),
    "instance_norm": (lambda f, x, *affine: f.instance_norm(x, None, None, *affine), IMAGES, CHANNELS, CHANNELS),
    "batch_norm": (batch_norm, IMAGES, CHANNELS, CHANNELS),
    "batch_norm in evaluation": (partial(batch_norm, training=False), IMAGES, CHANNELS, CHANNELS),
    "softmax": (lambda f, x: f.softmax(x, 1), IMAGES),
    "log_softmax": (lambda f, x: f.log_softmax(x, -1), IMAGES),
    "cross_entropy": (with_labels, (40, 6)),
    "cross_entropy of pixels": (partial(with_labels, weighted=True, reduction="none", label_smoothing=0.25), IMAGES),
    "max_pool2d": (lambda f, x: f.max_pool2d(x, 3, 2, 1), IMAGES),
    "max_pool3d": (lambda f, x: f.max_pool3d(x, 2, 1, dilation=2), (2, *IMAGES)),
}
IN_FLOAT64_ONLY = {
    "batch_norm and gelu": (partial(batch_norm, activation="gelu"), IMAGES, CHANNELS, CHANNELS),
    "batch_norm and tanh": (partial(batch_norm, activation="tanh", training=False), IMAGES, CHANNELS, CHANNELS),
    "probabilities": (lambda f, *x: f.cross_entropy(*x, label_smoothing=0.25), IMAGES, IMAGES, CHANNELS),
    "a long softmax": (lambda f, x: f.softmax(x, 1), (2, 5000)),
    "a long cross_entropy": (partial(with_labels, reduction="sum"), (3, 1500)),
    "an empty layer_norm": (lambda f, x, weight: f.layer_norm(x, (7,), weight), (0, 7), (7,)),
}


def derivatives(library, function, inputs, dtype):
    """The gradients that come in are exact in any dtype."""
    make = Maker(inputs[0].device, torch.bfloat16)
    inputs, cotangent = [x.to(dtype) for x in inputs], lambda output: make.randn(*output.shape).to(output)
    return Case("", derivatives=2).evaluate(partial(function, library), inputs, cotangent)


def errors(function, shapes, device, dtype, channels_last):
    inputs = [torch.randn(shape).to(device, dtype) for shape in shapes]
    if channels_last:
        inputs[0] = inputs[0].movedim(1, -1).contiguous().movedim(-1, 1)
    runs = (ops, dtype), (F, dtype), (F, torch.float64)
    return list(map(measure, *(derivatives(library, function, inputs, precision) for library, precision in runs)))


def check(function, shapes, device, dtype, channels_last=False):
    """Over several draws, as a parameter has too few elements for one to be telling."""
    draws = [errors(function, shapes, device, dtype, channels_last) for _ in range(5)]
    for number, of_result in enumerate(zip(*draws, strict=True)):
        assert averaged(of_result).failure is None, f"result {number}"


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_against_torch(device, name, dtype):
    function, *shapes = FUNCTIONS[name]
    check(function, shapes, device, dtype)


@pytest.mark.parametrize("name", FUNCTIONS | IN_FLOAT64_ONLY)
def test_channels_last_in_float64(device, name):
    function, *shapes = (FUNCTIONS | IN_FLOAT64_ONLY)[name]
    check(function, shapes, device, torch.float64, channels_last=True)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_gradient_penalty_through_a_converted_critic(device, autocast):
    nn = torch.nn
    features = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.SiLU(), nn.MaxPool2d(2), nn.GroupNorm(2, 4), nn.Flatten()]
    stock = nn.Sequential(*features, nn.LayerNorm(36), nn.Linear(36, 5), nn.Softmax(1), nn.Linear(5, 1)).to(device)
    x, grads = torch.randn(4, 2, 8, 8, device=device, requires_grad=True), []
    for critic in (tw.nn.convert(copy.deepcopy(stock)), stock):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast and critic is not stock):
            (slope,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
        penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()
        found = torch.autograd.grad(penalty, list(critic.parameters()), materialize_grads=True)
        grads.append(torch.cat([each.flatten() for each in found]))
    if autocast:
        assert F.cosine_similarity(*grads, dim=0) > 0.98
    else:
        torch.testing.assert_close(*grads)


def test_a_third_derivative_is_refused(device):
    x = torch.randn(3, 5, device=device, requires_grad=True)
    (first,) = torch.autograd.grad(ops.layer_norm(x, (5,))[0, 0], x, create_graph=True)
    (second,) = torch.autograd.grad(first[0, 0], x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no derivative"):
        second.sum().backward()


@pytest.mark.parametrize("name", ["elu", "hardswish", "softplus", "mish"])
def test_the_curvature_at_zero(device, name):
    def curvature(library):
        x = torch.zeros(3, device=device, requires_grad=True)
        return torch.autograd.grad(
            torch.autograd.grad(getattr(library, name)(x).sum(), x, create_graph=True)[0].sum(), x
        )

    torch.testing.assert_close(curvature(ops), curvature(F))
