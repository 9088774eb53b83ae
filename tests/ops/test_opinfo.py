"""The samples with which PyTorch tests its own operators, given to ours."""

import warnings
from functools import cache

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map

import tilewright as tw
from tests.compare import assert_as_accurate, significant_strides
from tilewright.cases.case import is_float
from tilewright.serving.registry import SMALLEST

NAMES = [
    *("scaled_dot_product_attention", "dropout", "instance_norm"),
    *("hardswish", "hardsigmoid", "mish", "elu", "softplus"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("max_pool1d", "max_pool2d", "max_pool3d", "avg_pool1d", "avg_pool2d", "avg_pool3d"),
    *(f"interpolate.{mode}" for mode in ("nearest", "nearest-exact", "linear", "bilinear", "trilinear")),
]
# Max pooling has thousands of samples, and many need kernels of their own. `--sample` takes so many.
MOST_SAMPLES = 8


@cache
def infos():
    # Importing these seeds the generators, freezes torch's global flags and sets filters for warnings.
    with warnings.catch_warnings(), torch.random.fork_rng([]), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends, "disable_global_flags", lambda: None)
        from torch.testing._internal.common_methods_invocations import op_db
    return {info.full_name.removeprefix("nn.functional."): info for info in op_db}


def functions(name):
    name = name.partition(".")[0]
    return getattr(tw.ops, name), getattr(torch.nn.functional, name)


def results(function, sample):
    """The outputs, the gradients, and the arguments that may have been updated."""

    def copy(x):
        return x.detach().clone().requires_grad_(x.requires_grad) if is_float(x) else x

    arguments = tree_map(copy, (sample.input, sample.args, sample.kwargs))
    outputs = tree_leaves(function(arguments[0], *arguments[1], **arguments[2]))
    tensors = [x for x in tree_leaves(arguments) if is_float(x)]
    incoming = torch.randn(outputs[0].shape, generator=torch.Generator().manual_seed(0)).to(outputs[0])
    grads = torch.autograd.grad(outputs[0], [x for x in tensors if x.requires_grad], incoming, materialize_grads=True)
    return [*outputs, *grads, *(x for x in tensors if not x.requires_grad)]


def draws_at_random(name, sample):
    if name == "dropout":
        return sample.kwargs.get("training", True) and 0 < sample.kwargs.get("p", 0.5) < 1
    return sample.kwargs.get("dropout_p", 0) > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_samples(name, device, request):
    ours, theirs = functions(name)
    samples = list(infos()[name].sample_inputs(device, torch.float64, requires_grad=True))
    if request.config.getoption("sample"):
        samples = [samples[number] for number in torch.randperm(len(samples))[:MOST_SAMPLES]]
    assert samples
    for sample in samples:
        found, expected = (results(function, sample) for function in (ours, theirs))
        assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in expected], sample.summary()
        if draws_at_random(name, sample):
            assert all(x.isfinite().all() for x in found[:2])
            continue
        # Where a softmax is saturated, every flash kernel's gradients cancel, and PyTorch's other way does not.
        with sdpa_kernel(SDPBackend.MATH):
            exact = results(theirs, sample)
        for one, other, true in zip(found, expected, exact, strict=True):
            if is_float(one):
                assert_as_accurate(one, other, true, sample.summary())
            else:
                assert torch.equal(one, other), sample.summary()


SERVED = [
    *NAMES,
    *("mm", "bmm", "addmm", "linear", "matmul", "softmax", "log_softmax", "cross_entropy", "embedding"),
    *("layer_norm", "rms_norm", "group_norm", "batch_norm", "adaptive_avg_pool2d"),
    *("relu", "relu6", "leaky_relu", "gelu", "silu", "sigmoid", "tanh"),
]


@pytest.mark.slow
@pytest.mark.parametrize("name", SERVED)
def test_samples_with_enable_on(name, request, monkeypatch):
    for kind in SMALLEST:
        monkeypatch.setitem(SMALLEST, kind, 0)
    info = infos()[name]
    samples = list(info.sample_inputs("cpu", torch.float64, requires_grad=True))
    if request.config.getoption("sample"):
        samples = [samples[number] for number in torch.randperm(len(samples))[:MOST_SAMPLES]]
    for sample in samples:
        with tw.enable():
            found = results(info.op, sample)
        expected = results(info.op, sample)
        assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in expected], sample.summary()
        assert significant_strides(found[0]) == significant_strides(expected[0]), sample.summary()
        if not draws_at_random(name, sample):
            torch.testing.assert_close(found, expected, equal_nan=True, msg=f"{sample.summary()}: {{}}".format)
    for error in info.error_inputs("cpu") if info.error_inputs_func else ():
        sample = error.sample_input
        with tw.enable(), pytest.raises(error.error_type, match=error.error_regex):
            info.op(sample.input, *sample.args, **sample.kwargs)


@pytest.mark.slow
def test_errors(device):
    cases = [
        (name, each) for name in NAMES if infos()[name].error_inputs_func for each in infos()[name].error_inputs(device)
    ]
    assert len(cases) > 50
    for name, error in cases:
        sample = error.sample_input
        with pytest.raises(error.error_type):
            functions(name)[0](sample.input, *sample.args, **sample.kwargs)
            pytest.fail(f"{name} took {sample.summary()}")
