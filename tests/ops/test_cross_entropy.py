import mmap
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.compare import DTYPES, assert_compiles, assert_matches_torch
from tilewright.kernels.dense.cross_entropy import cross_entropy_tile
from tilewright.ops.cross_entropy import cross_entropy
from tilewright.runtime import launch
from tilewright.runtime.settings import tiles_for
from tilewright.runtime.targets import GPU_TARGETS

INF, NAN = float("inf"), float("nan")
REDUCTIONS = ["mean", "sum", "none"]


def labels_for(x, ignored=None):
    shape, classes = ((), len(x)) if x.dim() == 1 else (x.shape[:1] + x.shape[2:], x.shape[1])
    labels = torch.randint(classes, shape, device=x.device)
    if ignored is not None:
        labels.view(-1)[1::3] = ignored
    return labels


def probabilities_for(x):
    return torch.randn_like(x).softmax(min(x.dim() - 1, 1))


def weights_for(x):
    return torch.rand(x.shape[min(x.dim() - 1, 1)], device=x.device, dtype=x.dtype) + 0.5


def check(x, target, weight=None, grad=None, **options):
    """Probabilities, and the weights that go with them, have their gradients checked too."""

    def call(function, x, target, weight=weight):
        return function(x, target, None if weight is None else weight.to(x.dtype), **options)

    inputs = (x, target, weight) if target.is_floating_point() else (x, target)
    assert_matches_torch(partial(call, cross_entropy), partial(call, F.cross_entropy), *inputs, grad=grad)
    assert call(cross_entropy, *inputs).stride() == call(F.cross_entropy, *inputs).stride()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(64, 10), (5, 50257), (3, 21, 5, 9)])
def test_labels(device, dtype, shape):
    x = 3 * torch.randn(shape, device=device, dtype=dtype)
    check(x, labels_for(x, ignored=-100))


