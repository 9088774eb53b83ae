"""The table of activations, shared by the elementwise operators and the epilogues of GEMM and conv."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.compiler.frontend import Kernel
from tilewright.kernels.dense.elementwise import formulas as f


class Activation(NamedTuple):
    """`saves_result` says that backward reads the result and not the input. `parameter` is the default one."""

    value: Kernel
    backward: Kernel
    curvature: Kernel | None = None
    saves_result: bool = False
    parameter: float = 0.0


ACTIVATIONS = {
    "relu": Activation(f.relu, f.relu_backward, saves_result=True),
    # A result that was rounded up to 6 would lose its gradient.
    "relu6": Activation(f.relu6, f.relu6_backward),
    "leaky_relu": Activation(f.leaky_relu, f.leaky_relu_backward, parameter=0.01),
    "gelu": Activation(f.gelu, f.gelu_backward, f.gelu_curvature),
    "gelu_tanh": Activation(f.gelu_tanh, f.gelu_tanh_backward, f.gelu_tanh_curvature),
    "silu": Activation(f.silu, f.silu_backward, f.silu_curvature),
    "sigmoid": Activation(f.sigmoid, f.sigmoid_backward, f.sigmoid_curvature, saves_result=True),
    "tanh": Activation(f.tanh, f.tanh_backward, f.tanh_curvature, saves_result=True),
}
NO_ACTIVATION = Activation(value=None, backward=None)
# The names of those whose backward reads the input.
READ_THEIR_INPUT = tuple(name for name, activation in ACTIVATIONS.items() if not activation.saves_result)
