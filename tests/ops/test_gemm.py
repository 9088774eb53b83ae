import mmap
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.compare import DTYPES, TORCH_ACTIVATIONS, assert_compiles, assert_matches_torch
from tilewright import ops
from tilewright.kernels.dense.gemm import gemm
from tilewright.runtime.launch import launch, observing
from tilewright.runtime.settings import tiles_for
from tilewright.runtime.targets import Target


def matrix(rows, columns, transposed=False, **options):
    return torch.randn(columns, rows, **options).t() if transposed else torch.randn(rows, columns, **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transposed", [(False, False), (False, True), (True, False), (True, True)])
def test_matmul_in_each_transposition(device, dtype, transposed):
    a = matrix(131, 300, transposed[0], device=device, dtype=dtype)
    b = matrix(300, 77, transposed[1], device=device, dtype=dtype)
    assert_matches_torch(ops.matmul, torch.matmul, a, b)


@pytest.mark.usefixtures("every_vector_width")
def test_every_edge_of_the_microkernel():
    for m, n, k in torch.randint(2, 65, (60, 3)).tolist():
        assert_matches_torch(ops.matmul, torch.matmul, matrix(m, k), matrix(k, n))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((7,), (7,)),
        ((7,), (7, 3)),
        ((5, 7), (7,)),
        ((7,), (2, 7, 3)),
        ((2, 5, 7), (7,)),
        ((2, 5, 7), (7, 3)),
        ((5, 7), (2, 7, 3)),
        ((2, 1, 5, 7), (3, 7, 4)),
        ((4, 8), (8, 3)),
        ((1, 1), (1, 1)),
        ((5, 1), (1, 3)),
        ((0, 7), (7, 3)),
        ((5, 0), (0, 3)),
        ((0, 5, 7), (0, 7, 3)),
        ((2, 5, 0), (0,)),
    ],
)
def test_matmul_shapes(device, left, right):
    assert_matches_torch(ops.matmul, torch.matmul, torch.randn(left, device=device), torch.randn(right, device=device))


def test_operands_and_gradients_with_any_strides(device):
    a, b = torch.randn(8, 18, device=device)[::2, 1::3], torch.randn(1, 8, device=device).expand(6, 8)
    for strides in [(0, 0), (16, 2), (1, 4)]:
        grad = torch.randn(64, device=device).as_strided((4, 8), strides)
        assert_matches_torch(ops.matmul, torch.matmul, a, b, grad=grad)


def test_bmm_with_more_matrices_than_a_grid_axis_holds(device):
    a, b = torch.randn(2, 65536, 2, 2, device=device)
    assert_matches_torch(ops.bmm, torch.bmm, a, b)


def launches_of_product(a, b):
    """The kernels' names and constants, once the product is known to be right."""
    launches = []
    with tiles_for(Target("cpu", 1)), observing(lambda *launch: launches.append((launch[0].__name__, launch[3]))):
        assert_matches_torch(ops.bmm if a.dim() == 3 else ops.matmul, torch.matmul, a, b, backward=False)
    return launches


@pytest.mark.parametrize("batch", [(), (1,), (2,)], ids=str)
def test_a_wide_product_transposes_a_lone_matrix_first(batch):
    launches = launches_of_product(torch.randn(*batch, 19, 67).mT, torch.randn(*batch, 19, 1030))
    assert [name for name, _ in launches] == ["transpose_kernel"] * (batch != (2,)) + ["gemm_kernel"]


@pytest.mark.parametrize(
    ("left", "right", "tile"),
    [((3, 32, 31), (3, 31, 17), (32, 32)), ((1, 1100), (1100, 37), (16, 1024)), ((2, 2050), (2050, 37), (16, 1024))],
)
def test_tiles_of_small_batches_and_of_few_rows(left, right, tile):
    for b in (torch.randn(right), torch.randn(right).mT.contiguous().mT):
        [(_, constants)] = launches_of_product(torch.randn(left), b)
        assert (constants["BLOCK_M"], constants["BLOCK_K"]) == tile


