"""The operations of the guide's table, beyond the one call that it shows for each."""

import itertools
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.compare import DTYPES
from tests.ops.sparse.masked_dense import FORMS, Form, assert_matches_masked, random_mask, sparse_of, stored
from tilewright.ops import sparse as sp
from tilewright.ops.sparse import binary_products
from tilewright.ops.sparse.binary_products import sparse_sparse_matmul

LAYOUTS = {"coo": torch.sparse_coo, "csr": torch.sparse_csr}
BATCHED = ["coo-batched-uncoalesced", "coo-hybrid-uncoalesced", "csr-batched-int32"]


def operand(form, device, matrix=(4, 6), dtype=torch.float64, density=0.5):
    form = FORMS.get(form, form)
    mask = random_mask(form, matrix, density, device)
    return torch.randn(mask.shape, device=device).to(dtype), mask, form


def dense_operand(shape, device, dtype=torch.float64):
    return (torch.rand(shape, device=device) + 1).to(dtype), torch.ones(shape, dtype=torch.bool, device=device), None


def assert_moves(ours, theirs, *operands):
    pattern = theirs(*(mask.double() for _, mask, _ in operands)) != 0
    return assert_matches_masked(ours, theirs, operands, pattern)


@pytest.mark.parametrize("form", BATCHED)
def test_every_permutation(form, device):
    x = operand(form, device)
    for order in itertools.permutations(range(x[0].dim())):
        assert_moves(lambda x, order=order: sp.transpose(x, order), lambda x, order=order: x.permute(order), x)


@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize("form", BATCHED)
def test_sums_over_every_set_of_dimensions(form, keepdim, device):
    x = operand(form, device, dtype=torch.bfloat16)
    count, sparse = x[0].dim(), x[0].dim() - x[2].dense_dim
    for dims in [None, *(c for n in range(1, count + 1) for c in itertools.combinations(range(count), n))]:
        is_dense = not keepdim and (dims is None or set(range(sparse)) <= set(dims))
        result = assert_matches_masked(
            lambda x, dims=dims: sp.sum(x, axis=dims, keepdim=keepdim),
            lambda x, dims=dims: x.sum(dims, keepdim),
            [x],
            (x[1].sum(dims, keepdim) > 0) | is_dense,
        )
        assert (result.layout == torch.strided) == is_dense


@pytest.mark.parametrize("form", BATCHED)
def test_reshapes_and_slices(form, device):
    x = operand(form, device)
    for shape in [(-1,), (-1, 6), (2, -1, 2, 3), (3, 1, -1), (4, -1)]:
        assert_moves(lambda x, shape=shape: sp.reshape(x, shape), lambda x, shape=shape: x.reshape(shape), x)
    for low, high in [(1, 2), (-100, 100), (-3, -1), (3, 1), (50, 60)]:
        assert_moves(
            lambda x, low=low, high=high: sp.slice(x, [-1, 0], torch.tensor([low, 1]), [high, 2**40]),
            lambda x, low=low, high=high: x[1:, ..., low:high],
            x,
        )


def test_hybrid_tensors_keep_their_blocks(device):
    x = sparse_of(*operand("coo-hybrid-uncoalesced", device))
    results = [sp.reshape(x, (8, 2, 3)), sp.transpose(x, 0, 1), sp.sum(x, 0), sp.relu(x), sp.add(x, x)]
    assert [each.dense_dim() for each in results] == [2, 1, 1, 1, 1]


@pytest.mark.parametrize("form", ["coo-uncoalesced", *BATCHED])
def test_dense_operands_broadcast(form, device):
    x = operand(form, device, dtype=torch.bfloat16)
    for shape in [(), (6,), (4, 1), x[0].shape]:
        both, everywhere = [x, dense_operand(shape, device, torch.bfloat16)], torch.ones_like(x[1])
        assert_matches_masked(sp.multiply, torch.mul, both, x[1])
        assert_matches_masked(sp.multiply, torch.mul, both[::-1], x[1])
        assert_matches_masked(sp.divide, torch.div, both, x[1])
        assert_matches_masked(sp.add, torch.add, both, everywhere)
        assert_matches_masked(sp.subtract, torch.sub, both[::-1], everywhere)
        assert_matches_masked(sp.mask_as, lambda d, x: d.expand_as(x), both[::-1], x[1])
    assert_matches_masked(lambda x: sp.divide(sp.multiply(3, x), 2), lambda x: 3 * x / 2, [x], x[1])
    assert_matches_masked(lambda x: sp.pow(x, -1), lambda x: x**-1, [x], x[1])


