import itertools
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.compare import DTYPES, assert_compiles, assert_matches_torch
from tilewright.kernels.tables.embedding_bag import bag_tile
from tilewright.ops import embedding_bag
from tilewright.runtime.settings import current, tiles_for
from tilewright.runtime.targets import GPU_TARGETS

MODES = ["sum", "mean", "max"]
ROWS, WIDTH = 50, 20
SHARE = bag_tile(current.target_for(torch.device("cpu")), WIDTH, False).share
# Empty bags at both ends, one that ends with a piece, and one with ids on both sides of its pieces.
LENGTHS = [0, 2 * SHARE - 2, 3, 0, 0, 1, 3 * SHARE + 70, SHARE - 1, *range(20), 0]


def bags(device, lengths=LENGTHS, closed=False):
    ends = [0, *itertools.accumulate(lengths)]
    return torch.randint(ROWS, (ends[-1],), device=device), torch.tensor(ends if closed else ends[:-1], device=device)


def assert_same(ids, weight, offsets=None, sample_weights=None, grad=None, sparse=False, **options):
    def call(function, sparse, weight, sample_weights):
        return function(ids, weight, offsets, per_sample_weights=sample_weights, sparse=sparse, **options)

    def ours(weight, sample_weights):
        if sparse and weight.requires_grad:
            weight = Densify.apply(weight)
        return call(embedding_bag, sparse, weight, sample_weights)

    assert_matches_torch(ours, partial(call, F.embedding_bag, False), weight, sample_weights, grad=grad)


class Densify(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight.detach()

    @staticmethod
    def backward(ctx, grad):
        assert grad.is_sparse
        assert not grad.is_coalesced() or grad._nnz() < 2
        return grad.double().to_dense().to(grad.dtype)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("padding_idx", [None, 7, -1])
@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_bags_of_any_length(mode, closed, padding_idx, sparse, device):
    ids, offsets = bags(device, closed=closed)
    weight = torch.randn(ROWS, WIDTH, device=device)
    assert_same(ids, weight, offsets, mode=mode, include_last_offset=closed, padding_idx=padding_idx, sparse=sparse)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("padding_idx", [None, 7])
def test_sample_weights(padding_idx, sparse, device):
    ids, offsets = bags(device)
    weight, sample_weights = torch.randn(ROWS, WIDTH, device=device), torch.randn(len(ids), device=device)
    assert_same(ids, weight, offsets, sample_weights, mode="sum", padding_idx=padding_idx, sparse=sparse)


@pytest.mark.parametrize(("dtype", "mode"), list(zip(DTYPES[1:], MODES, strict=True)))
def test_dtypes_and_rows_as_bags(dtype, mode, device):
    ids, weight = torch.randint(ROWS, (9, 7), device=device), torch.randn(ROWS, WIDTH, dtype=dtype, device=device)
    assert_same(ids, weight, mode=mode, include_last_offset=True, sparse=True)


@pytest.mark.parametrize("sparse", [False, True])
def test_any_strides_and_int32(sparse, device):
    ids = torch.randint(ROWS, (9, 14), device=device, dtype=torch.int32)[:, ::2].t()
    weight, sample_weights = torch.randn(WIDTH, ROWS, device=device).t(), torch.randn(9, 7, device=device).t()
    grad = torch.ones((), device=device).expand(7, WIDTH)
    assert_same(ids, weight, None, sample_weights, grad, sparse, mode="sum")
    offsets = torch.tensor([0, 9, 2, 9, 2, 9], dtype=torch.int16, device=device)[::2]
    assert_same(ids[:, 0], weight, offsets, sample_weights[:, 0], grad[:3], sparse, mode="sum")


def test_rows_wider_than_a_tile(device):
    ids, offsets = bags(device)
    assert_same(ids, torch.randn(ROWS, 300, device=device), offsets, mode="max", sparse=True)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("count", "offsets", "closed"), [(0, [0, 0], False), (0, [0], True), (0, [], False), (300, [], False)]
)
def test_no_ids_or_no_bags(count, offsets, closed, mode, sparse, device):
    ids, offsets = torch.ones(count, dtype=torch.int64, device=device), torch.tensor(offsets, device=device).long()
    weight = torch.randn(ROWS, WIDTH, device=device, requires_grad=True)
    output = embedding_bag(ids, weight, offsets, mode=mode, sparse=sparse, include_last_offset=closed)
    assert output.tolist() == [[0] * WIDTH] * (len(offsets) - closed)
    output.backward(torch.ones_like(output))
    assert weight.grad._nnz() == 0 if sparse else not weight.grad.any()


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_padding_and_ids_after_the_last_offset_get_no_gradient(mode, sparse, device):
    ids, offsets = torch.tensor([3, 0, 0, 0, 4, 5], device=device), torch.tensor([0, 2, 4], device=device)
    weight = torch.randn(ROWS, WIDTH, device=device, requires_grad=True)
    output = embedding_bag(ids, weight, offsets, mode=mode, sparse=sparse, include_last_offset=True, padding_idx=0)
    assert output.tolist() == [weight[3].tolist(), [0] * WIDTH]
    output.backward(torch.ones_like(output))
    assert not sparse or weight.grad._indices().tolist() == [[3]]
    assert weight.grad.to_dense().sum(1).tolist() == [0, 0, 0, WIDTH] + [0] * (ROWS - 4)


