"""The skeleton under the activations: layouts, broadcasting, tiles and `sum_to_shape`."""

import math
import mmap
import random

import pytest
import torch
import torch.nn.functional as F

from tests.compare import DTYPES, assert_as_accurate, assert_compiles, assert_matches_torch
from tilewright.ops.activations import bias_act, relu, silu, swiglu
from tilewright.ops.broadcasting import empty_result
from tilewright.ops.elementwise import sum_to_shape
from tilewright.runtime import launch
from tilewright.runtime.plan import FakePlan
from tilewright.runtime.settings import tiles_for
from tilewright.runtime.targets import GPU_TARGETS


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def scrambled(shape, chance, device="cpu"):
    """A tensor of this shape with its dimensions in any order, some of them gapped or expanded."""
    order = chance.sample(range(len(shape)), len(shape))
    steps = [chance.choice([0, 1, 1, 1, 1, 2]) for _ in shape]
    x = torch.randn([shape[dim] * step or 1 for dim, step in zip(order, steps, strict=True)], device=device)
    x = x[tuple(slice(None, None, step or 1) for step in steps)]
    return x.permute([order.index(dim) for dim in range(len(shape))]).expand(shape)


def assert_sums(x, shape):
    assert_matches_torch(lambda x: sum_to_shape(x, shape), lambda x: x.sum_to_size(shape), x)


LAYOUTS = {
    "transposed": lambda x: x.transpose(0, 3),
    "channels_last": channels_last,
    "gapped": lambda x: x[..., ::2],
    "cropped": lambda x: x[1:, 1:, 1:, 1:],
    "expanded": lambda x: x[:, :1].expand(x.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_input_layouts(layout, device):
    x = LAYOUTS[layout](torch.randn(3, 9, 5, 11, device=device))
    assert_matches_torch(silu, F.silu, x, grad=torch.randn(x.shape, device=device))
    assert silu(x).stride() == F.silu(x).stride()


@pytest.mark.parametrize("strides", [(0, 0), (16, 2), (1, 4), (1, 0)], ids=str)
def test_gradient_layouts(strides, device):
    grad = torch.randn(64, device=device).as_strided((4, 8), strides)
    assert_matches_torch(silu, F.silu, torch.randn(4, 8, device=device), grad=grad)


@pytest.mark.parametrize(
    "shapes",
    [
        ((70, 300), (300,)),
        ((70, 3), (70, 1)),
        ((2, 1100), ()),
        ((5, 1), (1, 7)),
        ((7,), (3, 1, 7)),
        ((2, 5, 6, 7), (5, 1, 1)),
        ((2, 1, 3, 1, 4), (3, 1, 2, 1)),
        ((0, 4), (4,)),
    ],
    ids=str,
)
def test_broadcasting(shapes, device):
    gate, up = (torch.randn(shape, device=device) for shape in shapes)
    assert_matches_torch(swiglu, lambda gate, up: F.silu(gate) * up, gate, up)


def test_results_have_torchs_strides():
    chance = random.Random(0)
    for _ in range(2000):
        shape = [chance.choice([1, 2, 3, 4]) for _ in range(chance.randint(0, 5))]
        x = scrambled(shape, chance)
        y = scrambled([chance.choice([1, size, size]) for size in shape[chance.choice([0, 0, 1]) :]], chance)
        assert empty_result(FakePlan(x), [x]).stride() == torch.relu(x).stride()
        assert empty_result(FakePlan(x), [x, y]).stride() == (x + y).stride()
        assert empty_result(FakePlan(x), [y, x]).stride() == (y + x).stride()


def test_scrambled_operands(device):
    chance = random.Random(1)
    for _ in range(8):
        shape = [chance.choice([1, 2, 9, 35]) for _ in range(3)]
        x, y = scrambled(shape, chance, device), scrambled(shape, chance, device)
        assert torch.equal(bias_act(x, y, None), x + y)
        assert_sums(x, [chance.choice([1, size]) for size in shape])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(64, 10), (9000, 16)], ids=str)