def test_offsets_beyond_32_bits():
    memory = mmap.mmap(-1, (2**31 + 16) * 2, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    a = torch.frombuffer(memory, dtype=torch.bfloat16).as_strided((3, 16), (2**30, 1))
    a.copy_(torch.arange(48).view(3, 16))
    assert torch.equal(ops.matmul(a, torch.eye(16, dtype=a.dtype)), a)
    assert torch.equal(ops.matmul(torch.eye(3, dtype=a.dtype), a), a)


def test_float32_is_not_rounded_to_tf32(device):
    a = torch.full((64, 64), 1024.5, device=device)
    assert torch.equal(ops.matmul(a, torch.eye(64, device=device)), a)


def test_nan_and_infinity_spread_as_in_torch(device):
    a, b = matrix(9, 20, device=device), matrix(20, 11, device=device)
    a[2, 3], a[5, 19], b[7, 10] = torch.nan, torch.inf, -torch.inf
    assert_matches_torch(ops.matmul, torch.matmul, a, b)


@pytest.mark.parametrize("bias_shape", [(), (9,), (1, 9), (5, 1), (5, 9)])
@pytest.mark.parametrize("scales", [{}, {"alpha": 0.3, "beta": -2}])
def test_addmm(device, bias_shape, scales):
    inputs = (torch.randn(shape, device=device, dtype=torch.float64) for shape in (bias_shape, (5, 7), (7, 9)))
    assert_matches_torch(partial(ops.addmm, **scales), partial(torch.addmm, **scales), *inputs)


def test_addmm_ignores_what_is_scaled_by_zero(device):
    nan, eye = torch.full((3, 3), torch.nan, device=device), torch.eye(3, device=device)
    assert torch.equal(ops.addmm(nan, eye, eye, beta=0), eye)
    assert torch.equal(ops.addmm(eye, nan, eye, alpha=0), eye)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("activation", TORCH_ACTIVATIONS)
def test_linear_with_activation(device, dtype, activation):
    inputs = (torch.randn(shape, device=device, dtype=dtype) for shape in ((3, 11, 20), (37, 20), (37,)))
    reference = TORCH_ACTIVATIONS[activation]
    assert_matches_torch(partial(ops.linear, activation=activation), lambda *x: reference(F.linear(*x)), *inputs)


@pytest.mark.parametrize(
    "shapes",
    [
        ((8,), (3, 8), (3,)),
        ((4, 8), (8,)),
        ((2, 4, 8), (3, 8), (1, 3)),
        ((2, 4, 8), (3, 8), (4, 3)),
        ((0, 8), (3, 8), (3,)),
        ((4, 0), (3, 0), (3,)),
    ],
)
def test_linear_shapes(device, shapes):
    assert_matches_torch(ops.linear, F.linear, *(torch.randn(shape, device=device) for shape in shapes))


@pytest.mark.parametrize("splits", [2, 7])
def test_split_reduction_with_an_epilogue(device, splits):
    inputs = [torch.randn(shape, device=device) for shape in ((20, 1100), (10, 1100), (10,))]
    with gemm.pinned(splits=splits):
        assert_matches_torch(partial(ops.linear, activation="silu"), lambda *x: F.silu(F.linear(*x)), *inputs)
        assert_matches_torch(ops.bmm, torch.bmm, inputs[0].view(2, 10, 1100), inputs[0].view(2, 1100, 10))


@pytest.mark.parametrize("activation", TORCH_ACTIVATIONS)
def test_linear_has_first_and_second_derivatives(device, activation):
    inputs = [torch.randn(shape, device=device, dtype=torch.float64).requires_grad_() for shape in ((3, 4), (2, 4), 2)]
    assert torch.autograd.gradcheck(partial(ops.linear, activation=activation), inputs)
    assert torch.autograd.gradgradcheck(partial(ops.linear, activation=activation), inputs)


def test_autocast_leaves_the_weight_gradient_unrounded(device):
    x = torch.ones(257, 8, device=device, dtype=torch.bfloat16)
    weight = torch.randn(3, 8, device=device, requires_grad=True)
    with torch.autocast(device.type, torch.bfloat16):
        out = ops.linear(x, weight)
        assert ops.matmul(weight, weight.t()).dtype == torch.bfloat16
        assert ops.matmul(weight.double(), weight.t().double()).dtype == torch.float64
    out.sum().backward()
    assert out.dtype == torch.bfloat16
    assert torch.equal(weight.grad, torch.full_like(weight, 257))


def test_result_may_be_changed_in_place(device):
    inputs = (torch.randn(shape, device=device) for shape in ((2, 4, 8), (3, 8), (3,)))
    assert_matches_torch(lambda *x: ops.linear(*x).mul_(2), lambda *x: F.linear(*x).mul_(2), *inputs)


@pytest.mark.parametrize("shape", [(4, 4), (2, 4, 4)])
@pytest.mark.parametrize("function", [ops.matmul, ops.linear])
def test_hook_on_the_result_survives_a_change_in_place(device, function, shape):
    x, seen = torch.randn(shape, device=device, requires_grad=True), []
    out = function(x, torch.eye(4, device=device))
    out.register_hook(seen.append)
    out.mul_(3).sum().backward()
    assert [grad.unique().tolist() for grad in seen] == [[3]]


def test_changing_a_saved_activation_is_noticed(device):
    x = torch.randn(2, 4, 4, device=device, requires_grad=True)
    out = ops.linear(x, x[0], activation="tanh").mul_(2)
    with pytest.raises(RuntimeError, match="modified"):
        out.sum().backward()


def test_sizes_just_below_two_to_the_31():
    launches = []
    ones = torch.ones(1).expand(2**31 - 1)
    with observing(lambda kernel, grid, args, constants: launches.append((kernel, args, constants)), execute=False):
        with gemm.pinned(splits=2**20):
            ops.matmul(ones, ones)
    # The first program alone: its share of the steps depends on a division that must not wrap.
    kernel, args, constants = launches[0]
    launch(kernel, (1,), *args, **constants)
    assert constants["out_ptr"].flatten()[0] == 2**11


def test_out_argument(device):
    a, out = matrix(4, 4, device=device), torch.empty(0, device=device)
    assert ops.matmul(a, a, out=out) is out
    torch.testing.assert_close(out, a @ a)
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        ops.matmul(a, a, out=torch.zeros_like(a, requires_grad=True) * 1)
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        ops.matmul(a.requires_grad_(), a, out=out)


@pytest.mark.parametrize(("activation", "keep"), [(None, False), ("relu", False), ("gelu", True), ("gelu", False)])
def test_opcheck(device, activation, keep):
    a, b, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in ((5, 7), (7, 3), (3,)))
    torch.library.opcheck(torch.ops.tilewright.gemm, (a, b, bias, None, 1.0, 1.0, activation, keep, None))


