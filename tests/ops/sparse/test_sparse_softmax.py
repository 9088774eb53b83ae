import pytest
import torch

from tests.compare import DTYPES, assert_compiles, assert_matches_torch
from tests.ops.sparse.matrix_samples import FORMS, filled, in_form, random_mask, skewed_mask, stored_values
from tilewright.ops.sparse import Pattern, softmax


def compare(form, mask, values, dim=-1, **options):
    assert_matches_torch(
        lambda values: stored_values(softmax(in_form(form, mask, values), dim), mask),
        lambda values: filled(mask, values, -torch.inf).softmax(dim)[mask],
        values,
        **options,
    )


def values_for(mask, dtype=torch.float64):
    return (3 * torch.randn(int(mask.sum()), device=mask.device)).to(dtype)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_and_dimension(device, form):
    for shape in [(6, 7), (2, 3, 6, 7), (0, 3)]:
        for density in (0, 0.5):
            mask = random_mask(shape, device, density, even="csr" in form)
            for dim in range(len(shape)):
                compare(form, mask, values_for(mask), dim)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rows_that_are_split_among_programs(device, dtype):
    mask = skewed_mask(device)
    compare("pair", mask, values_for(mask, dtype))


@pytest.mark.parametrize("length", [3, 100, 1500])
def test_infinity_and_nan(device, length):
    x = torch.randn(5, length, dtype=torch.float64, device=device) + 1e4
    x[0, :-1], x[1], x[2, length // 2], x[3, length // 2] = -torch.inf, -torch.inf, torch.nan, torch.inf
    compare("pair", torch.ones_like(x, dtype=torch.bool), x.flatten(), backward=False)


def test_strided_values_and_gradient(device):
    mask = random_mask((6, 7), device)
    values = values_for(mask).repeat(2)[::2]
    compare("pair", mask, values, grad=torch.randn_like(values).repeat(2)[::2])


def test_dtype_and_a_vector(device):
    found = softmax(torch.tensor([0, 2, 2], device=device).to_sparse(), 0, dtype=torch.float64)
    assert (found.dtype, found.to_dense().tolist()) == (torch.float64, [0, 0.5, 0.5])


def test_compiles_whole(device):
    mask = random_mask((2, 6, 7), device)
    pattern, values = Pattern.from_dense(mask), values_for(mask)
    assert_compiles(lambda values: softmax(softmax(softmax((pattern, values)), 1), 0)[1], values)
    torch.library.opcheck(torch.ops.tilewright.sparse_softmax, (pattern.crow_indices, values.requires_grad_()))


def test_errors():
    values = torch.ones(2, dtype=torch.float64, requires_grad=True)
    sparse = Pattern.from_dense(torch.ones(1, 2)), values
    with pytest.raises(IndexError, match="dim must be in the range"):
        softmax(sparse, 2)
    with pytest.raises(TypeError, match="must be a sparse"):
        softmax(values)
    (grad,) = torch.autograd.grad(softmax(sparse)[1][0], values, create_graph=True)
    with pytest.raises(NotImplementedError, match="has no derivative"):
        grad.sum().backward()
