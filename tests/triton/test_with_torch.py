"""Inductor's Triton kernels on the CPU, and a user's own under `torch.compile`."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

from tests.compare import assert_matches_torch
from tilewright.cases import gpu_style

pytestmark = [pytest.mark.usefixtures("enabled"), pytest.mark.slow]
FUNCTIONS = {
    "norm and gelu": lambda x, y: F.gelu(F.layer_norm(x, [50], y[0], y[1]), approximate="tanh"),
    "softmax": lambda x, y: (x * y).softmax(0).cumsum(1),
    "libdevice": lambda x, y: x.abs().add(1).pow(y).log1p() + x.erf() * y.expm1() + x.atan2(y),
    "indices": lambda x, y: torch.cat([x.T[torch.arange(50).flip(0)], y.T.roll(3, 1)], 1).amax(1),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_inductors_triton_backend(name):
    torch.compiler.reset()
    compiled = torch.compile(FUNCTIONS[name], options={"cpu_backend": "triton"})
    x, y = torch.randn(2, 37, 50)
    _, (source,) = run_and_get_code(compiled, x, y)
    assert "@triton.jit" in source and "cpp_fused" not in source
    assert_matches_torch(compiled, FUNCTIONS[name], x, y)


def test_a_users_kernel_inside_a_compiled_graph():
    compiled = torch.compile(lambda x, y: gpu_style.add(x.sin(), y) * 2, fullgraph=True)
    x, y = torch.randn(2, 3000)
    torch.testing.assert_close(compiled(x, y), (x.sin() + y) * 2)
