import pytest
import torch

from tests.compare import DTYPES, assert_compiles, assert_matches_torch
from tests.ops.sparse.matrix_samples import (
    FORMS,
    LargestDense,
    filled,
    in_form,
    random_mask,
    skewed_mask,
    stored_values,
)
from tilewright.ops.sparse import Pattern, addmm, masked_matmul, matmul, mv
from tilewright.ops.sparse.products_operators import index_tensors

# Each tile width is a compilation, so most tests keep to widths from 17 to 32.
WIDTH = 18


@pytest.fixture
def randn(device):
    return lambda *shape, dtype=torch.float64: torch.randn(shape, device=device).to(dtype)


def compare(ours, theirs, form, mask, *dense):
    """Both functions take the sparse matrix, in its form or filled with zeros, and then the dense tensors."""
    values = torch.randn(int(mask.sum()), device=mask.device).to(dense[0].dtype)
    assert_matches_torch(
        lambda values, *rest: ours(in_form(form, mask, values), *rest),
        lambda values, *rest: theirs(filled(mask, values), *rest),
        values,
        *dense,
    )


def flipped(function):
    return lambda sparse, dense: function(dense, sparse)


@pytest.mark.parametrize("form", FORMS)
def test_matmul_on_either_side_broadcasts(device, randn, form):
    batches = [((), ()), ((3,), (3,)), ((3,), ()), ((), (3,)), ((2, 1), (2, 3)), ((1, 2), (3, 1)), ((2,), (3, 2))]
    for density in (0, 0.3):
        for sparse_batch, dense_batch in batches:
            mask = random_mask((*sparse_batch, 6, 7), device, density, even="csr" in form)
            width = WIDTH // 3 if 3 in dense_batch and 3 not in sparse_batch else WIDTH
            compare(matmul, torch.matmul, form, mask, randn(*dense_batch, 7, width))
            compare(flipped(matmul), flipped(torch.matmul), form, mask, randn(*dense_batch, width, 6))


@pytest.mark.parametrize("form", FORMS)
def test_masked_matmul_broadcasts(device, randn, form):
    batches = [((), (), ()), ((3,), (3,), (3,)), ((3,), (), (3,)), ((), (3,), ()), ((2, 1), (3,), (2, 1))]
    for density in (0, 0.3):
        for mask_batch, a_batch, b_batch in batches:
            mask = random_mask((*mask_batch, 6, 7), device, density, even="csr" in form)
            whole = mask.expand(*torch.broadcast_shapes(mask_batch, a_batch, b_batch), 6, 7)
            sparse = in_form(form, mask, torch.zeros(int(mask.sum()), device=device))
            a, b = randn(*a_batch, 6, WIDTH), randn(*b_batch, WIDTH, 7)
            assert form == "pair" or masked_matmul(a, b, sparse).layout == sparse.layout
            assert_matches_torch(
                lambda a, b, sparse=sparse, whole=whole: stored_values(masked_matmul(a, b, sparse), whole),
                lambda a, b, whole=whole: (a @ b).expand(whole.shape)[whole],
                a,
                b,
            )


def test_vectors(device, randn):
    for shape in [(6, 7), (3, 6, 7)]:
        mask = random_mask(shape, device)
        compare(mv, torch.matmul, "coo", mask, randn(7))
        compare(flipped(matmul), flipped(torch.matmul), "coo", mask, randn(6))


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_rows_that_are_split_among_programs(device, randn, dtype):
    mask = skewed_mask(device)
    compare(matmul, torch.matmul, "pair", mask, randn(1500, WIDTH, dtype=dtype))
    compare(flipped(matmul), flipped(torch.matmul), "pair", mask.T, randn(WIDTH, 1500, dtype=dtype))


def test_wide_float32_operands(device, randn):
    compare(matmul, torch.matmul, "csr", random_mask((40, 50), device), randn(50, 300, dtype=torch.float32))


def test_any_strides(device, randn):
    mask = random_mask((6, 7), device)
    pattern, values = Pattern.from_dense(mask), randn(2 * int(mask.sum()))[::2]
    for x in (randn(WIDTH, 7).T, randn(14, 2 * WIDTH)[::2, ::2], randn(7, 40)[:, 3:21], randn(1, WIDTH).expand(7, -1)):
        for grad in (randn(1, 1).expand(6, WIDTH), randn(WIDTH, 6).T):
            assert_matches_torch(
                lambda v, x: matmul((pattern, v), x), lambda v, x: filled(mask, v) @ x, values, x, grad=grad
            )


