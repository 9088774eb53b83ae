import pytest
import torch
import torch.nn.functional as F

from tests.compare import DTYPES, TORCH_ACTIVATIONS, assert_as_accurate, assert_compiles, assert_matches_torch
from tilewright import ops
from tilewright.kernels.dense.norm import batch
from tilewright.runtime.launch import observing
from tilewright.runtime.settings import tiles_for
from tilewright.runtime.targets import GPU_TARGETS, Target

both_modes = pytest.mark.parametrize("training", [True, False])


def channels_last(*shape, dtype=torch.float32):
    return torch.randn(shape[0], *shape[2:], shape[1]).to(dtype).movedim(-1, 1)


def per_channel(channels=5, dtype=torch.float32):
    """A running mean and variance, a weight and a bias."""
    mean, variance, weight, bias = torch.randn(4, channels)
    return [each.to(dtype).clone() for each in (mean, variance.exp(), weight, bias)]


def assert_like_torch(x, training, activation=None, dtype=None, affine=(True, True), grad=None, function=None):
    mean, variance, weight, bias = per_channel(x.shape[1], dtype or x.dtype)
    moved = []

    def call(function, x, weight, bias, **options):
        wide = torch.float64 if x.dtype == torch.float64 else mean.dtype
        moved.append([mean.to(wide, copy=True), variance.to(wide, copy=True)])
        return function(x, *moved[-1], weight, bias, training, 0.3, 1e-3, **options)

    def ours(*inputs):
        return call(function or ops.batch_norm, *inputs, activation=activation)

    def theirs(*inputs):
        return TORCH_ACTIVATIONS[activation](call(F.batch_norm, *inputs))

    inputs = x, weight if affine[0] else None, bias if affine[1] else None
    assert_matches_torch(ours, theirs, *inputs, grad=grad)
    for statistics in zip(*moved[-3:], strict=True):
        assert_as_accurate(*statistics, "running statistics")
    assert ours(*inputs).stride() == theirs(*inputs).stride()


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(dtype):
    assert_like_torch(channels_last(9, 5, 13, 11, dtype=dtype), True)


def test_a_16_bit_input_takes_float32_parameters():
    assert_like_torch(channels_last(9, 5, 13, 11, dtype=torch.bfloat16), True, dtype=torch.float32)


def test_autocast_keeps_the_inputs_dtype():
    with torch.autocast("cpu"):
        for x in (torch.randn(4, 5), torch.randn(4, 5).bfloat16()):
            assert ops.batch_norm(x, *per_channel(), True).dtype == F.batch_norm(x, *per_channel(), True).dtype


LAYOUTS = {
    "rows": lambda: torch.randn(1100, 70),
    "transposed": lambda: torch.randn(5, 40).t(),
    "sequences": lambda: torch.randn(3, 5, 17),
    "sequences, channels last": lambda: channels_last(3, 5, 17),
    "planes": lambda: torch.randn(3, 5, 53, 61),
    "one image": lambda: torch.randn(1, 5, 4, 7),
    "one pixel": lambda: channels_last(20, 5, 1, 1),
    "planes with gaps": lambda: torch.randn(3, 5, 4, 14)[..., ::2],
    "channels last with gaps": lambda: channels_last(3, 10, 4, 7)[:, ::2],
    "expanded": lambda: torch.randn(9, 5, 1, 1).expand(9, 5, 4, 3),
    "volumes": lambda: torch.randn(3, 5, 2, 3, 4),
    "volumes, channels last": lambda: channels_last(3, 5, 2, 3, 4),
    "volumes, channels last with gaps": lambda: channels_last(3, 7, 2, 3, 4)[:, :5],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout):
    assert_like_torch(LAYOUTS[layout](), True)


def test_one_channel():
    """Many calls are judged together, because on a single sum PyTorch may have next to no error by luck."""

    def channel_by_channel(x, mean, variance, weight, bias, *options, **keywords):
        calls = zip(x.split(1, 1), *(each.split(1) for each in (mean, variance, weight, bias)), strict=True)
        return torch.cat([ops.batch_norm(x.contiguous(), *rest, *options, **keywords) for x, *rest in calls], 1)

    assert_like_torch(torch.randn(40, 64), True, function=channel_by_channel)


@pytest.mark.parametrize("layout", ["sequences", "channels last with gaps"])
def test_evaluation(layout):
    assert_like_torch(LAYOUTS[layout](), False)


def test_large_planes_with_a_gpus_tiles():
    with tiles_for(GPU_TARGETS["sm_90"]):
        assert_like_torch(LAYOUTS["planes"](), True)


def test_gradients_of_any_layout():
    x = channels_last(3, 5, 4, 7)
    for grad in (torch.randn(x.shape), torch.randn(3, 1, 4, 1).expand(x.shape), torch.randn(3, 5, 4, 14)[..., ::2]):
        assert_like_torch(x, True, grad=grad)


