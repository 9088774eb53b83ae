from functools import partial

import pytest
import torch

from tests.compare import DTYPES, assert_compiles, assert_matches_torch
from tilewright.ops import sparse
from tilewright.ops.sparse import Pattern
from tilewright.runtime.settings import tiles_for
from tilewright.runtime.targets import GPU_TARGETS

REDUCTIONS = ["sum", "mean", "max"]


@pytest.fixture
def mask(device):
    """With an empty row, a full one and an empty column."""
    mask = torch.rand(30, 70, device=device) < 0.1
    mask[1], mask[2], mask[:, 3] = False, True, False
    return mask


def dense_aggregate(mask, reduce, values, x):
    dtype, (rows, columns) = x.dtype, mask.nonzero().T
    wide = torch.promote_types(dtype, torch.float32)
    messages = x.to(wide)[columns] * values.to(wide).view(*values.shape, *[1] * (x.dim() - values.dim()))
    if reduce == "max":
        everywhere = messages.new_full((*mask.shape, *x.shape[1:]), -torch.inf).index_put((rows, columns), messages)
        return everywhere.max(1).values.nan_to_num(torch.nan, torch.inf, 0).to(dtype)
    sums = messages.new_zeros(len(mask), *x.shape[1:]).index_add(0, rows, messages)
    return (sums / mask.sum(1).clamp(min=1).view(-1, *[1] * (x.dim() - 1)) if reduce == "mean" else sums).to(dtype)


def check(mask, reduce, values, x):
    pattern = Pattern.from_dense(mask)
    ours = lambda values, x: sparse.aggregate((pattern, values), x, reduce)  # noqa: E731
    assert_matches_torch(ours, partial(dense_aggregate, mask, reduce), values, x)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("heads", [(), (3,)], ids=str)
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_aggregate(mask, device, reduce, heads, dtype):
    check(
        mask, reduce, *(torch.randn(shape).to(device, dtype) for shape in ((int(mask.sum()), *heads), (70, *heads, 19)))
    )


@pytest.mark.parametrize("shape", [(70,), (70, 300), (70, 0)], ids=str)
@pytest.mark.parametrize("target", [None, "sm_90"])
def test_maxima_of_any_width(mask, device, shape, target):
    with tiles_for(GPU_TARGETS[target] if target else None):
        check(mask, "max", torch.randn(int(mask.sum()), device=device), torch.randn(shape, device=device))


@pytest.mark.parametrize("target", [None, "sm_90"])
def test_the_first_of_equal_maxima_gets_the_gradient_and_nan_wins(mask, device, target):
    x = torch.randint(-3, 0, (70, 19), device=device).float()
    x[5, 0] = x[9, 0] = torch.nan
    with tiles_for(GPU_TARGETS[target] if target else None):
        out = sparse.aggregate(Pattern.from_dense(mask), x.requires_grad_(), "max")
        (grad,) = torch.autograd.grad(out.sum(), x)
    expected = dense_aggregate(mask, "max", torch.ones(int(mask.sum()), device=device), x)
    torch.testing.assert_close(out, expected, equal_nan=True)
    assert torch.equal(grad[:, 1:], torch.autograd.grad(expected.sum(), x)[0][:, 1:])


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_a_sparse_tensor_and_a_bare_pattern(mask, device, reduce, layout):
    ones = torch.ones(int(mask.sum()), device=device)
    for graph in (mask.float().to_sparse(layout=layout), Pattern.from_dense(mask)):
        ours, theirs = partial(sparse.aggregate, graph, reduce=reduce), partial(dense_aggregate, mask, reduce, ones)
        assert_matches_torch(ours, theirs, torch.randn(70, 19, device=device))


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_no_edges(device, reduce):
    pattern = Pattern.from_edges(torch.zeros(2, 0, dtype=torch.int64, device=device), 3)
    x = torch.randn(3, 19, device=device, requires_grad=True)
    out = sparse.aggregate(pattern, x, reduce)
    assert out.shape == (3, 19) and not out.any() and not torch.autograd.grad(out.sum(), x)[0].any()


def graph_attention(pattern, q, k, v):
    return sparse.aggregate(sparse.softmax((pattern, sparse.edge_dot(pattern, q, k))), v)


def test_attention_with_several_heads(mask, device):
    def dense(q, k, v):
        heads = (x.transpose(0, 1) for x in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(*heads, mask, scale=1).transpose(0, 1)

    inputs = [torch.randn(nodes, 3, 19, dtype=torch.float64, device=device) for nodes in (30, 70, 70)]
    assert_matches_torch(partial(graph_attention, Pattern.from_dense(mask)), dense, *inputs)


def test_softmax_of_several_heads_along_columns(mask, device):
    pattern, values = Pattern.from_dense(mask), torch.randn(int(mask.sum()), 3, device=device)
    expected = torch.stack([sparse.softmax((pattern, head), 0)[1] for head in values.T], 1)
    torch.testing.assert_close(sparse.softmax((pattern, values), 0)[1], expected)


def test_a_layer_compiles_whole(mask, device):
    pattern = Pattern.from_dense(mask)

    def layer(q, k, v):
        return (
            graph_attention(pattern, q, k, v)
            + sparse.aggregate(pattern, k, "max")
            + sparse.aggregate(pattern, v, "mean")
        )

    assert_compiles(layer, *(torch.randn(nodes, 3, 19, device=device) for nodes in (30, 70, 70)))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_an_edge_list_in_any_order_with_repeats(device, dtype):
    edges = torch.tensor([[99_999, 0, 99_999, 0], [5, 99_998, 5, 1]], dtype=dtype, device=device)
    pattern = Pattern.from_edges(edges, 100_000)
    assert pattern.shape == (100_000, 100_000) and pattern.edges().tolist() == [[0, 0, 99_999], [1, 99_998, 5]]
    assert pattern.entries_of(edges).tolist() == [2, 1, 2, 0]
    for absent in ([[1], [1]], [[99_999], [6]]):
        with pytest.raises(IndexError, match="lacks the edge"):
            pattern.entries_of(torch.tensor(absent, device=device))


@pytest.mark.parametrize(
    ("edges", "shape", "error", "message"),
    [
        (torch.tensor([[0], [3]]), (4, 3), IndexError, "index 3 in dimension 1"),
        (torch.tensor([[-1], [0]]), 3, IndexError, "index -1"),
        (torch.zeros(3, 2, dtype=torch.int64), 3, ValueError, r"\(2, count\)"),
        (torch.zeros(2, 2), 3, TypeError, "int32 or int64"),
        (torch.tensor([[0], [0]]), (3, 3, 3), ValueError, "one size or two"),
    ],
)
def test_bad_edge_lists(edges, shape, error, message):
    with pytest.raises(error, match=message):
        Pattern.from_edges(edges, shape)


def test_operands_that_do_not_fit():
    pattern = Pattern.from_dense(torch.ones(2, 3))
    with pytest.raises(RuntimeError, match="each of its columns"):
        sparse.aggregate(pattern, torch.ones(2, 4))
    with pytest.raises(RuntimeError, match="as many heads"):
        sparse.aggregate((pattern, torch.ones(6, 2)), torch.ones(3, 4))
    with pytest.raises(ValueError, match="sum, mean, max"):
        sparse.aggregate(pattern, torch.ones(3, 4), "min")
    with pytest.raises(RuntimeError, match="must both be"):
        sparse.edge_dot(pattern, torch.ones(2, 4), torch.ones(3, 5))