@pytest.mark.parametrize("target", [None, GPU_TARGETS["sm_90"]])
def test_maximum_with_ties_nan_and_infinity(target):
    ids, offsets = bags("cpu")
    ids[: 2 * SHARE - 4] = ids[2 * SHARE + 2 : 3 * SHARE + 5] = 7
    weight = torch.tensor([math.nan, -math.inf, -1, 0, math.inf])[torch.randint(5, (ROWS, WIDTH))]
    weight[:, 0] = -math.inf
    with tiles_for(target):
        assert_same(ids, weight, offsets, grad=torch.ones(len(offsets), WIDTH), mode="max", padding_idx=7)


def test_long_weighted_bags_among_short_ones_with_a_gpus_tiles():
    ids, offsets = bags("cpu", [*LENGTHS, 20 * SHARE, *[1] * 100])
    with tiles_for(GPU_TARGETS["sm_90"]):
        assert_same(ids, torch.randn(ROWS, WIDTH), offsets, torch.randn(len(ids)), mode="sum", padding_idx=7)


def test_a_very_long_bag_keeps_its_digits(device):
    weight = torch.full((ROWS, WIDTH), 0.1, device=device)
    mean = embedding_bag(torch.randint(ROWS, (1, 2**16), device=device), weight)
    torch.testing.assert_close(mean, weight[:1], rtol=1e-5, atol=0)


def test_scale_grad_by_freq(device):
    ids, weight = torch.randint(ROWS, (30, 7), device=device), torch.randn(ROWS, WIDTH, device=device)
    ours = partial(embedding_bag, ids, scale_grad_by_freq=True)
    assert_matches_torch(ours, lambda weight: F.embedding(ids, weight, scale_grad_by_freq=True).mean(1), weight)


def test_max_norm(device):
    ids, weight = torch.randint(ROWS, (9, 7), device=device), torch.randn(ROWS, WIDTH, device=device)
    ours, theirs = weight.clone(), weight.clone()
    torch.testing.assert_close(embedding_bag(ids, ours, max_norm=4.5), F.embedding_bag(ids, theirs, max_norm=4.5))
    torch.testing.assert_close(ours, theirs)


def test_jagged_ids(device):
    ids, offsets = bags(device, closed=True)
    weight, sample_weights = torch.randn(ROWS, WIDTH, device=device), torch.randn(len(ids), device=device)
    nested_ids, nested_weights = (torch.nested.nested_tensor_from_jagged(x, offsets) for x in (ids, sample_weights))
    found = embedding_bag(nested_ids, weight, mode="sum", per_sample_weights=nested_weights)
    assert torch.equal(found, embedding_bag(ids, weight, offsets[:-1], mode="sum", per_sample_weights=sample_weights))


@pytest.mark.parametrize("wrong", [-1, ROWS, 2**32 + 1, 2**63 - 1])
@pytest.mark.parametrize("position", [0, SHARE + 20, -1])
def test_an_id_out_of_range(wrong, position):
    ids, offsets = bags("cpu")
    ids[position] = wrong
    with pytest.raises(RuntimeError, match=f"id {wrong} is out of range") as raised:
        embedding_bag(ids, torch.randn(ROWS, WIDTH), offsets)
    assert isinstance(raised.value, IndexError)


@pytest.mark.parametrize(
    ("offsets", "place"), [([1, 2], 0), ([0, 601], 1), ([0, 500, 3], 2), ([0, -5, 3], 1), ([0, 2**62, 3], 1)]
)
@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("mode", ["mean", "max"])
def test_wrong_offsets(offsets, place, closed, mode):
    ids, weight = torch.randint(ROWS, (600,)), torch.randn(ROWS, WIDTH)
    with pytest.raises(RuntimeError, match=rf"offsets\[{place}\] is {offsets[place]}"):
        embedding_bag(ids, weight, torch.tensor(offsets), mode=mode, include_last_offset=closed)


IDS, START = torch.tensor([[1, 2]]), torch.tensor([0])


@pytest.mark.parametrize(
    ("error", "changes"),
    [
        (ValueError, {"input": IDS[None]}),
        (ValueError, {"input": IDS[0]}),
        (ValueError, {"offsets": START}),
        (ValueError, {"input": IDS[0], "offsets": START[None]}),
        (ValueError, {"weight": torch.ones(3)}),
        (ValueError, {"mode": "min"}),
        (ValueError, {"mode": "max", "scale_grad_by_freq": True}),
        (ValueError, {"mode": "sum", "per_sample_weights": torch.ones(2)}),
        (NotImplementedError, {"per_sample_weights": torch.ones(1, 2)}),
        (RuntimeError, {"mode": "sum", "per_sample_weights": IDS.double()}),
        (RuntimeError, {"input": IDS.float()}),
        (RuntimeError, {"input": IDS[0], "offsets": START.float()}),
        (RuntimeError, {"input": IDS[0], "offsets": START[:0], "include_last_offset": True}),
        (RuntimeError, {"weight": torch.ones(3, 3).long()}),
        (RuntimeError, {"padding_idx": ROWS}),
        (RuntimeError, {"sparse": True, "scale_grad_by_freq": True}),
    ],
)
def test_errors_are_torchs(error, changes):
    for function in (F.embedding_bag, embedding_bag):
        with pytest.raises(error):
            function(
                **{"input": IDS, "weight": torch.randn(ROWS, WIDTH, requires_grad=True)} | changes
            ).sum().backward()


@pytest.mark.parametrize("sparse", [False, True])
def test_compiles(sparse, device):
    def bag(ids, offsets, weight, sample_weights):
        return embedding_bag(ids, weight, offsets, None, 2, False, "sum", sparse, sample_weights, True, 7)

    ids, offsets = bags(device, closed=True)
    assert_compiles(bag, ids, offsets, torch.randn(ROWS, WIDTH, device=device), torch.randn(len(ids), device=device))