def test_column_sums(shape, dtype, device):
    assert_sums(torch.randn(shape, dtype=dtype, device=device), shape[1:])


@pytest.mark.parametrize(
    ("shape", "target"),
    [
        ((43264, 16), (16,)),
        ((4099, 10), (1, 10)),
        ((300, 3072), (3072,)),
        ((300, 700), (300, 1)),
        ((300, 700), ()),
        ((70, 16, 26, 26), (1, 16, 1, 1)),
        ((50, 6, 2, 2), (6, 1, 1)),
        ((3, 20, 4, 30), (3, 1, 4, 1)),
        ((1, 5), (5,)),
        ((1, 1), ()),
        ((0, 5), (5,)),
        ((5, 0), (1, 0)),
    ],
    ids=str,
)
def test_sums(shape, target, device):
    x = torch.randn(shape, device=device)
    assert_sums(x, target)
    if x.ndim == 4:
        assert_sums(channels_last(x), target)


def test_sums_are_rounded_once(device):
    ones = torch.ones(4097, 2, dtype=torch.bfloat16, device=device)
    assert sum_to_shape(ones, (2,)).tolist() == [4096, 4096]
    assert sum_to_shape(ones, (2,), dtype=torch.float32).tolist() == [4097, 4097]


def test_sums_keep_nan_and_infinity_in_their_columns(device):
    x = torch.full((33, 3), -5.0, device=device)
    x[7, 1], x[32, 2] = math.nan, math.inf
    torch.testing.assert_close(sum_to_shape(x, (3,)).tolist(), [-165.0, math.nan, math.inf], equal_nan=True)


@launch.checked_mode(False)
def test_the_thread_count_does_not_change_a_sum():
    x, threads, sums = torch.randn(43264, 16), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            sums.append(sum_to_shape(x, (16,)))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*sums)


def test_the_sum_as_an_operator(device):
    x = torch.randn(4, 3, 5, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: sum_to_shape(x, (3, 1)) ** 2, x)
    torch.library.opcheck(torch.ops.tilewright.sum_to_shape, (x, [3, 1], None))
    assert_compiles(lambda x: sum_to_shape(x, x.shape[1:]), x)
    for shape in [(2, 5), (1, 4, 3, 5)]:
        with pytest.raises(RuntimeError, match="not expandable"):
            sum_to_shape(x, shape)


@pytest.mark.parametrize("target", GPU_TARGETS)
def test_gpu_tiles(target, device):
    def tensor(*shape):
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    with tiles_for(GPU_TARGETS[target]):
        assert_matches_torch(silu, F.silu, tensor(9000))
        assert_matches_torch(silu, F.silu, channels_last(tensor(2, 40, 9, 9)), grad=tensor(2, 40, 9, 9))
        for x, bias in [(tensor(4100, 16), tensor(16)), (tensor(9, 5, 20, 20), tensor(5, 1, 1))]:
            assert_matches_torch(lambda x, b: bias_act(x, b, "silu"), lambda x, b: F.silu(x + b), x, bias)


def test_offsets_beyond_32_bits():
    memory = mmap.mmap(-1, 2 * (2**31 + 16))
    x = torch.frombuffer(memory, dtype=torch.bfloat16).as_strided((3, 16), (2**30, 1))
    values = torch.randn(3, 16, dtype=torch.bfloat16)
    x.copy_(values)
    assert torch.equal(relu(x), F.relu(values))
    for shape in [(16,), (3, 1)]:
        assert_as_accurate(sum_to_shape(x, shape), values.sum_to_size(shape), values.double().sum_to_size(shape))


def test_new_sizes_share_compiled_kernels():
    before, bias = len(launch._compiled), torch.randn(24)
    for rows in range(1, 301):
        x = torch.randn(rows, 24)
        torch.testing.assert_close(sum_to_shape(bias_act(x, bias, "relu"), (24,)), F.relu(x + bias).sum(0))
    assert len(launch._compiled) - before <= 5