def test_compiles(device):
    x, weight, bias = (torch.randn(shape, device=device) for shape in ((2, 5, 7), (3, 7), (3,)))
    assert_compiles(partial(ops.linear, activation="gelu"), x, weight, bias, backend="inductor")
    assert_compiles(lambda x: ops.matmul(x.mT, x) + ops.bmm(x.mT, x), x)
    assert_compiles(lambda bias, x, weight: ops.addmm(bias, x[0], weight.t(), alpha=0.5), bias, x, weight)


def test_other_transforms_are_right_or_refused(device):
    x, weight = matrix(4, 8, device=device), matrix(3, 8, device=device)
    torch.testing.assert_close(torch.vmap(lambda row: ops.linear(row, weight))(x), F.linear(x, weight))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: ops.linear(x, weight), (x,), (x,))
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda x: ops.linear(x, weight).sum())(x)


@pytest.mark.parametrize(
    ("name", "shapes", "message"),
    [
        ("matmul", [(2, 3), (4, 5)], "2x3 and 4x5"),
        ("matmul", [(), (4, 5)], "at least 1D"),
        ("matmul", [(2, 3, 4), (3, 4, 5)], "broadcast|match"),
        ("bmm", [(2, 3, 4), (3, 4, 5)], "one batch size"),
        ("addmm", [(4,), (2, 3), (3, 5)], "bias of shape"),
        ("addmm", [(1, 2, 5), (2, 3), (3, 5)], "bias of shape"),
        ("addmm", [(5,), (3,), (3, 5)], "must be matrices"),
        ("linear", [(2, 3), (5, 4)], "cannot be multiplied"),
    ],
)
def test_bad_shapes_raise_as_in_torch(name, shapes, message):
    inputs = [torch.randn(shape) for shape in shapes]
    with pytest.raises(RuntimeError):
        getattr(torch, name, F.linear)(*inputs)
    with pytest.raises(RuntimeError, match=message):
        getattr(ops, name)(*inputs)


def test_bad_types_are_named():
    x = torch.randn(2, 2)
    with pytest.raises(RuntimeError, match="same dtype"):
        ops.matmul(x, x.double())
    with pytest.raises(NotImplementedError, match="int64"):
        ops.matmul(x.long(), x.long())
    with pytest.raises(RuntimeError, match="same device"):
        ops.matmul(x, x.to("meta"))
    with pytest.raises(TypeError, match="must be a Tensor"):
        ops.matmul(x, None)
    with pytest.raises(ValueError, match="unknown activation 'swish'"):
        ops.linear(x, x, activation="swish")