def test_operands_of_different_forms(device):
    forms = [Form(torch.sparse_csr, (2,)), Form(torch.sparse_coo, (2,)), FORMS["coo-hybrid-uncoalesced"]]
    for first, second in itertools.permutations(forms, 2):
        x, y = operand(first, device), operand(second, device, dtype=torch.float32)
        assert_matches_masked(lambda x, y: sp.add(x, y, alpha=2), lambda x, y: x + 2 * y, [x, y], x[1] | y[1])
        assert_matches_masked(sp.multiply, torch.mul, [x, y], x[1] & y[1])
        assert_matches_masked(sp.mask_as, lambda x, y: x, [x, y], y[1])


@pytest.mark.parametrize("form", FORMS)
def test_a_tensor_used_several_times(form, device):
    def ours(x):
        y = sp.neg(x)
        return sp.add(sp.sin(x), sp.multiply(y, y))

    for dtype in DTYPES:
        x = operand(form, device, dtype=dtype)
        assert_matches_masked(ours, lambda x: x.sin() + x.neg().square(), [x], x[1])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_tensor_that_changes_while_an_older_graph_lives(layout, device):
    x = torch.tensor([[1.0, 0], [0, 2]], device=device).to_sparse(layout=LAYOUTS[layout]).requires_grad_()
    losses = []
    for change in (lambda: x.values().data.mul_(3), torch.no_grad()(lambda: x.mul_(2)), lambda: None):
        losses.append(sp.sum(sp.multiply(x, x)))
        assert torch.equal(torch.autograd.grad(losses[-1], x)[0].to_dense(), 2 * x.detach().to_dense())
        change()
    assert [loss.item() for loss in losses] == [5, 45, 180]
    alive = weakref.ref(x)
    x = losses = None
    assert alive() is None


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients_reach_the_values_given_to_torchs_constructors(layout, device):
    values = torch.tensor([1.0, 2.0], device=device, requires_grad=True)
    rows, columns = torch.tensor([[0, 1], [1, 0]], device=device)
    if layout == "coo":
        x = torch.sparse_coo_tensor(torch.stack((rows, columns)), values, (2, 2), check_invariants=True)
    else:
        x = torch.sparse_csr_tensor(torch.arange(3, device=device), columns, values, (2, 2), check_invariants=True)
    sp.sum(sp.add(sp.square(x), sp.transpose(x, 0, 1))).backward()
    assert values.grad.tolist() == [3, 5]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_products_broadcast_and_take_vectors(layout, device, monkeypatch):
    monkeypatch.setattr(binary_products, "PRODUCTS_AT_ONCE", 7)
    for left, right in [((), ()), ((3,), ()), ((), (3,)), ((2, 1), (3,))]:
        x, y = operand(Form(LAYOUTS[layout], left), device), operand(Form(LAYOUTS[layout], right), device, (6, 6))
        assert_moves(sparse_sparse_matmul, torch.matmul, x, y)
    vector = torch.randn(6, device=device).double(), torch.arange(6, device=device) != 2, FORMS["coo"]
    for pair in [(vector, y), (y, vector), (vector, vector)]:
        assert_moves(sparse_sparse_matmul, torch.matmul, *pair)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("width", [300, 9000])
def test_products_whose_rows_are_empty_short_and_long(layout, width, device):
    """Small integers, so that the sums are exact. More rows than two programs take in one turn."""
    shares = torch.tensor([0, 0.02, 0.1, 0.9]).repeat(40)[:, None]
    a = torch.randint(1, 4, (160, 50)) * (torch.rand(160, 50) < shares)
    b = torch.randint(1, 4, (50, width)) * (torch.rand(50, width) < 30 / width)
    product = sparse_sparse_matmul(
        *(each.to(device, torch.float32).to_sparse(layout=LAYOUTS[layout]) for each in (a, b))
    )
    expected = (a @ b).to(device, torch.float32).to_sparse(layout=LAYOUTS[layout])
    torch.testing.assert_close(product, expected, rtol=0, atol=0)
    assert torch.equal(product.values(), expected.values()) and (a @ b != 0).sum(1).max() > 256


