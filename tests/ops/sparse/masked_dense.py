"""Random sparse operands, and the comparison of a call on them with a dense one that masks absent entries out."""

from dataclasses import dataclass

import torch

from tests.compare import assert_as_accurate


@dataclass(frozen=True)
class Form:
    layout: torch.layout
    batch: tuple = ()
    index_dtype: torch.dtype = torch.int64
    shuffled: bool = False
    dense_dim: int = 0


FORMS = {
    "coo": Form(torch.sparse_coo),
    "coo-uncoalesced": Form(torch.sparse_coo, shuffled=True),
    "coo-batched-uncoalesced": Form(torch.sparse_coo, (2, 3), shuffled=True),
    "coo-hybrid-uncoalesced": Form(torch.sparse_coo, (2,), shuffled=True, dense_dim=1),
    "csr": Form(torch.sparse_csr),
    "csr-int32": Form(torch.sparse_csr, index_dtype=torch.int32),
    "csr-batched-int32": Form(torch.sparse_csr, (2, 3), torch.int32),
}


def random_mask(form, matrix, density, device):
    """Each matrix has an empty row. Those of a CSR batch have equally many entries."""
    shape = (*form.batch, *matrix)
    scores = torch.rand(shape[: len(shape) - form.dense_dim] + (1,) * form.dense_dim).expand(shape).clone()
    scores.scatter_(-2, torch.randint(matrix[0], (*form.batch, 1, 1)).expand(*form.batch, 1, matrix[1]), 2)
    if form.layout == torch.sparse_coo:
        return (scores < density).to(device)
    ranks = scores.flatten(-2).argsort().argsort().view(shape)
    return (ranks < int(density * (matrix[0] - 1) * matrix[1])).to(device)


def sparse_of(dense, mask, form):
    """A leaf that stores `dense` wherever `mask` is set, zeros included."""
    if form.layout == torch.sparse_csr:
        crow = torch.nn.functional.pad(mask.sum(-1).cumsum(-1), (1, 0)).to(form.index_dtype)
        each = (*mask.shape[:-2], int(crow.max()))
        col = mask.nonzero()[:, -1].contiguous().view(each).to(form.index_dtype)
        return torch.sparse_csr_tensor(crow, col, dense[mask].view(each), mask.shape, check_invariants=True)
    sites = mask[(..., *[0] * form.dense_dim)]
    indices, values = sites.nonzero().T, dense[sites]
    if form.shuffled:
        order = torch.randperm(2 * len(values)).to(mask.device)
        indices, values = indices.repeat(1, 2)[:, order], torch.cat((2 * values, -values))[order]
    return torch.sparse_coo_tensor(indices, values, mask.shape, check_invariants=True)


def stored(tensor):
    """The dense form and the pattern of a sparse result, which must keep torch's invariants and be coalesced."""
    tensor = tensor.detach()
    if tensor.layout == torch.strided:
        return tensor, torch.ones_like(tensor, dtype=torch.bool)
    if tensor.layout == torch.sparse_coo:
        indices, values = tensor._indices(), tensor._values()
        torch.sparse_coo_tensor(indices, values, tensor.shape, is_coalesced=True, check_invariants=True)
        where = tuple(indices)
    else:
        crow, col, values = tensor.crow_indices(), tensor.col_indices(), tensor.values()
        torch.sparse_csr_tensor(crow, col, values, tensor.shape, check_invariants=True)
        rows = torch.repeat_interleave(crow.diff().flatten().long())
        where, values = (*torch.unravel_index(rows, tensor.shape[:-1]), col.flatten().long()), values.flatten()
    dense, mask = values.new_zeros(tensor.shape), values.new_zeros(tensor.shape, dtype=torch.bool)
    dense[where], mask[where] = values, True
    return dense, mask


def assert_matches_masked(ours, theirs, operands, pattern, grad_form=None):
    """`operands` holds (dense, mask, form), with no form for a dense one. `pattern` is that of the result."""
    leaves = [(sparse_of(*each) if each[2] else each[0].clone()).requires_grad_() for each in operands]
    result = ours(*leaves)
    found, found_pattern = stored(result)
    assert torch.equal(found_pattern, pattern)
    grad = torch.randn_like(found, dtype=torch.float64).to(operands[0][0].dtype).to(found.dtype)

    def reference(cast):
        inputs = [cast(torch.where(mask, dense, 0)).requires_grad_() for dense, mask, _ in operands]
        output = theirs(*inputs)
        output = torch.where(pattern, output, torch.zeros_like(output))
        if not output.requires_grad:
            return [output], [None] * len(inputs)
        grads = torch.autograd.grad(output, inputs, grad.to(output.dtype), allow_unused=True)
        masks = [mask for _, mask, _ in operands]
        return [output.detach()], [g if g is None else torch.where(m, g, 0) for g, m in zip(grads, masks, strict=True)]

    ([expected], expected_grads), ([exact], exact_grads) = reference(torch.clone), reference(torch.Tensor.double)
    if not expected.is_floating_point():
        assert torch.equal(found, expected)
        return result
    assert_as_accurate(found, expected, exact)
    result.backward(sparse_of(grad, pattern, grad_form) if grad_form else grad)
    for leaf, (_, mask, _), *references in zip(leaves, operands, expected_grads, exact_grads, strict=True):
        if references[0] is None:
            assert leaf.grad is None
            continue
        leaf_grad, grad_pattern = stored(leaf.grad)
        assert leaf.grad.layout == leaf.layout and torch.equal(grad_pattern, mask)
        assert_as_accurate(leaf_grad, *references, "gradient")
    return result
