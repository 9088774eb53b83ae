"""The one way in which operator tests compare with PyTorch."""

import torch
import torch.nn.functional as F

from tilewright.cases.case import is_float
from tilewright.cases.families.elementwise import quick_gelu
from tilewright.kernels.shared.activations import ACTIVATIONS
from tilewright.recipes.devices import nan_in_empty_tensors
from tilewright.verify.accuracy import measure

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
TORCH_ACTIVATIONS = {
    None: lambda x: x,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": quick_gelu,
    **{name: getattr(F, name) for name in ACTIVATIONS if name not in ("gelu_tanh", "quick_gelu")},
}


def assert_as_accurate(ours, theirs, exact, what="result"):
    failure = measure(ours, theirs, exact).failure
    assert failure is None, f"{what}: {failure}"


def significant_strides(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()]


def _run(function, inputs, grad, backward):
    leaves = [x.detach().requires_grad_(backward) if is_float(x) else x for x in inputs]
    output = function(*leaves)
    if not backward:
        return [output]
    return [output.detach(), *torch.autograd.grad(output, [x for x in leaves if is_float(x)], grad.to(output.dtype))]


def assert_matches_torch(ours, theirs, *inputs, grad=None, backward=True):
    """Compare the result and the gradient of every float input, and see that nothing passed in was overwritten."""
    if grad is None:
        grad = torch.randn_like(_run(theirs, inputs, None, False)[0])
    given = [x for x in (*inputs, grad) if isinstance(x, torch.Tensor)]
    before = [x.clone() for x in given]
    with nan_in_empty_tensors():
        found = _run(ours, inputs, grad, backward)
    torch.testing.assert_close(given, before, rtol=0, atol=0, equal_nan=True)
    expected = _run(theirs, inputs, grad, backward)
    exact = _run(theirs, [x.double() if is_float(x) else x for x in inputs], grad, backward)
    for number, results in enumerate(zip(found, expected, exact, strict=True)):
        assert_as_accurate(*results, f"gradient {number}" if number else "result")


def assert_compiles(function, *inputs, backend="aot_eager"):
    """With one graph and dynamic shapes, compiled equals eager in values and strides, forward and backward."""
    torch.compiler.reset()
    grad = torch.randn_like(function(*inputs))
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    found, expected = _run(compiled, inputs, grad, True), _run(function, inputs, grad, True)
    torch.testing.assert_close(found, expected)
    assert found[0].stride() == expected[0].stride()