def test_empty_dimensions(device, randn):
    for shape, width in [((0, 5), WIDTH), ((5, 0), WIDTH), ((4, 5), 0), ((0, 4, 5), WIDTH)]:
        mask = random_mask(shape, device)
        compare(matmul, torch.matmul, "coo", mask, randn(shape[-1], width))
        compare(flipped(matmul), flipped(torch.matmul), "coo", mask, randn(width, shape[-2]))


def test_addmm(device, randn):
    mask = random_mask((6, 7), device)
    for shape in [(WIDTH,), (6, 1), (6, WIDTH), ()]:
        compare(
            lambda s, x, c: addmm(c, s, x, beta=0.3, alpha=-1.7),
            lambda s, x, c: torch.addmm(c, s, x, beta=0.3, alpha=-1.7),
            "coo",
            mask,
            randn(7, WIDTH),
            randn(*shape),
        )
    batched = random_mask((2, 6, 7), device)
    compare(
        lambda s, x, c: addmm(c, x, s), lambda s, x, c: c + x @ s, "coo", batched, randn(2, WIDTH, 6), randn(2, 1, 7)
    )
    sparse, x = (randn(6, 7) * mask).to_sparse(), randn(7, WIDTH)
    assert torch.equal(addmm(randn(WIDTH) * torch.nan, sparse, x, beta=0), matmul(sparse, x))


def test_more_than_one_sparse_operand(device, randn):
    a, b, c = (randn(WIDTH, WIDTH) * random_mask((WIDTH, WIDTH), device) for _ in range(3))
    torch.testing.assert_close(matmul(a.to_sparse(), b.to_sparse()).to_dense(), a @ b)
    for third, second in ((c.to_sparse(), b.to_sparse()), (c, b.to_sparse()), (c.to_sparse(), b)):
        for beta in (0, 2):
            found = addmm(third, a.to_sparse(), second, beta=beta, alpha=3)
            assert found.is_sparse == (third.is_sparse and second.is_sparse)
            torch.testing.assert_close(found.to_dense(), beta * c + 3 * a @ b)


def test_absent_entries_never_meet_nan(device, randn):
    x = randn(3, WIDTH)
    x[0] = torch.nan
    sparse = torch.tensor([[0.0, 1, 0], [0, 0, 0], [1, 0, 0]], device=device).double().to_sparse()
    torch.testing.assert_close(matmul(sparse, x), torch.stack((x[1], 0 * x[1], x[0])), equal_nan=True)


def test_a_huge_matrix_has_a_gradient_of_ten_entries(device, randn):
    size, places = 100_000, torch.arange(10, device=device) * 9999
    leaf = torch.sparse_coo_tensor(torch.stack((places, places)), randn(10), (size, size), check_invariants=True)
    leaf, x = leaf.to_sparse_csr().requires_grad_(), randn(size).requires_grad_()
    with LargestDense(2 * size):
        mv(leaf, x).sum().backward()
    assert leaf.grad.layout == torch.sparse_csr
    assert torch.equal(leaf.grad.values(), x[places])


def test_offsets_beyond_32_bits(device):
    x = torch.empty(2**31 + WIDTH, dtype=torch.bfloat16, device=device).as_strided((3, WIDTH), (2**30, 1))
    x[2] = 3
    pattern = Pattern(*torch.tensor([0, 1, 2], dtype=torch.int32, device=device).split(2), (1, 3))
    assert matmul((pattern, x.new_ones(1)), x).tolist() == [[3] * WIDTH]


@pytest.mark.parametrize("form", ["coo", "pair"])
def test_second_derivatives(device, randn, form):
    mask = random_mask((4, 5), device, 0.5)

    def function(values, a, b):
        sparse = in_form(form, mask, values)
        return matmul(masked_matmul(matmul(sparse, b), b.T, sparse), b) * a

    def dense(values, a, b):
        return ((filled(mask, values) @ b) @ b.T * mask) @ b * a

    def gradient(function):
        return lambda *inputs: torch.autograd.grad(function(*inputs).square().sum(), inputs[2], create_graph=True)[0]

    inputs = [each.requires_grad_() for each in (randn(int(mask.sum())), randn(4, WIDTH), randn(5, WIDTH))]
    found, expected = (torch.autograd.grad(gradient(each)(*inputs).sum(), inputs) for each in (function, dense))
    torch.testing.assert_close(found, expected)


