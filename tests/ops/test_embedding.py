import math
import mmap
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.compare import DTYPES, assert_as_accurate, assert_matches_torch
from tilewright.ops import embedding, embedding_bag

ROWS, WIDTH = 50, 20


def assert_same(ids, weight, grad=None, **options):
    assert_matches_torch(partial(embedding, ids, **options), partial(F.embedding, ids, **options), weight, grad=grad)


def sparse_gradient(function, ids, weight, grad, **options):
    weight = weight.detach().requires_grad_()
    function(ids, weight, sparse=True, **options).backward(grad)
    return weight.grad


def assert_same_entries(found, expected):
    assert (found.layout, found.shape, found.is_coalesced()) == (
        expected.layout,
        expected.shape,
        expected.is_coalesced(),
    )
    assert torch.equal(found._indices(), expected._indices())
    assert torch.equal(found._values(), expected._values())


def assert_same_when_sparse(weight):
    ids = torch.randint(ROWS, (70,), device=weight.device)
    assert torch.equal(embedding(ids, weight), weight[ids])
    grad = torch.randn_like(weight[ids])
    found = sparse_gradient(embedding, ids, weight, grad, padding_idx=3)
    assert torch.equal(found._indices()[0], ids[ids != 3])
    assert torch.equal(found._values(), grad[ids != 3])


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(dtype, device):
    assert_same_when_sparse(torch.randn(ROWS, WIDTH, dtype=dtype, device=device))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (131,), (2, 3, 4)])
@pytest.mark.parametrize("padding_idx", [None, 0, -1])
def test_shapes_and_padding(shape, padding_idx, device):
    ids, weight = torch.randint(5, shape, device=device), torch.randn(5, WIDTH, device=device)
    assert_same(ids, weight, padding_idx=padding_idx)
    assert_same(ids, weight, padding_idx=padding_idx, scale_grad_by_freq=True)
    grad = torch.randn(*shape, WIDTH, device=device)
    expected = sparse_gradient(F.embedding, ids.view(-1), weight, grad.view(-1, WIDTH), padding_idx=padding_idx)
    assert_same_entries(sparse_gradient(embedding, ids, weight, grad, padding_idx=padding_idx), expected)


@pytest.mark.parametrize("width", [0, 1, 300])
def test_widths(width, device):
    assert_same_when_sparse(torch.randn(ROWS, width, device=device))


def test_any_strides_and_int32(device):
    ids = torch.randint(ROWS, (9, 14), device=device, dtype=torch.int32)[:, ::2].t()
    weight = torch.randn(WIDTH, ROWS, device=device).t()
    for grad in (
        torch.ones((), device=device).expand(7, 9, WIDTH),
        torch.randn(WIDTH, 9, 7, device=device).permute(2, 1, 0),
    ):
        assert_same(ids, weight, grad, padding_idx=3)
        for padding_idx in (None, 3):
            found, expected = (
                sparse_gradient(f, ids, weight, grad, padding_idx=padding_idx) for f in (embedding, F.embedding)
            )
            assert_same_entries(found, expected)


def test_jagged_ids(device):
    ids = torch.nested.nested_tensor([torch.tensor([1, 2]), torch.tensor([4])], layout=torch.jagged, device=device)
    weight = torch.randn(ROWS, WIDTH, device=device)
    found, expected = embedding(ids, weight), F.embedding(ids, weight)
    assert found.shape == expected.shape
    assert torch.equal(found.values(), expected.values())


def test_rows_beyond_32_bit_offsets():
    memory = mmap.mmap(-1, (2**31 + 64) * 2, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000)  # MAP_NORESERVE
    weight = torch.frombuffer(memory, dtype=torch.bfloat16).view(-1, 64)
    weight[-1] = 3
    ids = torch.tensor([0, 2**25], dtype=torch.int32)
    assert embedding(ids, weight).tolist() == [[0] * 64, [3] * 64]
    assert embedding_bag(ids[None], weight).tolist() == [[1.5] * 64]


def test_a_sparse_step_touches_nothing_of_the_tables_size(device):
    weight = torch.ones(1, WIDTH, device=device).expand(2**40, WIDTH).requires_grad_()
    ids = torch.tensor([[5, 2**40 - 1, 5]], device=device)
    (embedding(ids, weight, sparse=True).sum() + embedding_bag(ids, weight, mode="max", sparse=True).sum()).backward()
    grad = weight.grad.coalesce()
    assert grad.indices().tolist() == [[5, 2**40 - 1]]
    assert grad.values().tolist() == [[3] * WIDTH, [1] * WIDTH]


