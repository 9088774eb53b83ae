"""Torch's sparse tensors in a training loop: reused, accumulated into, checkpointed and changed in place."""

import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.ops.sparse.masked_dense import FORMS, random_mask, sparse_of, stored
from tilewright.ops import sparse as sp

PLAIN = ["coo", "coo-batched-uncoalesced", "csr", "csr-batched-int32"]


def leaf_of(form, device, dtype=torch.float64):
    """It holds small integers, whose sums and products are exact in any dtype."""
    mask = random_mask(FORMS[form], (4, 6), 0.5, device)
    dense = (torch.randint(1, 4, mask.shape, device=device) * mask).to(dtype)
    return sparse_of(dense, mask, FORMS[form]).requires_grad_(), dense, mask


def squares(x):
    return sp.sum(sp.square(x))


@pytest.mark.parametrize("form", PLAIN)
def test_every_kind_of_use_adds_up_in_16_bits(form, device):
    x, dense, mask = leaf_of(form, device, torch.float16)
    pattern = sp.Pattern.from_sparse(x)
    loss = squares(x) + sp.addmm(x, x, torch.eye(6).to(dense)).sum() + pattern.values_of(x).sum() + sp.sum(x)
    assert torch.equal(stored(torch.autograd.grad(loss, x)[0])[0], 2 * dense + 4 * mask)


@pytest.mark.parametrize("form", FORMS)
def test_backward_passes_accumulate_in_16_bits(form, device):
    x, dense, _ = leaf_of(form, device, torch.float16)
    for _ in range(2):
        for passes in (1, 2, 3):
            squares(x).backward()
            assert torch.equal(stored(torch.autograd.grad(squares(x), x)[0])[0], 2 * dense)
            assert torch.equal(stored(x.grad)[0], 2 * passes * dense)
        x.grad.zero_()


@pytest.mark.parametrize("form", ["coo", "csr"])
def test_a_training_loop_leaves_nothing_behind(form, device):
    x, _, _ = leaf_of(form, device)
    for _ in range(5):
        loss = squares(x)
        loss.backward()
    node = loss.grad_fn
    while node.next_functions:
        node = node.next_functions[0][0]
    assert node.variable is x and len(node.register_prehook(lambda _: None).hooks_dict_ref()) == 2
    alive = weakref.ref(x)
    x = loss = node = None
    assert alive() is None


def test_a_constructed_csr_tensor_can_be_read_after_its_backward_pass(device):
    values = torch.tensor([1.0, 2], device=device, requires_grad=True)
    x = torch.sparse_csr_tensor([0, 1, 2], [1, 0], values, (2, 2), device=device, check_invariants=True)
    squares(x).backward()
    assert squares(x).item() == 5 and values.grad.tolist() == [2, 4]


@pytest.mark.parametrize("form", ["coo", "csr"])
def test_gradients_do_not_share_memory(form, device):
    x, dense, mask = leaf_of(form, device)
    y, pattern = x.detach().clone().requires_grad_(), sp.Pattern.from_dense(mask)
    for both in (sp.add(x, y), (pattern, pattern.values_of(x) + pattern.values_of(y))):
        x.grad = y.grad = None
        squares(both).backward()
        x.grad.neg_()
        assert torch.equal(stored(y.grad)[0], 4 * dense)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_results_do_not_share_memory_with_operands(layout, device):
    eye = torch.eye(3, device=device)
    x = eye.to_sparse(layout=layout)
    for result in (sp.sum(x, 1, keepdim=True), sp.transpose(x, 0, 1), sp.mask_as(x, x)):
        result.neg_()
    assert torch.equal(x.to_dense(), eye)


def test_transposing_a_result_in_place_leaves_the_operand_alone(device):
    x, dense, _ = leaf_of("coo", device)
    sp.neg(x.detach()).t_()
    assert torch.equal(stored(x)[0], dense)


@pytest.mark.parametrize("function", [sp.tanh, sp.softmax], ids=["tanh", "softmax"])
@pytest.mark.parametrize("form", ["coo", "csr"])
def test_changing_a_result_in_place_leaves_its_gradient_right(form, function, device):
    x, dense, _ = leaf_of(form, device)
    result = function(x)
    expected = torch.autograd.grad(result, x, dense, retain_graph=True)[0]
    with torch.no_grad():
        result.neg_()
    assert torch.equal(stored(torch.autograd.grad(result, x, dense)[0])[0], stored(expected)[0])


