"""Runs docs/sparse.md: its examples, and every row of its table of operations."""

import re
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tests.compare import DTYPES, assert_as_accurate
from tests.ops.sparse.masked_dense import FORMS, Form, assert_matches_masked, random_mask, sparse_of, stored

PAGE = (Path(__file__).parents[3] / "docs" / "sparse.md").read_text()
ROWS = {
    name: rest
    for name, *rest in re.findall(r"^\| (.+?) \| `(tw\.ops\.sparse\..+?)` \| `(.+?)` \| (.+?) \|$", PAGE, re.MULTILINE)
}
PROMISED = (
    "add, subtract, multiply, divide, sparse @ sparse, sum, transpose, reshape, slice, coalesce, mask_as, cast, "
    "is_same_shape, pca_lowrank, sin, tan, asin, atan, sinh, tanh, asinh, atanh, sqrt, square, log1p, expm1, abs, neg, "
    "pow, deg2rad, rad2deg, isnan, relu, relu6, leaky_relu"
).split(", ")
# From the dense equivalent and the patterns of x and y.
PATTERNS = {
    "those of `x`": lambda dense, x, y: x,
    "those of `x`, which `y` must share": lambda dense, x, y: x,
    "those of `x` or `y`": lambda dense, x, y: x | y,
    "those of both `x` and `y`": lambda dense, x, y: x & y,
    "wherever entries land": lambda dense, x, y: dense(x.double(), y.double(), None) != 0,
}
RANGES = {"sqrt": (0.1, 4), "relu6": (-4, 10), "divide": (0.5, 2)}


def function_of(expression):
    return eval(f"lambda x, y=None, d=None: {expression}", {"tw": tw, "torch": torch})


def test_the_examples_run():
    blocks, names = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL), {}
    assert len(blocks) >= 5
    for block in blocks:
        exec(block, names)


def test_the_table_has_every_operation():
    assert list(ROWS) == PROMISED


@pytest.mark.parametrize("layout", ["coo", "csr"])
@pytest.mark.parametrize("name", [name for name in ROWS if name not in ("is_same_shape", "pca_lowrank")])
def test_a_row_matches_its_dense_equivalent(name, layout, device):
    ours, theirs = map(function_of, ROWS[name][:2])
    low, high = RANGES.get(name, (-0.9, 0.9))
    forms = [form for key, form in FORMS.items() if key.startswith(layout)]
    cases = [*((dtype, 0.5) for dtype in DTYPES), (torch.float32, 0)]
    for form in (form for form in forms if not (form.dense_dim and "@" in name)):
        for number, (dtype, density) in enumerate(cases):
            x = random_mask(form, (5, 6), density, device)
            y = x if name == "divide" else random_mask(form, (6, 4) if "@" in name else (5, 6), density, device)
            operands = [
                (torch.empty(mask.shape, device=device).uniform_(low, high).to(dtype), mask, kind)
                for mask, kind in ((x, form), (y, form), (torch.ones_like(x), None))
            ]
            if name == "isnan":
                operands[0][0][..., ::2] = torch.nan
            pattern = PATTERNS[ROWS[name][2]](theirs, x, y)
            grad_form = Form(torch.sparse_coo, shuffled=True) if number % 2 else None
            result = assert_matches_masked(ours, theirs, operands, pattern, grad_form)
            even = pattern.sum((-2, -1)).unique().numel() == 1
            assert result.layout == (form.layout if even else torch.sparse_coo)
            assert result.is_sparse or result.col_indices().dtype == form.index_dtype


@pytest.mark.parametrize("form", FORMS)
def test_the_row_of_is_same_shape(form, device):
    ours, theirs = map(function_of, ROWS["is_same_shape"][:2])
    masks = [random_mask(FORMS[form], matrix, 0.5, device) for matrix in ((5, 6), (5, 6), (6, 5))]
    x, *others = (sparse_of(mask.float(), mask, FORMS[form]) for mask in masks)
    assert [ours(x, y) for y in others] == [theirs(masks[0], y) for y in masks[1:]] == [True, False]
    assert [ours(x, y) for y in masks[1:]] == [True, False]


@pytest.mark.parametrize("form", [key for key, form in FORMS.items() if not form.dense_dim])
@pytest.mark.parametrize(
    ("dtype", "matrix"), [(torch.float64, (9, 6)), (torch.float64, (6, 9)), (torch.bfloat16, (9, 6))]
)
def test_the_row_of_pca_lowrank(form, dtype, matrix, device):
    ours, theirs = map(function_of, ROWS["pca_lowrank"][:2])
    mask = random_mask(FORMS[form], matrix, 0.7, device)
    dense, weights = (torch.randn(mask.shape, device=device).to(dtype) for _ in range(2))

    def run(function, x):
        torch.manual_seed(1)
        u, s, v = function(x.requires_grad_())
        assert u.dtype == s.dtype == v.dtype == x.dtype
        # The signs of singular vectors are arbitrary, and cancel in these.
        ((u.double() @ v.double().mT * weights).sum() + s.sum()).backward()
        return s.detach(), (u * u).detach(), (v * v).detach(), torch.where(mask, stored(x.grad)[0], 0)

    x = sparse_of(dense, mask, FORMS[form])
    found = run(ours, x)
    assert x.grad.layout == x.layout and torch.equal(stored(x.grad)[1], mask)
    # Torch has no 16-bit form, and draws other numbers in float64 than in float32.
    wide = torch.promote_types(dtype, torch.float32)
    for result, exact in zip(found, run(theirs, (dense * mask).to(wide)), strict=True):
        if dtype == torch.float64:
            torch.testing.assert_close(result, exact, rtol=1e-9, atol=1e-9)
        else:
            assert_as_accurate(result, exact.to(dtype), exact.double())
