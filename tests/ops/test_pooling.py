import mmap
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.compare import DTYPES, assert_compiles, assert_matches_torch
from tilewright.kernels.dense.pooling.windows import pool_tile
from tilewright.ops import pooling
from tilewright.ops.pooling import adaptive_avg_pool2d, avg_pool2d, max_pool2d
from tilewright.runtime import launch
from tilewright.runtime.settings import tiles_for
from tilewright.runtime.targets import GPU_TARGETS

INF, NAN = float("inf"), float("nan")
POOLS = {
    "max": ("max_pool2d", 3, 2, 1),
    "avg": ("avg_pool2d", 3, 2, 1),
    "adaptive": ("adaptive_avg_pool2d", (4, 5)),
    "global": ("adaptive_avg_pool2d", 1),
}


@pytest.fixture(params=POOLS)
def pool(request):
    return POOLS[request.param]


@pytest.fixture(params=[torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])
def images(request, device):
    def make(*shape, dtype=torch.float32):
        return torch.randn(shape, device=device, dtype=dtype).contiguous(memory_format=request.param)

    return make


def bind(library, name, *args, **options):
    return lambda x: getattr(library, name)(x, *args, **options)


def check(x, name, *args, grad=None, **options):
    ours, theirs = (bind(library, name, *args, **options) for library in (pooling, F))
    assert_matches_torch(ours, theirs, x, grad=grad)
    assert ours(x).stride() == theirs(x).stride()


def check_indices(x, *args):
    ours, theirs = (function(x, *args, return_indices=True) for function in (max_pool2d, F.max_pool2d))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True, check_stride=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_matches_torch(pool, images, dtype):
    check(images(2, 11, 13, 14, dtype=dtype), *pool)


def test_more_columns_than_a_tile(pool, images):
    check(images(2, 131, 5, 300), *pool)