@pytest.mark.parametrize("form", ["coo", "csr"])
def test_changing_an_operand_before_the_backward_pass_is_an_error(form, device):
    x, dense, _ = leaf_of(form, device)
    losses = squares(x), sp.mv(x, dense[0].clone().requires_grad_()).sum()
    with torch.no_grad():
        x.neg_()
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("form", PLAIN)
def test_activation_checkpointing(form, reentrant, device):
    x, dense, _ = leaf_of(form, device)
    scale = torch.ones((), device=device, requires_grad=True)
    (squares(x) + checkpoint(lambda scale: scale * squares(x), scale, use_reentrant=reentrant)).backward()
    assert torch.equal(stored(x.grad)[0], 4 * dense)


def test_a_pattern_first_transposed_in_inference_mode_still_trains(device):
    pattern = sp.causal_mask(3, device=device)
    with torch.inference_mode():
        pattern.transpose()
    values = torch.ones(6, dtype=torch.float64, device=device, requires_grad=True)
    sp.mv((pattern, values), values.new_ones(3)).sum().backward()
    assert values.grad.tolist() == [1] * 6


@pytest.mark.parametrize(
    ("form", "change"), [("coo", torch.Tensor.t_), ("csr", torch.Tensor.zero_)], ids=["t_", "zero_"]
)
def test_changed_indices_give_the_old_gradient_or_an_error(form, change, device):
    x, _, mask = leaf_of(form, device)
    x = x.detach().coalesce().requires_grad_() if x.is_sparse else x
    loss, result = sp.sum(x), sp.neg(x)
    with torch.no_grad():
        change(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        sp.sum(result).backward()
    assert torch.equal(stored(torch.autograd.grad(loss, x)[0])[1], mask)


def test_a_tensor_built_once_cannot_silently_miss_the_steps_of_its_values(device):
    values = torch.ones(2, device=device, requires_grad=True)
    x = sp.Pattern.from_dense(torch.eye(2, device=device)).to_sparse(values)
    squares(x).backward()
    with pytest.raises(RuntimeError, match="a second time"):
        squares(x).backward()


@pytest.mark.slow
def test_tensors_work_between_compiled_graphs(device):
    torch.compiler.reset()
    (x, dense, _), y = leaf_of("csr", device), leaf_of("coo", device)[0]

    def function(values, vector):
        z = torch.sparse_csr_tensor(x.crow_indices(), x.col_indices(), 2 * values, x.shape, check_invariants=False)
        total = sp.softmax(sp.add(z, y))
        gram = sp.matmul(sp.transpose(total, 0, 1), y)
        return sp.mv(gram, vector).sin().sum() + sp.mv(z, vector).sum() + sp.mv(x.detach(), vector).sum()

    inputs = x.values().detach().clone().requires_grad_(), dense.sum(0).requires_grad_()
    found, expected = (
        [grad.to_dense() for grad in torch.autograd.grad(each(*inputs), (*inputs, y))]
        for each in (torch.compile(function, backend="aot_eager"), function)
    )
    torch.testing.assert_close(found, expected)


def batch_of_csr():
    return torch.tensor([[[1.0, 2, 0], [0, 0, 3]], [[0, 3, 0], [5, 4, 0]]]).to_sparse_csr().requires_grad_()


@pytest.mark.parametrize("is_leaf", [True, False])
@pytest.mark.parametrize("differentiate", [lambda loss, _: loss.backward(), torch.autograd.grad])
def test_a_batched_csr_gradient_that_torch_malformed_is_refused(is_leaf, differentiate):
    leaf = batch_of_csr()
    x = leaf if is_leaf else sp.multiply(leaf, 2.0)
    with pytest.raises(RuntimeError, match=r"also feeds a function outside.*COO layout"):
        differentiate(sp.sum(x) + x.values().sum(), leaf)
    assert leaf.grad is None


def test_torchs_sgd_is_kept_from_corrupting_a_batched_csr_parameter():
    sp.sum(x := batch_of_csr()).backward()
    with pytest.raises(RuntimeError, match="SGD would corrupt"):
        torch.optim.SGD([x], lr=1).step()
    assert torch.equal(x.values(), batch_of_csr().values())