def test_a_product_resolves_a_lazy_negation_and_refuses_tangents(device):
    pattern, two = sp.Pattern.from_dense(torch.ones(1, 1, device=device)), torch.tensor([2j], device=device)

    def doubled(values):
        return sparse_sparse_matmul((pattern, values), (pattern, two.imag))[1]

    assert doubled(two.conj().imag).tolist() == [-4]
    with pytest.raises(NotImplementedError, match="jvp"), forward_ad.dual_level():
        doubled(forward_ad.make_dual(two.imag.clone(), two.imag.clone()))
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.vmap(doubled)(two.imag[None])


def test_products_keep_entries_that_cancel_and_follow_autocast(device):
    x = torch.tensor([[1.0, 1.0]], device=device).to_sparse().requires_grad_()
    with torch.autocast(device.type, torch.bfloat16):
        product = sparse_sparse_matmul(x, torch.tensor([[1.0], [-1.0]], device=device).to_sparse())
        sp.sum(product).backward()
    assert product.dtype == torch.bfloat16 and product.values().tolist() == [0]
    assert x.grad.dtype == torch.float32 and x.grad.to_dense().tolist() == [[1, -1]]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_second_derivatives(layout, device):
    patterns = [sp.Pattern.from_dense(random_mask(FORMS["csr"], (3, 3), 0.7, device)) for _ in range(2)]

    def chain(*values):
        x, y = (pattern.to_sparse(each, LAYOUTS[layout]) for pattern, each in zip(patterns, values, strict=True))
        z = sparse_sparse_matmul(sp.add(sp.sin(x), y), sp.transpose(x, 0, 1))
        return sp.sum(sp.square(sp.sum(sp.reshape(z, (1, 9)), 1, keepdim=True)))

    values = [torch.randn(each.nnz, dtype=torch.float64, device=device, requires_grad=True) for each in patterns]
    assert torch.autograd.gradgradcheck(chain, values, fast_mode=True)


class NoLargeBuffers(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and not each.is_meta:
                assert (each.numel() if each.layout == torch.strided else each._nnz()) < 10**6, function
        return result


def huge(rows, columns, layout, device):
    indices = torch.stack((rows, columns)).to(device)
    x = torch.sparse_coo_tensor(
        indices, torch.rand(len(rows), device=device) + 1, (10**5, 10**5), check_invariants=True
    )
    return x.coalesce().to_sparse(layout=LAYOUTS[layout]).requires_grad_()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "name", ["unary", "arithmetic", "product", "shapes", "broadcast", "mask_as and cast", "pca_lowrank"]
)
def test_huge_matrices_never_go_dense(name, layout, device):
    x = huge(torch.arange(10) * 11111, torch.arange(10).roll(1) * 11111, layout, device)
    scale = torch.ones(10**5, device=device, requires_grad=True)
    function = {
        "unary": lambda: sp.relu6(sp.sqrt(sp.pow(sp.tanh(x), 2))),
        "arithmetic": lambda: sp.multiply(sp.subtract(x, sp.transpose(x, 0, 1)), sp.divide(x, sp.sqrt(x))),
        "product": lambda: sparse_sparse_matmul(sparse_sparse_matmul(x, x), x),
        "shapes": lambda: sp.sum(sp.reshape(sp.slice(sp.reshape(x, [-1]), [0], [0], [10**11]), (-1, 1)), 1),
        "broadcast": lambda: sp.multiply(x, scale),
        "mask_as and cast": lambda: sp.cast(sp.mask_as(x, sp.coalesce(x)), None, "float64"),
        "pca_lowrank": lambda: sum(each[:1].sum() for each in sp.pca_lowrank(x, 2, niter=1)),
    }[name]
    with NoLargeBuffers():
        result = function()
        (result if result.layout == torch.strided else sp.sum(result)).backward()
    assert x.grad.layout == x.layout and x.grad._nnz() == 10
    assert x.grad._values().isfinite().all() if x.is_sparse else x.grad.values().isfinite().all()


def test_the_gradient_of_a_product_with_a_full_column_stays_small(device):
    steps = torch.arange(2000)
    x, y = huge(steps, steps, "coo", device), huge(steps, 0 * steps, "coo", device)
    with NoLargeBuffers():
        sp.sum(sparse_sparse_matmul(x, y)).backward()
    assert torch.equal(x.grad._values(), y._values()) and torch.equal(y.grad._values(), x._values())


