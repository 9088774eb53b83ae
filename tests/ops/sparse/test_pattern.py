import copy
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.ops.sparse.matrix_samples import FORMS, LargestDense, filled, in_form, random_mask, stored_values
from tilewright.ops.sparse import Pattern
from tilewright.ops.sparse.formats import take_apart


def values_of(tensor):
    return take_apart("test", "input", tensor)[1]


def csr(crow, col, values, shape, device="cpu"):
    return torch.sparse_csr_tensor(crow, col, values, shape, device=device, check_invariants=False)


@pytest.mark.parametrize("form", FORMS[:-1])
def test_round_trip_and_transpose(device, form):
    for shape in [(6, 7), (3, 6, 7), (2, 3, 4, 5), (0, 4), (4, 0), (70, 90)]:
        for density in (0, 0.4):
            mask = random_mask(shape, device, density, even="csr" in form)
            values = torch.randn(int(mask.sum()), device=device)
            tensor = in_form(form, mask, values)
            pattern = Pattern.from_sparse(tensor)
            assert (pattern.shape, pattern.nnz) == (shape, len(values))
            assert torch.equal(pattern.values_of(tensor), values)
            assert torch.equal(pattern.values_of(filled(mask, values)), values)
            assert torch.equal(stored_values(pattern.to_sparse(values, tensor.layout), mask), values)
            flipped, order = pattern.transpose()
            assert torch.equal(flipped.to_sparse(values[order], torch.sparse_coo).to_dense(), filled(mask, values).mT)


def test_one_fault_is_found_anywhere_in_long_indices(device):
    good = Pattern.from_dense(torch.ones(1100, 3, device=device))
    for place in (1, 1024, 1025, 2048, 3299):
        col = good.col_indices.clone()
        col[place] = col[place - 1]
        with pytest.raises(ValueError, match="sorted and distinct"):
            Pattern(good.crow_indices, col, good.shape)
    for place in (0, 1023, 1024, 1100):
        crow = good.crow_indices.clone()
        crow[place] += 4
        with pytest.raises(ValueError, match="crow_indices must start at 0"):
            Pattern(crow, good.col_indices, good.shape)


@pytest.mark.parametrize(
    ("crow", "col", "error", "message"),
    [
        ([0, 1, 2], [0, 3], IndexError, "column 3, but only 3"),
        ([0, 1, 2], [-1, 0], IndexError, "column -1"),
        ([1, 1, 2], [0, 1], ValueError, "start at 0"),
        ([0, 2**40, 2], [0, 1], ValueError, "never fall"),
        ([0, -5, 2], [0, 1], ValueError, "never fall"),
        ([0, 1, 9], [0, 1], ValueError, "end at the 2 entries"),
        ([0, 2], [0, 1], (ValueError, RuntimeError), "crow_indices"),
    ],
)
def test_malformed_csr(device, crow, col, error, message):
    with pytest.raises(error, match=message):
        values_of(csr(crow, col, [1.0, 2.0], (2, 3), device))


@pytest.mark.parametrize("index", [[2, 0], [0, 3], [-1, 0], [0, 2, 0], [2, 0, 0], [0, 0, -1]], ids=str)
def test_malformed_coo(device, index):
    shape = (2, 2, 3)[-len(index) :]
    tensor = torch.sparse_coo_tensor([[each] for each in index], [1.0], shape, device=device, check_invariants=False)
    with pytest.raises(IndexError, match="in dimension"):
        values_of(tensor)


def test_a_false_claim_to_be_coalesced_is_not_believed():
    tensor = torch.sparse_coo_tensor([[1, 0, 1], [0, 0, 0]], [1.0, 2, 4], is_coalesced=True, check_invariants=False)
    assert values_of(tensor).tolist() == [2, 5]


def test_repeats_are_summed_in_float32():
    assert values_of(csr([0, 512], [0] * 512, torch.ones(512, dtype=torch.bfloat16), (1, 1))).tolist() == [512]


def test_misuse():
    pattern = Pattern.from_dense(torch.tensor([[[1, 1]], [[0, 1]]]))
    with pytest.raises(ValueError, match="as many entries in every matrix"):
        pattern.to_sparse(torch.ones(3))
    with pytest.raises(RuntimeError, match="3 entries needs as many values"):
        pattern.to_sparse(torch.ones(4))
    with pytest.raises(TypeError, match="COO or CSR"):
        Pattern.from_sparse(torch.eye(2).to_sparse_csc())
    with pytest.raises(NotImplementedError, match="only sparse ones"):
        Pattern.from_sparse(torch.eye(2).to_sparse(1))
    with pytest.raises(ValueError, match="each matrix must rise"):
        Pattern.from_sparse(csr([[0, 2], [0, 0]], [[0], [1]], [[1.0], [1.0]], (2, 1, 2)))