@pytest.mark.parametrize("dtype", DTYPES)
def test_smoothing_and_weights_in_every_dtype(device, dtype):
    x = torch.randn(300, 33, device=device, dtype=dtype)
    check(x, labels_for(x, ignored=-100), weights_for(x), label_smoothing=0.1)
    check(x, probabilities_for(x), weights_for(x), label_smoothing=0.1)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("smoothing", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("weighted", [False, True])
def test_options(device, reduction, smoothing, weighted):
    x = torch.randn(9, 4100, device=device)
    weight = weights_for(x) if weighted else None
    check(x, labels_for(x, ignored=1), weight, ignore_index=1, reduction=reduction, label_smoothing=smoothing)
    check(x, probabilities_for(x), weight, reduction=reduction, label_smoothing=smoothing)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_unbatched(device, reduction):
    x = torch.randn(10, device=device)
    for target in labels_for(x), probabilities_for(x):
        check(x, target, reduction=reduction)
    # PyTorch takes a label of this shape only in the forward pass.
    label = labels_for(x).view(1)
    torch.testing.assert_close(*(loss(x, label, reduction=reduction) for loss in (cross_entropy, F.cross_entropy)))


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_empty(device, reduction):
    for shape in (0, 10), (2, 10, 0):
        x = torch.randn(shape, device=device)
        check(x, labels_for(x), reduction=reduction)
    x = torch.randn(2, 0, device=device)
    check(x, torch.full((2,), -100, device=device), reduction=reduction)
    torch.testing.assert_close(
        cross_entropy(x, x, reduction=reduction), F.cross_entropy(x, x, reduction=reduction), equal_nan=True
    )


def test_one_class(device):
    x = torch.randn(5, 1, device=device)
    check(x, labels_for(x))


def test_nothing_to_average(device):
    x = torch.randn(4, 10, device=device)
    check(x, torch.full((4,), -100, device=device))
    check(x, labels_for(x), torch.zeros(10, device=device))


def scrambled(tensor, rng):
    """The same values, with the dimensions in another order in memory and perhaps with gaps."""
    order, gap = rng.sample(range(tensor.dim()), tensor.dim()), rng.choice([1, 1, 2])
    storage = tensor.new_empty([*(tensor.shape[dim] for dim in order), gap])[..., 0]
    return storage.permute([order.index(dim) for dim in range(tensor.dim())]).copy_(tensor)


@pytest.mark.parametrize("seed", range(10))
def test_random_layouts(device, seed):
    rng = random.Random(seed)
    x = torch.randn([rng.choice([2, 3, 17]) for _ in range(rng.randint(2, 5))], device=device)
    target = probabilities_for(x) if seed % 2 else labels_for(x, ignored=-100)
    reduction = REDUCTIONS[seed % 3]
    grad = scrambled(torch.randn(labels_for(x).shape, device=device), rng) if reduction == "none" else None
    inputs = (scrambled(tensor, rng) for tensor in (x, target, weights_for(x)))
    check(*inputs, grad=grad, reduction=reduction, label_smoothing=rng.choice([0, 0.2]))


def test_each_row_has_its_own_gradient(device):
    x = torch.zeros(3, 2, device=device, requires_grad=True)
    loss = cross_entropy(x, torch.tensor([-100, 0, 1], device=device), reduction="none")
    loss.backward(torch.tensor([0.0, 2, 4], device=device))
    torch.testing.assert_close(x.grad, x.new_tensor([[0, 0], [-1, 1], [2, -2]]))


def test_expanded_gradient_and_byte_labels(device):
    x = torch.randn(6, 10, device=device)
    check(x, labels_for(x).byte(), grad=torch.randn(1, device=device).expand(6), reduction="none")


@pytest.mark.parametrize("columns", [8, 64], ids=["streamed", "whole"])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_infinities_nan_and_large_logits(device, columns, smoothing):
    x = torch.randn(9, 33, device=device)
    x[0, :20], x[1], x[2, 30], x[3, 3], x[4, 25], x[5, 0] = -INF, -INF, INF, NAN, -INF, NAN
    x[6], x[7] = -500, x[7] + 1e4
    labels = torch.full((9,), 25, device=device)
    labels[5] = -100
    with cross_entropy_tile.pinned(columns=columns):
        for target in labels, probabilities_for(x):
            check(x, target, reduction="none", label_smoothing=smoothing)


@pytest.mark.parametrize("target", GPU_TARGETS)
def test_gpu_tiles(device, target):
    with tiles_for(GPU_TARGETS[target]):
        for shape in (300, 10), (3, 9000), (2, 150, 40):
            x = torch.randn(shape, device=device, dtype=torch.bfloat16)
            check(x, labels_for(x, ignored=-100), weights_for(x), label_smoothing=0.1)


def test_more_programs_than_a_second_grid_axis_holds(device):
    x = torch.randn(70000, 3, device=device)
    with cross_entropy_tile.pinned(rows=1):
        check(x, labels_for(x))


def test_offsets_past_32_bits():
    x = torch.frombuffer(mmap.mmap(-1, 2**32 + 32, mmap.MAP_PRIVATE), dtype=torch.bfloat16).as_strided(
        (3, 16), (2**30, 1)
    )
    x.copy_(torch.randn(3, 16))
    check(x, labels_for(x))
    check(x.t(), labels_for(x.t()))


def test_batch_sizes_and_smoothing_share_a_few_variants():
    before = len(launch._compiled)
    for rows in range(1, 301):
        cross_entropy(torch.randn(rows, 50), torch.zeros(rows, dtype=torch.int64), label_smoothing=rows / 400)
    assert len(launch._compiled) - before <= 4


def test_a_small_batch_takes_one_launch_each_way(device):
    launched, x = [], torch.randn(64, 10, device=device, requires_grad=True)
    with launch.observing(lambda kernel, *_: launched.append(kernel.__name__)):
        cross_entropy(x, labels_for(x)).backward()
    assert launched == ["cross_entropy_forward_kernel", "cross_entropy_backward_kernel"]


@pytest.mark.parametrize("label", [10, -1, 2**32 + 1, -(2**63)])
@pytest.mark.parametrize("weight", [None, torch.ones(10)], ids=["plain", "weighted"])
def test_label_out_of_range(label, weight):
    labels = torch.zeros(1000, dtype=torch.int64)
    labels[700] = label
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        cross_entropy(torch.randn(1000, 10), labels, weight)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_autocast(device, dtype):
    x = torch.randn(64, 10, device=device, dtype=dtype, requires_grad=True)
    wide = torch.promote_types(dtype, torch.float32)
    weight = weights_for(x).to(wide)
    for target in labels_for(x), probabilities_for(x):
        with torch.autocast(device.type, torch.bfloat16):
            ours = cross_entropy(x, target, weight)
            assert ours.dtype == F.cross_entropy(x, target, weight).dtype
        exact = F.cross_entropy(x.to(wide), target.to(wide) if target.is_floating_point() else target, weight)
        torch.testing.assert_close(ours, exact)
        torch.testing.assert_close(torch.autograd.grad(ours, x), torch.autograd.grad(exact, x))


def test_probabilities_promote(device):
    x = torch.randn(6, 10, device=device)
    target = probabilities_for(x).double()
    assert F.cross_entropy(x, target).dtype == torch.float64
    torch.testing.assert_close(cross_entropy(x, target), F.cross_entropy(x.double(), target))


def test_gradient_of_probabilities_alone(device):
    x = torch.randn(6, 10, device=device)
    assert_matches_torch(
        lambda p: cross_entropy(x.to(p.dtype), p), lambda p: F.cross_entropy(x.to(p.dtype), p), probabilities_for(x)
    )


@pytest.mark.parametrize("options", [{"size_average": False}, {"reduce": False}, {"reduction": "elementwise_mean"}])
def test_deprecated_reductions(device, options):
    x = torch.randn(6, 10, device=device)
    labels = labels_for(x)
    with pytest.warns(UserWarning, match="deprecated"):
        torch.testing.assert_close(cross_entropy(x, labels, **options), F.cross_entropy(x, labels, **options))


def floats(*shape):
    return torch.ones(shape)


def longs(*shape):
    return torch.zeros(shape, dtype=torch.int64)


@pytest.mark.parametrize(
    ("x", "target", "options"),
    [
        (floats(), longs(), {}),
        (floats(), floats(), {}),
        (floats(3), longs(2), {}),
        (floats(3), longs(1, 1), {}),
        (floats(2, 3), longs(), {}),
        (floats(2, 3), longs(3), {}),
        (floats(2, 3), longs(2, 1), {}),
        (floats(2, 3), longs(2, 3), {}),
        (floats(2, 3), longs(2).int(), {}),
        (floats(2, 3), floats(2), {}),
        (floats(2, 3), [0, 1], {}),
        (floats(2, 0), longs(2), {}),
        (floats(2, 3, 4), longs(2, 5), {}),
        (floats(2, 3, 4), longs(2, 4).byte(), {}),
        (longs(2, 3), longs(2), {}),
        (floats(2, 3), longs(2), {"weight": floats(4)}),
        (floats(2, 3), longs(2), {"weight": floats(1, 3)}),
        (floats(2, 3), longs(2), {"weight": floats(3).double()}),
        (floats(2, 3), longs(2), {"weight": floats(3).requires_grad_()}),
        (floats(2, 3), longs(2), {"reduction": "max"}),
        (floats(2, 3), longs(2), {"label_smoothing": 1.5}),
        (floats(2, 3), longs(2), {"ignore_index": 1.5}),
        (floats(2, 3), floats(2, 3), {"ignore_index": 0}),
    ],
)
def test_error_types(x, target, options):
    with pytest.raises((RuntimeError, IndexError, TypeError, ValueError)) as expected:
        F.cross_entropy(x, target, **options)
    with pytest.raises(expected.type):
        cross_entropy(x, target, **options)


def test_tensors_on_two_devices():
    with pytest.raises(RuntimeError, match="same device"):
        cross_entropy(floats(2, 3), longs(2).to("meta"))


def test_gradcheck(device):
    x = torch.randn(4, 5, device=device, dtype=torch.float64)
    labels, weight = labels_for(x, ignored=-100), weights_for(x)
    inputs = [tensor.clone().requires_grad_() for tensor in (x, probabilities_for(x), weight)]
    assert torch.autograd.gradcheck(lambda x: cross_entropy(x, labels, weight, label_smoothing=0.1), inputs[0])
    assert torch.autograd.gradcheck(partial(cross_entropy, label_smoothing=0.1), inputs)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_opcheck(device, reduction):
    x = torch.randn(2, 5, 3, 4, device=device).contiguous(memory_format=torch.channels_last)
    operators, options = torch.ops.tilewright, (reduction, -100, 0.1)
    for target in labels_for(x), probabilities_for(x).requires_grad_():
        torch.library.opcheck(operators.cross_entropy, (x.detach().requires_grad_(), target, None, *options, x.dtype))
        loss, stats = operators.cross_entropy(x, target.detach(), None, *options, x.dtype)
        wanted = [True, target.requires_grad, False]
        torch.library.opcheck(
            operators.cross_entropy_backward, (loss, x, target.detach(), None, stats, *options, wanted)
        )


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compiles(device, reduction):
    x = torch.randn(10, 6, device=device).t()
    function = partial(cross_entropy, reduction=reduction, label_smoothing=0.1)
    assert_compiles(function, x, labels_for(x))
    assert_compiles(function, x, probabilities_for(x), weights_for(x))
    assert_compiles(function, x[0], labels_for(x[0]))