# One that reads its result, one that has a parameter, and one that reads its input.
@pytest.mark.parametrize(("activation", "training"), [("tanh", True), ("leaky_relu", False), ("gelu", True)])
def test_activations(activation, training):
    assert_like_torch(torch.randn(50, 5), training, activation)


@pytest.mark.parametrize("affine", [(False, False), (True, False)])
def test_without_weight_or_bias(affine):
    assert_like_torch(torch.randn(50, 5), True, affine=affine)


def test_strided_parameters_and_statistics():
    x, ours = torch.randn(50, 5), torch.rand(5, 4)
    theirs = ours.clone()
    torch.testing.assert_close(ops.batch_norm(x, *ours.t(), True), F.batch_norm(x, *theirs.t(), True))
    torch.testing.assert_close(ours, theirs)
    assert ours._version > 0


@pytest.mark.parametrize("shape", [(3000, 5), (3, 5, 1000)])
def test_a_large_mean_with_a_small_variance(shape):
    x = 1e4 + 1e-2 * torch.randn(shape)
    assert_like_torch(x, True)
    # The first value is no guide to the others.
    for values in (x, torch.cat([x.flatten()[:1] * 0, x.flatten()[1:]]).view(shape)):
        mean, variance = torch.zeros(5), torch.zeros(5)
        ops.batch_norm(values, mean, variance, *per_channel()[2:], True, 1.0)
        exact = torch.var_mean(values.double().transpose(0, 1).flatten(1), 1)
        torch.testing.assert_close((variance, mean), exact, rtol=1e-6, atol=0, check_dtype=False)


def test_a_constant_channel_gives_its_bias():
    mean, variance, weight, bias = per_channel()
    y = ops.batch_norm(torch.full((77, 5), 12345.678), mean, variance, weight, bias, True, 1.0)
    assert torch.equal(y, bias.expand(77, 5))
    assert variance.max() < 1e-12


@both_modes
def test_nan_and_infinity_stay_in_their_channels(training):
    x = torch.randn(100, 5)
    x[0, 0], x[99, 1], x[1, 2] = torch.nan, torch.nan, torch.inf
    found = []
    for function in (ops.batch_norm, F.batch_norm):
        torch.manual_seed(1)
        mean, variance, *affine = per_channel()
        leaves = [each.clone().requires_grad_() for each in (x, *affine)]
        y = function(leaves[0], mean, variance, *leaves[1:], training)
        found.append([y, mean, variance, *torch.autograd.grad(y, leaves, torch.randn(100, 5))])
    torch.testing.assert_close(*found, equal_nan=True)


@both_modes
@pytest.mark.parametrize("shape", [(0, 5), (0, 5, 2, 2), (2, 5, 0), (2, 0, 3)])
def test_empty_inputs(shape, training):
    mean, variance, *affine = per_channel(shape[1])
    before, leaves = [mean.clone(), variance.clone()], [each.requires_grad_() for each in (torch.randn(shape), *affine)]
    y = ops.batch_norm(leaves[0], mean, variance, *leaves[1:], training)
    assert y.shape == shape
    torch.testing.assert_close(torch.autograd.grad(y.sum(), leaves), [torch.zeros_like(each) for each in leaves])
    torch.testing.assert_close([mean, variance], before, rtol=0, atol=0)


def test_statistics_may_move_before_an_evaluations_backward_pass():
    x, (mean, variance, weight, bias) = torch.randn(50, 5, requires_grad=True), per_channel()
    expected = weight / (variance + 1e-5).sqrt()
    y = ops.batch_norm(x, mean, variance, weight, bias)
    ops.batch_norm(x * 9, mean, variance, weight, bias, True)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], expected.expand(50, 5))


def test_the_result_may_be_changed_in_place():
    x, tensors = torch.randn(50, 5, requires_grad=True), per_channel()
    ours = ops.batch_norm(x, *tensors, True, activation="tanh").add_(x)
    theirs = F.batch_norm(x, *tensors, True).tanh() + x
    torch.testing.assert_close(*(torch.autograd.grad(y, x, x.detach()) for y in (ours, theirs)))


def grids(function):
    seen = []
    with observing(lambda kernel, grid, *_: seen.append(grid[0]), execute=False):
        function()
    return seen


def test_only_the_needed_kernels_run():
    x, tensors = torch.randn(50, 5, requires_grad=True), per_channel()
    assert len(grids(lambda: ops.batch_norm(x, *tensors, True, activation="relu").sum().backward())) == 6
    assert len(grids(lambda: ops.batch_norm(x, *tensors, activation="relu").sum().backward())) == 2


