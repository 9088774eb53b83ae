"""The one way in which operator tests compare with PyTorch."""

from contextlib import contextmanager

import torch
import torch.nn.functional as F

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
TORCH_ACTIVATIONS = {
    None: lambda x: x,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    **{name: getattr(F, name) for name in ("relu", "relu6", "leaky_relu", "gelu", "silu", "sigmoid", "tanh")},
}


@contextmanager
def nan_in_empty_tensors():
    """An element that a kernel forgets to write then fails the comparison."""
    was_on = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on)


def assert_as_accurate(ours, theirs, exact, what="result"):
    """Our error against float64 is at most twice PyTorch's, plus one last place of the largest value.

    float64 has nothing more exact to compare with, and must agree to 12 digits.
    """
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), what
    finite = exact.to(ours.dtype).isfinite()
    torch.testing.assert_close(
        ours[~finite], exact.to(ours.dtype)[~finite], equal_nan=True, msg=lambda text: f"{what}: {text}"
    )
    if finite.any():
        exact = exact[finite]
        our_error = (ours[finite].double() - exact).abs().max().item()
        their_error = (theirs[finite].double() - exact).abs().nan_to_num(0, 0).max().item()
        last_place = 1e-12 if ours.dtype == torch.float64 else torch.finfo(ours.dtype).eps
        allowed = 2 * their_error + last_place * max(exact.abs().max().item(), torch.finfo(ours.dtype).tiny)
        assert our_error <= allowed, f"{what}: our error is {our_error:.3g}, and PyTorch's {their_error:.3g}"


def _is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _run(function, inputs, grad, backward):
    leaves = [x.detach().requires_grad_(backward) if _is_float(x) else x for x in inputs]
    output = function(*leaves)
    if not backward:
        return [output]
    return [output.detach(), *torch.autograd.grad(output, [x for x in leaves if _is_float(x)], grad.to(output.dtype))]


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
    exact = _run(theirs, [x.double() if _is_float(x) else x for x in inputs], grad, backward)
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