def test_a_pattern_owns_its_indices_and_can_be_copied():
    crow, col = torch.tensor([0, 1, 2]), torch.tensor([1, 0])
    with torch.inference_mode():
        pattern = Pattern(crow, col, (2, 2))
    col.fill_(99)
    pattern.to_sparse(torch.ones(2)).add_(torch.eye(2).to_sparse_csr()).zero_()
    assert not pattern.transpose()[1].is_inference()
    for each in (pattern, copy.deepcopy(pattern), pickle.loads(pickle.dumps(pattern)), pattern.to("cpu")):
        assert each.col_indices.tolist() == each.transpose()[1].tolist() == [1, 0]


@pytest.mark.parametrize("form", FORMS[:-1])
@pytest.mark.parametrize("shape", [(5, 6), (2, 5, 6)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gradient_of_a_leaf_has_its_layout_and_pattern(device, form, shape, dtype):
    mask = random_mask(shape, device, even=True)
    weights = torch.randn(int(mask.sum()), device=device, dtype=dtype)
    leaf = in_form(form, mask, weights).requires_grad_()
    for _ in range(2):
        ((values_of(leaf) + values_of(leaf)) * weights).sum().backward()
    assert leaf.grad.layout == leaf.layout
    torch.testing.assert_close(stored_values(leaf.grad.coalesce() if leaf.is_sparse else leaf.grad, mask), 4 * weights)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_gradient_reaches_the_values_given_to_torchs_constructor_and_stays_sparse(device, layout):
    size, values = 2000, torch.tensor([1.0, 2, 3], device=device, requires_grad=True)
    if layout == torch.sparse_csr:
        tensor = csr([0] + [3] * size, [7, 2, 7], values, (size, size), device)
    else:
        tensor = torch.sparse_coo_tensor([[0] * 3, [7, 2, 7]], values, (size, size), check_invariants=False)
    seen = []
    tensor.register_hook(seen.append)
    loss = (values_of(tensor) * values_of(tensor)).sum()
    with LargestDense(2 * size):
        (only,) = torch.autograd.grad(loss, tensor, retain_graph=True)
        both = torch.autograd.grad(loss, [tensor, values], retain_graph=True)
        loss.backward()
    assert [values_of(grad).tolist() for grad in (only, both[0], seen[-1])] == [[4, 8]] * 3
    assert both[1].tolist() == values.grad.tolist() == [8, 4, 8]


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_constructed_batch_stays_sparse_under_a_hook_that_changes_its_gradient(device, checkpointed):
    size, source = 500, torch.tensor([[1.0, 2], [3, 4]], device=device, requires_grad=True)

    def loss_of(source):
        tensor = csr([[0] + [2] * size] * 2, [[1, 5], [0, 2]], 2 * source, (2, size, size), device)
        tensor.register_hook(lambda grad: Pattern.from_sparse(grad).to_sparse(values_of(grad).clamp(max=10)))
        return values_of(tensor).square().sum()

    loss = checkpoint(loss_of, source, use_reentrant=False) if checkpointed else loss_of(source)
    with LargestDense(4 * size):
        loss.backward()
    assert source.grad.tolist() == [[8, 16], [20, 20]]


def test_a_constructed_tensor_has_second_derivatives(device):
    values = torch.tensor([1.0, 2, 3], dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda v: values_of(csr([0, 3, 3], [1, 0, 1], v, (2, 2), device)) ** 3, values)


def test_torchs_use_of_the_same_csr_tensor_counts_once():
    values = torch.tensor([1.0, 2], requires_grad=True)
    tensor = csr([0, 1, 2], [1, 0], values, (2, 2))
    ours, theirs = values_of(tensor).sum(), 10 * tensor.to_dense().sum()
    for loss, expected in ((ours + theirs, 11), (theirs, 10), (ours, 1)):
        assert torch.autograd.grad(loss, values, retain_graph=True)[0].tolist() == [expected] * 2


def test_an_incoming_gradient_may_have_any_layout_and_pattern(device):
    mask, incoming = random_mask((6, 7), device), torch.randn(6, 7, device=device) * random_mask((6, 7), device, 0.6)
    values = torch.randn(int(mask.sum()), device=device, requires_grad=True)
    for grad in (incoming, incoming.to_sparse()):
        tensor = Pattern.from_dense(mask).to_sparse(values, torch.sparse_coo)
        assert torch.equal(torch.autograd.grad(tensor, values, grad)[0], incoming[mask])