def random_sliding(rng):
    kernel = [rng.randint(1, 5) for _ in range(2)]
    return kernel, [rng.randint(1, 4) for _ in range(2)], [rng.randint(0, size // 2) for size in kernel]


@pytest.mark.parametrize("seed", range(6))
def test_random_max_windows(images, seed):
    rng = random.Random(seed)
    x = images(2, 3, rng.randint(13, 16), rng.randint(13, 16)).round()
    options = *random_sliding(rng), [rng.randint(1, 3) for _ in range(2)], seed % 2 == 0
    check(x, "max_pool2d", *options)
    check_indices(x, *options)


@pytest.mark.parametrize("seed", range(8))
def test_random_average_windows(images, seed):
    rng = random.Random(seed)
    x = images(2, 3, rng.randint(5, 16), rng.randint(5, 16))
    check(x, "avg_pool2d", *random_sliding(rng), seed % 2 == 0, seed % 4 < 2, [None, None, None, 1, -7][seed % 5])


@pytest.mark.parametrize("seed", range(20))
def test_random_adaptive_windows(images, seed):
    rng = random.Random(seed)
    x = images(2, 3, rng.randint(9, 16), rng.randint(9, 16))
    check(x, "adaptive_avg_pool2d", (rng.randint(2, 24), rng.randint(9, 16)))


@pytest.mark.parametrize("size", [(None, 3), (4, None), (1, 5), 2])
def test_adaptive_sizes(images, size):
    check(images(2, 3, 8, 6), "adaptive_avg_pool2d", size)


def test_adaptive_windows_overlap(device):
    found = adaptive_avg_pool2d(torch.arange(10.0, device=device).view(1, 1, 10), (1, 3))
    assert found.flatten().tolist() == [1.5, 4.5, 7.5]


@pytest.mark.parametrize("size", [4, 5, 6])
def test_ceil_mode_with_padding(images, size):
    x = images(2, 3, size, size)
    check(x, "max_pool2d", 2, 2, 1, ceil_mode=True)
    for count_include_pad in True, False:
        check(x, "avg_pool2d", 3, 3, 1, True, count_include_pad)


def test_max_of_nan_infinity_and_negatives(images):
    x = -5 - images(2, 3, 7, 7).abs()
    x[0, 0], x[0, 1, 2:4, 2:5], x[1, 0, 3, 3], x[1, 1] = -INF, NAN, INF, -5
    check(x, "max_pool2d", 3, 2, 1)
    check_indices(x, 3, 2, 1)
    check_indices(x, 2, 1, 1, 2)
    assert max_pool2d(x.new_tensor([[[1, NAN], [3, 2]]]), 2).isnan().all()


def test_nan_stays_in_its_windows(pool, images):
    x = images(2, 11, 13, 14)
    x[0, 0, 5, 5], x[1, 2, 0, 13] = NAN, INF
    grad = torch.randn_like(bind(F, *pool)(x))
    grad[0, 1, 0, 0], grad[1, 1, -1, -1] = INF, NAN
    check(x, *pool, grad=grad)


def test_a_window_that_misses_the_image_has_no_gradient(device):
    x = torch.randn(1, 6, 1, device=device, requires_grad=True)
    y = max_pool2d(x, 2, 1, (0, 1), (1, 2))
    y.backward(torch.ones_like(y))
    assert (y == -INF).all()
    assert not x.grad.any()


def test_gradient_with_returned_indices(images):
    assert_matches_torch(
        lambda x: max_pool2d(x, 3, 2, 1, return_indices=True)[0], bind(F, *POOLS["max"]), images(2, 11, 13, 14)
    )


def test_gradient_of_a_graph_traced_without_one(images):
    x = images(2, 11, 13, 14)
    traced = torch.fx.experimental.proxy_tensor.make_fx(bind(pooling, *POOLS["max"]))(x)
    assert_matches_torch(traced, bind(F, *POOLS["max"]), x)


def test_unbatched_and_empty(pool, device):
    check(torch.randn(11, 13, 14, device=device), *pool)
    check(torch.randn(13, 14, 11, device=device).permute(2, 0, 1), *pool)
    check(torch.randn(0, 11, 13, 14, device=device), *pool)


def test_sizes_of_one(pool, images):
    check(images(1, 1, 1, 1), *pool)
    check(images(1, 3, 4, 1), *pool)


@pytest.mark.parametrize("shape", [(4, 5), (2, 3, 2, 4, 5), (2, 3, 0, 5)])
def test_global_average_takes_what_mean_does(device, shape):
    check(torch.randn(shape, device=device), "adaptive_avg_pool2d", 1)


def test_global_average_of_channels_last_volumes(device):
    x = torch.randn(2, 5, 3, 4, 6, device=device).contiguous(memory_format=torch.channels_last_3d)
    check(x, "adaptive_avg_pool2d", 1)


@pytest.mark.parametrize("size", [7, 16, 224])
def test_global_average_of_positive_values_is_accurate(images, size):
    check(images(2, 11, size, size).abs() + 1, "adaptive_avg_pool2d", 1)


def test_adaptive_to_nothing(device):
    assert adaptive_avg_pool2d(torch.randn(2, 3, 4, 4, device=device), (0, 2)).shape == (2, 3, 0, 2)


def test_views(pool, images):
    x = images(2, 11, 13, 28)
    for view in x[:, 1:, 2:, ::2], x.transpose(2, 3), x[:, :1].expand(2, 5, 13, 28):
        check(view, *pool)


def test_gradient_of_any_layout(pool, images):
    x = images(2, 11, 13, 14)
    shape = bind(F, *pool)(x).shape
    for grad in x.new_full((), 0.3).expand(shape), torch.randn(shape[::-1], device=x.device).permute(3, 2, 1, 0):
        check(x, *pool, grad=grad)


@pytest.mark.parametrize("target", GPU_TARGETS)
def test_gpu_tiles(pool, images, target):
    with tiles_for(GPU_TARGETS[target]):
        check(images(2, 11, 13, 14, dtype=torch.bfloat16), *pool)


def test_more_programs_than_a_second_grid_axis_holds(device):
    with pool_tile.pinned(rows=1):
        check(torch.randn(1024, 64, 2, 2, device=device), "max_pool2d", 2)


def test_offsets_past_32_bits(pool):
    x = torch.frombuffer(mmap.mmap(-1, 2**32 + 64, mmap.MAP_PRIVATE), dtype=torch.bfloat16).as_strided(
        (3, 2, 4, 4), (2**30, 16, 4, 1)
    )
    x.copy_(torch.randn(3, 2, 4, 4))
    check(x, *pool)


def test_adaptive_bounds_past_32_bits(device):
    check(torch.randn(1, 1, 70001, device=device), "adaptive_avg_pool2d", (1, 40000))


def test_image_sizes_share_a_few_variants():
    before = len(launch._compiled)
    for size in range(4, 300):
        max_pool2d(torch.randn(size % 5 + 2, 2, size, size), 2)
    assert len(launch._compiled) - before <= 6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast(pool, images, dtype):
    x = images(2, 11, 13, 14, dtype=dtype)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert bind(pooling, *pool)(x).dtype == bind(F, *pool)(x).dtype


SLIDING_ERRORS = [
    ((4, 4), (2,)),
    ((1, 1, 1, 4, 4), (2,)),
    ((1, 0, 4, 4), (2,)),
    ((1, 1, 0, 4), (2,)),
    ((1, 4, 4), (5,)),
    ((1, 4, 4), (0,)),
    ((1, 4, 4), (2.0,)),
    ((1, 4, 4), ((2, 2, 2),)),
    ((1, 4, 4), (2, 0)),
    ((1, 4, 4), (2, -1)),
    ((1, 4, 4), (2, 2, 2)),
    ((1, 4, 4), (2, 2, -1)),
]


@pytest.mark.parametrize(
    ("name", "shape", "args"),
    [
        *((name, *case) for name in ("max_pool2d", "avg_pool2d") for case in SLIDING_ERRORS),
        ("max_pool2d", (1, 4, 4), (2, 2, 0, 0)),
        ("max_pool2d", (1, 9, 9), (2, 2, 2, 4)),
        ("avg_pool2d", (1, 4, 4), (2, 2, 0, False, True, 0)),
        ("avg_pool2d", (1, 4, 4), (2, 2, 0, False, True, 1.5)),
        ("adaptive_avg_pool2d", (4,), (1,)),
        ("adaptive_avg_pool2d", (4, 4), (2,)),
        ("adaptive_avg_pool2d", (4, 4), ((2, 2),)),
        ("adaptive_avg_pool2d", (1, 0, 4), (2,)),
        ("adaptive_avg_pool2d", (1, 4, 4), (-1,)),
        ("adaptive_avg_pool2d", (1, 4, 4), ((2,),)),
        ("adaptive_avg_pool2d", (1, 4, 4), (None,)),
    ],
)
def test_error_types(name, shape, args):
    with pytest.raises((RuntimeError, IndexError, TypeError, ValueError)) as expected:
        getattr(F, name)(torch.ones(shape), *args)
    with pytest.raises(expected.type):
        getattr(pooling, name)(torch.ones(shape), *args)


def test_gradcheck(pool, device):
    x = torch.randn(1, 2, 5, 6, device=device, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(bind(pooling, *pool), x)
    assert torch.autograd.gradgradcheck(bind(pooling, *pool), x)


def test_opcheck(images):
    x, operators = images(2, 11, 13, 14).requires_grad_(), torch.ops.tilewright
    grad, layout = images(2, 11, 7, 7), ([13, 14], not x.is_contiguous())
    sliding = [3, 3], [2, 2], [1, 1], [1, 1], False
    for index_dtype in None, torch.int32:
        torch.library.opcheck(operators.max_pool2d, (x, *sliding, index_dtype))
    indices = operators.max_pool2d(x, *sliding, torch.int32)[1]
    torch.library.opcheck(operators.max_pool_backward, (grad, *layout, indices, *sliding))
    torch.library.opcheck(operators.avg_pool2d, (x, *sliding, True, None))
    torch.library.opcheck(operators.avg_pool_backward, (grad.requires_grad_(), *layout, *sliding, True, None))
    torch.library.opcheck(operators.adaptive_avg_pool2d, (x, [1, 1]))
    torch.library.opcheck(operators.adaptive_avg_pool2d_backward, (grad, *layout, [7, 7]))


def test_compiles(pool, images):
    assert_compiles(bind(pooling, *pool), images(2, 11, 13, 14))


def test_compiles_with_a_kernel_from_the_shape(images):
    assert_compiles(lambda x: avg_pool2d(x, x.shape[2:]), images(2, 11, 13, 14))


def test_one_graph_serves_every_image_size(device):
    torch.compiler.reset()
    function = partial(max_pool2d, kernel_size=3, stride=2, padding=1, ceil_mode=True)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(torch.randn(2, 11, 13, 14, device=device))
    with torch.compiler.set_stance("fail_on_recompile"):
        x = torch.randn(3, 5, 20, 17, device=device)
        torch.testing.assert_close(compiled(x), function(x))
