import mmap
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.compare import DTYPES, assert_as_accurate, assert_compiles, assert_matches_torch
from tilewright.kernels.dense.softmax import softmax_tile
from tilewright.ops.softmax import log_softmax, softmax
from tilewright.runtime import launch
from tilewright.runtime.settings import tiles_for
from tilewright.runtime.targets import GPU_TARGETS

INF, NAN = float("inf"), float("nan")


@pytest.fixture(params=[(softmax, F.softmax), (log_softmax, F.log_softmax)], ids=["softmax", "log_softmax"])
def twins(request):
    return request.param


def check(twins, x, dim, grad=None, **options):
    ours, theirs = (partial(function, dim=dim, **options) for function in twins)
    assert_matches_torch(ours, theirs, x, grad=grad)
    assert ours(x).stride() == theirs(x).stride()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "dim"), [((37, 33), -1), ((3, 21, 5, 9), 1), ((2, 131073), 1)])
def test_matches_torch(twins, device, dtype, shape, dim):
    check(twins, 3 * torch.randn(shape, device=device, dtype=dtype), dim)


@pytest.mark.parametrize(
    ("shape", "dim"), [((), 0), ((), -1), ((1,), 0), ((5, 1), 1), ((1, 5), 0), ((0, 4), 1), ((4, 0), 1), ((700, 20), 0)]
)
def test_unusual_shapes(twins, device, shape, dim):
    check(twins, torch.randn(shape, device=device), dim)


@pytest.mark.parametrize("seed", range(8))
def test_random_layouts(twins, device, seed):
    rng = random.Random(seed)
    rank = rng.randint(2, 5)
    x = torch.randn([rng.choice([1, 3, 4, 18]) for _ in range(rank)], device=device)
    x = x[tuple(slice(None, None, rng.choice([1, 1, 2])) for _ in range(rank))].permute(rng.sample(range(rank), rank))
    check(twins, x, rng.randrange(-rank, rank))


@pytest.mark.parametrize("strides", [(0, 0), (16, 2), (1, 4)])
def test_gradient_of_any_layout(twins, device, strides):
    check(twins, torch.randn(4, 8, device=device), 1, grad=torch.randn(64, device=device).as_strided((4, 8), strides))


def test_expanded_and_channels_last_inputs(twins, device):
    check(twins, torch.randn(1, 9, device=device).expand(5, 9), 0)
    check(twins, torch.randn(2, 9, 4, 5, device=device).contiguous(memory_format=torch.channels_last), 1)


@pytest.mark.parametrize("columns", [8, 64], ids=["streamed", "whole"])
def test_infinities_and_nan(twins, device, columns):
    x = torch.randn(7, 33, device=device)
    x[0, :20], x[1], x[2, 30], x[3, 3], x[4, 9:] = -INF, -INF, INF, NAN, -INF
    x[5], x[6] = -500, x[6] + 1e4
    with softmax_tile.pinned(columns=columns):
        check(twins, x, 1)


@pytest.mark.parametrize("target", GPU_TARGETS)
def test_gpu_tiles(twins, device, target):
    with tiles_for(GPU_TARGETS[target]):
        for shape in (70, 33), (2, 20000), (2, 300, 40):
            check(twins, torch.randn(shape, device=device, dtype=torch.bfloat16), 1)


@pytest.mark.parametrize("target", GPU_TARGETS.values(), ids=GPU_TARGETS)
def test_gpu_tiles_fit_a_block(target):
    for length in 1, 1000, 16384, 131073:
        assert softmax_tile(target, length, 2, False, False).warps * target.warp_size <= 1024


def test_more_programs_than_a_second_grid_axis_holds(device):
    with softmax_tile.pinned(rows=1):
        check((softmax, F.softmax), torch.randn(70000, 3, device=device), 1)


@pytest.mark.parametrize("dim", [0, 1])
def test_offsets_past_32_bits(dim):
    x = torch.frombuffer(mmap.mmap(-1, 2**32 + 32, mmap.MAP_PRIVATE), dtype=torch.bfloat16).as_strided(
        (3, 16), (2**30, 1)
    )
    x.copy_(torch.randn(3, 16))
    check((softmax, F.softmax), x, dim)


def test_row_counts_share_a_few_variants():
    before = len(launch._compiled)
    for rows in range(1, 301):
        softmax(torch.randn(rows, 50), 1)
    assert len(launch._compiled) - before <= 2


@pytest.mark.parametrize(
    ("given", "wanted"), [(torch.bfloat16, torch.float32), (torch.float32, torch.float16), (torch.half, torch.double)]
)
def test_dtype_argument(twins, device, given, wanted):
    x = torch.randn(5, 33, device=device, dtype=given, requires_grad=True)
    grad = torch.randn(5, 33, device=device, dtype=wanted)
    results = [*(function(x, 1, dtype=wanted) for function in twins), twins[1](x.to(wanted).double(), 1)]
    assert_as_accurate(*results)
    narrowest = given if given.itemsize < wanted.itemsize else wanted
    ours, theirs, exact = (torch.autograd.grad(y, x, grad.to(y.dtype))[0] for y in results)
    assert_as_accurate(ours.to(narrowest), theirs.to(narrowest), exact.double())


def test_integers_with_a_float_dtype(twins, device):
    x = torch.arange(33, device=device)
    torch.testing.assert_close(*(function(x, 0, dtype=torch.float32) for function in twins))


@pytest.mark.parametrize("dtype", DTYPES)
def test_autocast(twins, device, dtype):
    x = torch.randn(5, 33, device=device, dtype=dtype)
    with torch.autocast(device.type, torch.bfloat16):
        assert twins[0](x, 1).dtype == twins[1](x, 1).dtype


@pytest.mark.parametrize("rank", range(5))
def test_implicit_dim(twins, device, rank):
    x = torch.randn((3,) * rank, device=device)
    with pytest.warns(UserWarning, match="Implicit dimension") as caught:
        torch.testing.assert_close(twins[0](x), twins[1](x))
    assert [warning.filename for warning in caught] == [__file__] * 2


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (torch.ones(2), {"dim": 1}),
        (torch.ones(0, 2), {"dim": -3}),
        (torch.ones(()), {"dim": 1}),
        (torch.ones(2), {"dim": 0.0}),
        (torch.ones(2, dtype=torch.int64), {"dim": 0}),
        (torch.ones(2), {"dim": 0, "dtype": torch.int32}),
    ],
)
def test_error_types(twins, x, options):
    with pytest.raises((RuntimeError, IndexError, TypeError)) as expected:
        twins[1](x, **options)
    with pytest.raises(expected.type):
        twins[0](x, **options)


def test_gradcheck(twins, device):
    x = torch.randn(3, 5, device=device, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(partial(twins[0], dim=1), x)


@pytest.mark.parametrize("log", [False, True])
def test_opcheck(device, log):
    x = torch.randn(9, 5, device=device).t()
    torch.library.opcheck(torch.ops.tilewright.softmax, (x.detach().requires_grad_(), 1, log, x.dtype))
    torch.library.opcheck(torch.ops.tilewright.softmax_backward, (x, x, 1, log, x.dtype))


def test_compiles(twins, device):
    assert_compiles(lambda x: twins[0](x, -1), torch.randn(9, 5, device=device).t())
