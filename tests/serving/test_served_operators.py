"""Each served operator against PyTorch's, in values and strides, with either pass or both being ours."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tests.compare import DTYPES, assert_as_accurate, significant_strides
from tilewright.serving.registry import SERVERS
from tilewright.verify.accuracy import averaged, measure

pytestmark = pytest.mark.usefixtures("every_size")

IMAGES, VOLUMES, CHANNELS, HEADS = (3, 6, 7, 9), (2, 6, 4, 5, 6), (6,), (2, 4, 21, 8)
FLASH = "_scaled_dot_product_flash_attention_for_cpu"


def both(name):
    return name, f"{name}_backward"


def batch_norm(training, x, weight, bias):
    mean, variance = torch.full_like(weight, 0.25).detach(), torch.full_like(weight, 1.5).detach()
    return F.batch_norm(x, mean, variance, weight, bias, training), mean, variance


def masked_attention(q, k, v):
    mask = torch.arange(21)[:, None] * 3 > torch.arange(21)
    return F.scaled_dot_product_attention(q, k, v, mask, scale=0.5)


def classified(x, **options):
    labels = torch.arange(x[:, 0].numel()).view_as(x[:, 0]) % x.shape[1]
    return F.cross_entropy(x, labels, ignore_index=2, **options)


def looked_up(table):
    return F.embedding(torch.tensor([[1, 4, 1], [0, 2, 4]]), table, padding_idx=2, scale_grad_by_freq=True)


# The function, the operators that it must reach, and the shapes of its inputs.
CALLS = {
    "linear": (F.linear, ("addmm", "mm"), (9, 20), (7, 20), (7,)),
    "addmm": (partial(torch.addmm, beta=0.5, alpha=2), ("addmm", "mm"), (9, 1), (9, 20), (20, 7)),
    "bmm": (torch.bmm, ("bmm",), (3, 9, 20), (3, 20, 7)),
    "conv1d": (partial(F.conv1d, padding=1), both("convolution"), (2, 6, 11), (4, 6, 3), (4,)),
    "conv2d": (partial(F.conv2d, stride=2, padding=1), both("convolution"), IMAGES, (4, 6, 3, 3), (4,)),
    "depthwise": (partial(F.conv2d, groups=6), both("convolution"), IMAGES, (6, 1, 3, 3)),
    "conv3d": (F.conv3d, both("convolution"), VOLUMES, (4, 6, 2, 3, 3)),
    "transposed": (
        partial(F.conv_transpose2d, stride=2, output_padding=1), both("convolution"), IMAGES, (6, 4, 3, 3), (4,),
    ),
    "causal": (
        partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True),
        both(FLASH), HEADS, (2, 2, 21, 8), (2, 2, 21, 8),
    ),
    "masked": (masked_attention, both(FLASH), HEADS, HEADS, HEADS),
    "learned bias": (
        F.scaled_dot_product_attention, ("scaled_dot_product_attention",), HEADS, HEADS, HEADS, (1, 4, 21, 21),
    ),
    "layer_norm": (lambda x, *affine: F.layer_norm(x, (9,), *affine), both("native_layer_norm"), IMAGES, (9,), (9,)),
    "rms_norm": (lambda x, weight: F.rms_norm(x, (9,), weight), ("rms_norm",), (20, 9), (9,)),
    "group_norm": (
        lambda x, *affine: F.group_norm(x, 2, *affine), both("native_group_norm"), IMAGES, CHANNELS, CHANNELS,
    ),
    "batch_norm": (partial(batch_norm, True), both("native_batch_norm"), IMAGES, CHANNELS, CHANNELS),
    "frozen batch_norm": (partial(batch_norm, False), both("native_batch_norm"), IMAGES, CHANNELS, CHANNELS),
    "softmax": (partial(F.softmax, dim=1), ("_softmax", "_softmax_backward_data"), IMAGES),
    "log_softmax": (partial(F.log_softmax, dim=-1), ("_log_softmax", "_log_softmax_backward_data"), IMAGES),
    "cross_entropy": (partial(classified, label_smoothing=0.1), ("cross_entropy_loss",), (40, 6)),
    "cross_entropy of pixels": (partial(classified, reduction="none"), ("cross_entropy_loss",), IMAGES),
    "embedding": (looked_up, ("embedding", "embedding_dense_backward"), (5, 12)),
    "max_pool2d": (lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), both("max_pool2d_with_indices"), IMAGES),
    "max_pool3d": (partial(F.max_pool3d, kernel_size=2), both("max_pool3d_with_indices"), VOLUMES),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, 3, 2, 1, True, False), both("avg_pool2d"), IMAGES),
    "avg_pool3d": (partial(F.avg_pool3d, kernel_size=2), both("avg_pool3d"), VOLUMES),
    "adaptive": (partial(F.adaptive_avg_pool2d, output_size=(3, 4)), both("_adaptive_avg_pool2d"), IMAGES),
    "relu": (F.relu, ("relu", "threshold_backward"), IMAGES),
    "relu6": (lambda x: F.relu6(4 * x), both("hardtanh"), IMAGES),
    "gelu_tanh": (partial(F.gelu, approximate="tanh"), both("gelu"), IMAGES),
    **{
        name: (getattr(F, name), both(name), IMAGES)
        for name in "gelu silu mish sigmoid tanh hardswish hardsigmoid elu softplus leaky_relu".split()
    },
    "silu_": (lambda x: F.silu(x.clone(), inplace=True), ("silu_",), IMAGES),
    "mish_": (lambda x: F.mish(x.clone(), inplace=True), ("mish_",), IMAGES),
    **{
        f"{mode} {axes}": (partial(F.interpolate, scale_factor=1.5, mode=mode), both(f"{name}{axes}d"), shape)
        for axes, shape, linear in ((1, (2, 6, 11), "linear"), (2, IMAGES, "bilinear"), (3, VOLUMES, "trilinear"))
        for mode, name in (
            ("nearest", "upsample_nearest"),
            ("nearest-exact", "_upsample_nearest_exact"),
            (linear, f"upsample_{linear}"),
        )
    },
}  # fmt: skip
TESTED_APART = {"mm.out", "bmm.out", "addmm.out", "dropout", "dropout_"}


def evaluate(function, inputs, dtype, forward=nullcontext, backward=nullcontext):
    leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
    with forward():
        first, *others = results if isinstance(results := function(*leaves), tuple) else [results]
    incoming = torch.randn(first.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(dtype)
    with backward():
        return [first.detach(), *others, *torch.autograd.grad(first, leaves, incoming)]


def check(name, dtype, layout="contiguous", forward=tw.enable, backward=tw.enable):
    function, operators, *shapes = CALLS[name]
    errors = []
    for _ in range(5):
        inputs = [torch.randn(shape).to(dtype) for shape in shapes]
        if layout != "contiguous":
            axis = 2 if shapes[0] == HEADS else -1
            inputs[0] = inputs[0].movedim(1, axis).contiguous().movedim(axis, 1)
        ours = evaluate(function, inputs, dtype, forward, backward)
        theirs, exact = evaluate(function, inputs, dtype), evaluate(function, inputs, torch.float64)
        # A composite's gradients lie as its last step happens to leave them, and no graph relies on that.
        laid_out = ours[:1] if SERVERS[operators[0]].is_composite else ours
        assert list(map(significant_strides, laid_out)) == list(map(significant_strides, theirs[: len(laid_out)]))
        for found, expected in zip(ours, theirs, strict=True):
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
            assert found.is_floating_point() or torch.equal(found, expected)
        errors.append([measure(*each) for each in zip(ours, theirs, exact, strict=True) if each[0].is_floating_point()])
    for number, of_result in enumerate(zip(*errors, strict=True)):
        assert averaged(of_result).failure is None, f"result {number}"


def test_every_served_operator_is_tested():
    assert {name for _, names, *_ in CALLS.values() for name in names} | TESTED_APART == set(SERVERS)


@pytest.mark.parametrize("name", CALLS)
def test_the_operators_are_served(name):
    function, operators, *shapes = CALLS[name]
    with tw.enable() as enabled:
        evaluate(function, [torch.randn(shape) for shape in shapes], torch.float32)
    assert set(operators) <= set(enabled.report().served), enabled.report()
    assert not enabled.report().handed_back


@pytest.mark.parametrize("layout", ["contiguous", "channels-last"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_values_and_strides(name, dtype, layout):
    check(name, torch.float32 if name == "avg_pool3d" and dtype.itemsize == 2 else dtype, layout)


@pytest.mark.parametrize("ours", ["forward", "backward"])
@pytest.mark.parametrize("name", [name for name in CALLS if "norm" in name or CALLS[name][2] == HEADS] + ["max_pool2d"])
def test_one_pass_may_be_pytorchs(name, ours):
    check(name, torch.float32, **{"forward": nullcontext, "backward": nullcontext, ours: tw.enable})


@pytest.mark.parametrize("name", ["layer_norm", "group_norm", "batch_norm", "rms_norm"])
def test_float32_parameters_beside_a_16_bit_input(name):
    function, _, *shapes = CALLS[name]
    inputs = [torch.randn(shape).bfloat16().float() for shape in shapes]

    def mixed(x, *parameters):
        result = function(x.bfloat16(), *parameters)
        return (result[0] if isinstance(result, tuple) else result).float()

    with tw.enable() as enabled:
        ours = evaluate(mixed, inputs, torch.float32)
    assert enabled.report().served and not enabled.report().handed_back
    theirs, exact = evaluate(mixed, inputs, torch.float32), evaluate(function, inputs, torch.float64)
    for found, expected, true in zip(
        ours[:1] + ours[-2:], theirs[:1] + theirs[-2:], exact[:1] + exact[-2:], strict=True
    ):
        assert_as_accurate(found.bfloat16(), expected.bfloat16(), true)


@pytest.mark.parametrize("name", ["mm", "bmm", "addmm"])
def test_out_is_written_and_its_version_rises_once(name):
    shapes = {"mm": [(9, 20), (20, 7)], "bmm": [(2, 9, 20), (2, 20, 7)], "addmm": [(7,), (9, 20), (20, 7)]}[name]
    function, inputs = getattr(torch, name), [torch.randint(5, shape).float() for shape in shapes]
    out = torch.empty_like(expected := function(*inputs))
    with tw.enable() as enabled:
        assert function(*inputs, out=out) is out
        resized = function(*inputs, out=torch.empty(0))
    assert torch.equal(out, expected) and torch.equal(resized, expected) and out._version == 1
    assert enabled.report().served == {f"{name}.out": 1}


def test_an_out_that_is_also_the_bias():
    total, a = torch.ones(9, 9), torch.randint(5, (9, 9)).float()
    with tw.enable():
        torch.addmm(total, a, a, out=total)
    assert torch.equal(total, 1 + a @ a)


@pytest.mark.parametrize("inplace", [False, True])
def test_dropout(inplace):
    x = torch.ones(200, 300, requires_grad=True)
    with tw.enable() as enabled:
        y = F.dropout(given := x * 1, 0.25, inplace=inplace)
        assert F.dropout(x, 0.25, training=False) is x
    y.sum().backward()
    assert (y is given) == inplace and torch.equal(x.grad, y)
    assert y.unique().tolist() == pytest.approx([0, 4 / 3]) and y.mean().item() == pytest.approx(1, abs=0.01)
    assert list(enabled.report().served.values()) == [1] and not enabled.report().handed_back


def test_the_logits_may_be_overwritten_before_backward():
    x = torch.randn(40, 6, requires_grad=True)
    with tw.enable():
        loss = classified(logits := x * 1)
        logits.detach().zero_()
    torch.testing.assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(classified(x), x))


def test_versions_stay_as_pytorch_leaves_them():
    def versions():
        norm, x = torch.nn.BatchNorm2d(6), torch.randn(IMAGES)
        return F.silu(norm(x), inplace=True)._version, x._version, norm.running_mean._version

    expected = versions()
    with tw.enable():
        assert versions() == expected


ones = torch.ones
MISTAKES = {
    "inner sizes": lambda: ones(3, 4) @ ones(5, 6),
    "dtypes": lambda: ones(3, 4) @ ones(4, 6).double(),
    "bias": lambda: torch.addmm(ones(5), ones(3, 4), ones(4, 6)),
    "batches": lambda: torch.bmm(ones(2, 3, 4), ones(3, 4, 6)),
    "channels": lambda: F.conv2d(ones(IMAGES), ones(4, 5, 3, 3)),
    "kernel": lambda: F.conv2d(ones(IMAGES), ones(4, 6, 9, 9)),
    "id": lambda: F.embedding(torch.tensor([5]), ones(5, 4)),
    "label": lambda: F.cross_entropy(ones(2, 3), torch.tensor([0, 3])),
    "axis": lambda: F.softmax(ones(2, 3), 2),
    "norm": lambda: F.layer_norm(ones(2, 3), (4,)),
    "keys": lambda: F.scaled_dot_product_attention(ones(HEADS), ones(2, 4, 21, 7), ones(HEADS), dropout_p=0.5),
    "window": lambda: F.max_pool2d(ones(IMAGES), 11),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_errors_are_pytorchs(name):
    with pytest.raises((RuntimeError, IndexError)) as expected:
        MISTAKES[name]()
    with tw.enable(), pytest.raises(expected.type) as found:
        MISTAKES[name]()
    assert (found.type, str(found.value)) == (expected.type, str(expected.value))
