"""Elementwise operators. Each is a formula from a tuple of input tiles to a tuple of output tiles."""

import triton
import triton.language as tl

from tilewright.compiler.frontend import Kernel
from tilewright.kernels.shared.activations import NO_ACTIVATION, Activation
from tilewright.kernels.shared.strided import count_tiles, load_tile, locate, map_geometry, map_tile
from tilewright.kernels.tiling.sizes import index_type
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec


@triton.jit
def map_kernel(
    starts,
    size,
    layout,
    parameter: tl.float64,
    second_parameter: tl.float64,
    TAKES_BOTH: tl.constexpr,
    FORMULA: tl.constexpr,
    VALUE: tl.constexpr,
    BACKWARD: tl.constexpr,
    CURVATURE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
):
    """`starts` points to the outputs and then the inputs. A program takes `STEPS` tiles, one after the other."""
    dtype: tl.constexpr = tl.float64 if starts[0].dtype.element_ty == tl.float64 else tl.float32
    p = tl.full((), parameter, dtype)
    if TAKES_BOTH:
        p = (p, tl.full((), second_parameter, dtype))
    first = tl.program_id(0).to(INDEX) * STEPS
    for step in range(tl.minimum(STEPS, count_tiles(size, layout, INDEX, BLOCK_ROWS, BLOCK_COLUMNS) - first)):
        ptrs, masks = locate(starts, size, layout, first + step, BLOCK_ROWS, BLOCK_COLUMNS)
        inputs = ()
        for i in tl.static_range(OUTPUTS, len(starts)):
            inputs += (load_tile(ptrs[i], masks[i], dtype),)
        results = FORMULA(inputs, p, VALUE, BACKWARD, CURVATURE)
        for i in tl.static_range(OUTPUTS):
            tl.store(ptrs[i], results[i], masks[i])


@triton.jit
def _sum_from(inputs, FIRST: tl.constexpr):
    total = inputs[FIRST]
    for i in tl.static_range(FIRST + 1, len(inputs)):
        total += inputs[i]
    return total


@triton.jit
def activated(inputs, p, VALUE: tl.constexpr, BACKWARD: tl.constexpr, CURVATURE: tl.constexpr):
    """The inputs are the terms of the activation's argument."""
    total = _sum_from(inputs, 0)
    if VALUE is not None:
        total = VALUE(total, p)
    return (total,)


@triton.jit
def activated_backward(inputs, p, VALUE: tl.constexpr, BACKWARD: tl.constexpr, CURVATURE: tl.constexpr):
    """The inputs are the gradient and the terms of `saved`."""
    return (BACKWARD(inputs[0], _sum_from(inputs, 1), p),)


@triton.jit
def activated_double_backward(inputs, p, VALUE: tl.constexpr, BACKWARD: tl.constexpr, CURVATURE: tl.constexpr):
    """The inputs are the two gradients and the terms of `saved`."""
    return (inputs[0] * inputs[1] * CURVATURE(_sum_from(inputs, 2), p),)


@triton.jit
def gated(inputs, p, VALUE: tl.constexpr, BACKWARD: tl.constexpr, CURVATURE: tl.constexpr):
    gate, up = inputs
    return (VALUE(gate, p) * up,)


@triton.jit
def gated_backward(inputs, p, VALUE: tl.constexpr, BACKWARD: tl.constexpr, CURVATURE: tl.constexpr):
    grad, gate, up = inputs
    return BACKWARD(grad * up, gate, p), grad * VALUE(gate, p)


@triton.jit
def gated_double_backward(inputs, p, VALUE: tl.constexpr, BACKWARD: tl.constexpr, CURVATURE: tl.constexpr):
    """The gradients of `gated_backward`'s three inputs, from those of its two results."""
    of_gate, of_up, grad, gate, up = inputs
    return (
        BACKWARD(of_gate * up, gate, p) + of_up * VALUE(gate, p),
        of_gate * grad * up * CURVATURE(gate, p) + BACKWARD(of_up * grad, gate, p),
        BACKWARD(of_gate * grad, gate, p),
    )


def map_into(
    plan: Plan,
    outputs: tuple[Spec, ...],
    formula: Kernel,
    inputs: tuple[Spec, ...],
    activation: Activation = NO_ACTIVATION,
    parameter: float = 0.0,
    second_parameter: float | None = None,
) -> None:
    """Fill outputs of one shape with `formula` of the inputs, which broadcast to it. Two parameters make a pair."""
    first, tensors = outputs[0], outputs + inputs
    geometry = map_geometry(*tensors)
    tile = map_tile(plan.target, geometry.columns, geometry.is_single_row, geometry.transposes, first.itemsize)
    plan.launch(
        map_kernel,
        (tile.programs(geometry),),
        starts=tensors,
        size=geometry.columns,
        layout=geometry.layout,
        parameter=parameter,
        second_parameter=0.0 if second_parameter is None else second_parameter,
        TAKES_BOTH=second_parameter is not None,
        FORMULA=formula,
        VALUE=activation.value,
        BACKWARD=activation.backward,
        CURVATURE=activation.curvature,
        OUTPUTS=len(outputs),
        INDEX=index_type(*tensors) if geometry.layout else index_type(first),
        **tile.options(),
    )