@pytest.mark.parametrize("norm_type", [2.0, 1.0, 0.0, 3.5, -1.0, math.inf, -math.inf])
def test_max_norm(norm_type, device):
    ids, weight = torch.randint(ROWS, (70,), device=device), torch.randn(ROWS, WIDTH, device=device)
    weight[::3, 1] = 0
    weight[ids[0], 2] = math.nan
    max_norm = float(weight.norm(norm_type, 1).nanmean())
    tables = weight.clone(), weight.clone(), weight.double()
    outputs = [
        f(ids, table, None, max_norm, norm_type)
        for f, table in zip((embedding, F.embedding, F.embedding), tables, strict=True)
    ]
    assert_as_accurate(*outputs)
    assert_as_accurate(*tables)
    untouched = (tables[1] == weight).all(1)
    assert 0 < untouched.sum() < ROWS - 1
    assert torch.equal(tables[0][untouched], weight[untouched])


def test_max_norm_invalidates_a_saved_weight(device):
    weight = torch.randn(ROWS, WIDTH, device=device, requires_grad=True)
    squares = weight * weight
    embedding(torch.tensor([1], device=device), weight, max_norm=1.0)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        squares.sum().backward()


@pytest.mark.parametrize("by_frequency", [False, True])
def test_second_derivative(by_frequency, device):
    ids, weight = torch.tensor([1, 2, 1, 0], device=device), torch.randn(3, WIDTH, dtype=torch.float64, device=device)
    lookup = partial(embedding, ids, padding_idx=0, scale_grad_by_freq=by_frequency)
    assert torch.autograd.gradgradcheck(lookup, weight.requires_grad_(), fast_mode=True)


@pytest.mark.parametrize("wrong", [-1, ROWS, 2**32 + 1, -(2**63)])
@pytest.mark.parametrize("max_norm", [None, 1.0])
def test_an_id_out_of_range(wrong, max_norm):
    with pytest.raises(IndexError, match=f"id {wrong} is out of range for a table of {ROWS} rows"):
        embedding(torch.tensor([0, wrong]), torch.randn(ROWS, WIDTH), max_norm=max_norm)


IDS, WEIGHT = torch.tensor([1, 2]), torch.randn(ROWS, WIDTH, requires_grad=True)


@pytest.mark.parametrize(
    ("error", "arguments"),
    [
        (TypeError, ([1], WEIGHT)),
        (TypeError, (IDS, None)),
        (RuntimeError, (IDS.float(), WEIGHT)),
        (RuntimeError, (IDS.short(), WEIGHT)),
        (RuntimeError, (IDS, WEIGHT[0])),
        (RuntimeError, (IDS, WEIGHT[:0])),
        (AssertionError, (IDS, WEIGHT, ROWS)),
        (AssertionError, (IDS, WEIGHT, -ROWS - 1)),
        (RuntimeError, (IDS, WEIGHT, None, None, 2.0, True, True)),
    ],
)
def test_errors_are_torchs(error, arguments):
    for function in (F.embedding, embedding):
        with pytest.raises(error):
            function(*arguments).sum().backward()


@pytest.mark.parametrize("padding_idx", [None, 2])
def test_sparse_compiles(padding_idx, device):
    torch.compiler.reset()
    ids, weight, grad = (
        torch.randint(4, (9,), device=device),
        torch.randn(ROWS, WIDTH, device=device),
        torch.randn(9, WIDTH, device=device),
    )
    compiled = torch.compile(embedding, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_entries(
        *(sparse_gradient(f, ids, weight, grad, padding_idx=padding_idx) for f in (compiled, F.embedding))
    )


def test_a_sparse_gradient_shares_no_memory(device):
    first, second = (torch.randn(9, 4, device=device, requires_grad=True) for _ in range(2))
    ids, grad = torch.tensor([3, 5], device=device), torch.ones(2, 4, device=device)
    (embedding(ids, first, sparse=True) + embedding(ids, second, sparse=True)).backward(grad)
    for tensor in (ids, grad, first.grad._values()):
        tensor.zero_()
    assert second.grad._indices().tolist() == [[3, 5]]
    assert second.grad._values().eq(1).all()


@pytest.mark.parametrize("max_norm", [None, 100.0])
def test_tables_that_share_a_plan_each_end_at_their_own_last_row(max_norm):
    whole = torch.randn(1055, 4)
    for rows in (1055, 1024, 1030):
        ids = torch.arange(rows).flip(0)
        assert torch.equal(embedding(ids, whole[:rows], max_norm=max_norm), whole[:rows].flip(0))
        with pytest.raises(IndexError, match=f"id {rows} is out of range for a table of {rows} rows"):
            embedding(ids + 1, whole[:rows], max_norm=max_norm)