@pytest.mark.parametrize("target", [Target("cpu", 32), GPU_TARGETS["sm_90"]], ids=["cpu", "sm_90"])
@pytest.mark.parametrize("shape", [(2**20, 2), (1, 1, 2**21)])
def test_few_channels_occupy_the_device(target, shape):
    with tiles_for(target):
        assert grids(lambda: batch.own_moments(torch.empty(shape)))[0] >= target.processors


def test_the_steps_merge_across_uneven_shards():
    x, grad, (old_mean, old_variance, weight, bias) = torch.randn(90, 5) + 3, torch.randn(90, 5), per_channel()
    shards, grads = x.split([70, 0, 1, 19]), grad.split([70, 0, 1, 19])
    moments = torch.cat([batch.own_moments(shard) for shard in shards])
    running = [batch.Running(old_mean.clone(), old_variance.clone()) for _ in shards]
    pairs = zip(shards, running, strict=True)
    results = [batch.train(shard, weight, bias, 1e-5, None, own, 0.1, moments) for shard, own in pairs]
    ys, means, variances = zip(*results, strict=True)
    terms, pairs = (weight, bias, means[0], variances[0], 1e-5, None), list(zip(grads, shards, strict=True))
    sums = torch.stack([torch.stack(batch.own_gradient_sums(*pair, *terms)) for pair in pairs], 1)
    dxs = [batch.shared_input_gradient(*pair, sums / len(x), *terms) for pair in pairs]

    leaves = [each.clone().requires_grad_() for each in (x, weight, bias)]
    y = F.batch_norm(leaves[0], old_mean, old_variance, *leaves[1:], True)
    expected = [y, *torch.autograd.grad(y, leaves, grad), old_mean, old_variance]
    for own in running:
        found = [torch.cat(ys), torch.cat(dxs), *sums.sum(1).float(), own.mean, own.variance]
        torch.testing.assert_close(found, expected)


BAD_CALLS = [
    ({"input": torch.ones(5), "training": True}, IndexError, "channel dimension"),
    ({"input": torch.ones(1, 5, 1), "training": True}, ValueError, "more than 1 value"),
    ({"input": torch.ones(2, 5).long()}, RuntimeError, "must be float32"),
    ({"input": torch.ones(2, 5).double()}, RuntimeError, "must be torch.float64"),
    ({"input": torch.ones(2, 4)}, RuntimeError, "should contain 4 elements"),
    ({"weight": torch.ones(5).bfloat16()}, RuntimeError, "weight must be torch.float32"),
    ({"bias": 1.0}, TypeError, "bias must be a Tensor"),
    ({"running_mean": None, "running_var": None}, RuntimeError, "evaluation mode"),
    ({"running_var": None, "training": True}, ValueError, "both be None"),
    ({"running_mean": torch.ones(5, requires_grad=True)}, RuntimeError, "not differentiable"),
    ({"momentum": None}, TypeError, "momentum must be a float"),
    ({"eps": -1.0}, ValueError, "eps must be non-negative"),
    ({"eps": 0.0, "training": True}, ValueError, "eps must be positive"),
    ({"activation": "swish"}, ValueError, "unknown activation"),
]


@pytest.mark.parametrize(("changes", "error", "message"), BAD_CALLS)
def test_bad_arguments(changes, error, message):
    arguments = {"input": torch.randn(2, 5), "running_mean": torch.ones(5), "running_var": torch.ones(5)} | changes
    with pytest.raises(error, match=message):
        ops.batch_norm(**arguments)
    assert arguments["running_mean"] is None or arguments["running_mean"].eq(1).all()


@both_modes
def test_compiles(training):
    mean, variance, *affine = per_channel()

    def function(x, weight, bias):
        return ops.batch_norm(x, mean, variance, weight, bias, training)

    assert_compiles(function, channels_last(3, 7, 2, 3, 4)[:, :5], *affine)


def test_a_volume_of_one_strided_line_gets_torchs_strides():
    x, statistics = torch.randn(2, 1, 4, 1, 1)[:, :, ::2], (torch.zeros(1), torch.ones(1))
    found, expected = ops.batch_norm(x, *statistics), F.batch_norm(x, *statistics)
    torch.testing.assert_close(found, expected)
    assert found.stride() == expected.stride()


@pytest.mark.parametrize("training", [False, True])
def test_an_empty_input_of_one_dimension_is_an_empty_batch(training, device):
    def results(function):
        x, weight = torch.empty(0, device=device, requires_grad=True), torch.ones(3, device=device, requires_grad=True)
        mean, variance = torch.zeros(3, device=device), torch.ones(3, device=device)
        y = function(x, mean, variance, weight, None, training)
        return y, mean, variance, *torch.autograd.grad(y.sum(), (x, weight))

    torch.testing.assert_close(results(ops.batch_norm), results(torch.nn.functional.batch_norm))