def test_repeats_are_summed_wide_and_before_the_function(device):
    x = torch.sparse_coo_tensor(
        [[1] * 512], [1.0] * 512, (2,), dtype=torch.bfloat16, device=device, check_invariants=True
    )
    assert sp.coalesce(x).values().tolist() == [512] and sp.relu6(x).values().tolist() == [6]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_integers_bools_and_nan(layout, device):
    x = torch.tensor([[torch.nan, 0, torch.nan], [0, 4, torch.nan]], device=device).to_sparse(layout=LAYOUTS[layout])
    assert sp.sum(sp.isnan(x), 0).to_dense().tolist() == [1, 0, 2]
    assert sp.sum(sp.isnan(sp.relu(x))).item() == 3
    assert sp.sum(sp.cast(sp.isnan(x), value_dtype="int8"), dtype=torch.float64).dtype == torch.float64


def test_cast_changes_the_indices_of_csr(device):
    x = operand("csr", device)
    result = assert_matches_masked(lambda x: sp.cast(x, "int32", torch.float64), lambda x: x, [x], x[1])
    assert result.crow_indices().dtype == result.col_indices().dtype == torch.int32


@pytest.mark.parametrize("form", ["coo-uncoalesced", "csr"])
def test_inference_mode(form, device):
    dense, mask, form = operand(form, device)
    x = sparse_of(dense, mask, form)
    with torch.inference_mode():
        result = sp.transpose(sp.add(x, sp.abs(x)), 0, 1)
    torch.testing.assert_close(stored(result)[0], 2 * (dense * mask).relu().T)


def test_unary_functions_do_not_share_a_limit_on_compiled_graphs(device):
    pair = sp.Pattern.from_dense(torch.eye(3, device=device)), torch.rand(3, device=device)
    for name in ("sin", "tan", "asin", "atan", "sinh", "tanh", "asinh", "sqrt", "square", "neg"):
        compiled = torch.compile(getattr(sp, name), fullgraph=True, backend="eager")
        assert torch.equal(compiled(pair)[1], getattr(torch, name)(pair[1]))


def test_pairs_stay_pairs_and_unary_functions_of_them_compile(device):
    dense, mask, _ = operand("csr", device)
    pattern, values = sp.Pattern.from_dense(mask), dense[mask]
    compiled = torch.compile(lambda v: sp.multiply(sp.relu((pattern, v)), 2)[1], fullgraph=True, backend="eager")
    assert torch.equal(compiled(values), 2 * values.relu())
    assert torch.equal(sp.mask_as(dense, pattern)[1], values)
    flipped, moved = sp.transpose((pattern, values), 0, 1)
    assert torch.equal(flipped.to_sparse(moved).to_dense(), (dense * mask).T)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("sp.sin(x.to_dense())", TypeError, "sin: input must be a sparse COO or CSR"),
        ("sp.sum(x.to_sparse_csc())", TypeError, "sparse_csc"),
        ("sp.add(x, 1)", TypeError, "would fill every absent entry"),
        ("sp.add(x, sp.reshape(x, (3, 2)))", RuntimeError, "same shape"),
        ("sp.multiply(x, torch.ones(2))", RuntimeError, "does not broadcast"),
        ("sp.divide(x, x.to_dense().flip(0).to_sparse())", ValueError, "same pattern"),
        ("sp.divide(x.to_dense(), x)", TypeError, "input must be a sparse"),
        ("sparse_sparse_matmul(x, x)", RuntimeError, "cannot be multiplied"),
        ("sparse_sparse_matmul(x, x.double())", RuntimeError, "same dtype"),
        ("sp.sum(x, 2)", IndexError, "out of range"),
        ("sp.sum(x, (0, -2))", RuntimeError, "twice"),
        ("sp.sum(x, 0, torch.float64)", TypeError, "dtype="),
        ("sp.transpose(x, [0])", RuntimeError, "permutation"),
        ("sp.reshape(x, (4, -1))", RuntimeError, "invalid"),
        ("sp.slice(x, [0], [0, 1], [1])", ValueError, "1 axes, 2 starts"),
        ("sp.slice(x, [0], [0.5], [1])", TypeError, "integers"),
        ("sp.cast(x, torch.float16)", TypeError, "value_dtype="),
        ("sp.cast(x, torch.int32)", ValueError, "Only CSR"),
        ("sp.cast(x, None, 'real')", TypeError, "name of one"),
        ("sp.pow(x, torch.ones(2))", TypeError, "exponent"),
        ("sp.pca_lowrank(x, 3)", ValueError, "q must be"),
        ("sp.neg(torch.sparse_coo_tensor([[5]], [1.0], (3,), check_invariants=False))", IndexError, "index 5"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        eval(call, globals(), {"x": torch.tensor([[1.0, 0, 0], [0, 0, 2]]).to_sparse()})