def test_autocast_keeps_the_gradient_of_the_values_in_float32(device):
    pattern, values = Pattern.from_dense(torch.eye(2, device=device)), torch.ones(2, device=device, requires_grad=True)
    x = torch.ones(2, WIDTH, device=device)
    x[:, 0] = 256
    with torch.autocast(device.type, torch.bfloat16):
        out = matmul((pattern, values), x)
        assert out.dtype == masked_matmul(x, x.T, pattern)[1].dtype == torch.bfloat16
    out.sum().backward()
    assert values.grad.tolist() == [255 + WIDTH] * 2


def test_operators_pass_opcheck(device, randn):
    pattern = Pattern.from_dense(random_mask((6, 7), device))
    values, a, b = (each.requires_grad_() for each in (randn(pattern.nnz), randn(1, 6, WIDTH), randn(1, 7, WIDTH)))
    operators, indices = torch.ops.tilewright, index_tensors(pattern)
    torch.library.opcheck(operators.sparse_multiply, (*indices, values, a, b, 7, True, True, 2.0, 0.5))
    torch.library.opcheck(operators.sparse_sample, (*indices, a, b, 1.0, torch.float64))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiles_whole(device, randn, backend):
    pattern = Pattern.from_dense(random_mask((6, 7), device))

    def function(values, a, b):
        sampled = masked_matmul(a, b.T, pattern)
        return addmm(a, sampled, matmul(a.mT, (pattern, values)).mT, beta=2)

    assert_compiles(function, randn(pattern.nnz), randn(2, 6, WIDTH), randn(7, WIDTH), backend=backend)


def test_new_patterns_do_not_compile_again(device, randn):
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(matmul, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for size in range(8, 14):
        pattern = Pattern.from_dense(random_mask((size, size + 1), device, 0.5))
        sparse, x = (pattern, randn(pattern.nnz)), randn(size + 1, WIDTH)
        assert torch.equal(compiled(sparse, x), matmul(sparse, x))
    assert len(graphs) <= 2


def test_bad_arguments():
    sparse, x = torch.eye(3).to_sparse(), torch.ones(3, 3)
    for error, message, call in [
        (TypeError, "an operand must be a sparse", lambda: matmul(x, x)),
        (TypeError, "other must be a Tensor", lambda: matmul(sparse, 2)),
        (RuntimeError, "cannot be multiplied", lambda: matmul(sparse, x[:2])),
        (RuntimeError, "same dtype", lambda: matmul(sparse, x.double())),
        (NotImplementedError, "must be float32", lambda: matmul(sparse.long(), x.long())),
        (RuntimeError, "do not broadcast", lambda: matmul(torch.ones(2, 3, 3).to_sparse(), torch.ones(3, 3, 3))),
        (RuntimeError, "one dimension", lambda: mv(sparse, x)),
        (RuntimeError, "does not broadcast", lambda: addmm(torch.ones(2), sparse, x)),
        (RuntimeError, r"must be \(..., M, K\)", lambda: masked_matmul(x[:2], x, sparse)),
        (TypeError, "mask must be a sparse", lambda: masked_matmul(x, x, x)),
        (RuntimeError, "needs as many values", lambda: matmul((Pattern.from_sparse(sparse), x), x)),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_indices_overwritten_after_the_check_are_not_followed():
    pattern, x = Pattern.from_dense(torch.eye(3)), torch.ones(3, WIDTH, dtype=torch.float64)
    pattern.col_indices[1] = 2**40
    for call in (lambda: matmul((pattern, x[:, 0]), x), lambda: masked_matmul(x, x.T, pattern)):
        with pytest.raises(IndexError, match="out of range"):
            call()


def test_a_constant_csr_matrix_may_be_uncoalesced_but_not_malformed(device, randn):
    mask = random_mask((6, 7), device)
    values = randn(int(mask.sum()))
    sparse = in_form("repeated csr", mask, values)
    assert_matches_torch(lambda x: matmul(sparse, x), lambda x: filled(mask, values) @ x, randn(7, WIDTH))
    for crow, col, error in [([0, 1], [7], IndexError), ([0, 1], [-1], IndexError), ([0, 2], [0], ValueError)]:
        bad = torch.sparse_csr_tensor(crow, col, randn(1), (1, 7), device=device, check_invariants=False)
        with pytest.raises(error, match=r"column|crow_indices"):
            matmul(bad, randn(7, WIDTH))
