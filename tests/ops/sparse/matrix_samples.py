"""Random sparse matrices in every form, and a guard against dense intermediates."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tilewright.ops.sparse import Pattern

FORMS = ["coo", "repeated coo", "csr", "repeated csr", "pair"]


def random_mask(shape, device, density=0.3, even=False):
    """With an empty row. `even` gives every matrix as many entries, as batched CSR needs."""
    mask = torch.rand(shape) < density
    mask[..., 1:2, :] = False
    if even and len(shape) > 2 and mask.numel():
        first = mask.flatten(0, -3)[0]
        mask = torch.stack([first.roll((i, 2 * i), (0, 1)) for i in range(len(mask.flatten(0, -3)))]).view(shape)
    return mask.to(device)


def skewed_mask(device):
    """Runs of empty rows, and rows of many shares, of about one, and of a few entries."""
    lengths = torch.tensor([1500, 0, 3, 255, 256, 257, 511, 512, 513, 1023, *[0] * 600, 31, 32, 33, 1, 1300])
    return (torch.rand(len(lengths), 1500).argsort(1) < lengths[:, None]).to(device)


def in_form(form, mask, values):
    """Built by torch's constructors. A repeated form stores each entry as two halves, out of order."""
    if form == "pair":
        return Pattern.from_dense(mask), values
    indices, copies = mask.nonzero().T, 1
    if "repeated" in form:
        rows = mask.flatten(0, -2).nonzero()[:, 0].repeat(2)
        order = torch.randperm(len(rows), device=mask.device)
        order = order[rows[order].argsort(stable=True)] if "csr" in form else order
        indices, values, copies = indices.repeat(1, 2)[:, order], (values / 2).repeat(2)[order], 2
    if "coo" in form:
        return torch.sparse_coo_tensor(indices, values, mask.shape, check_invariants=False)
    crow = torch.nn.functional.pad(copies * mask.sum(-1).cumsum(-1), (1, 0))
    stored = (*mask.shape[:-2], int(crow.flatten()[-1]))
    return torch.sparse_csr_tensor(
        crow.int(), indices[-1].int().view(stored), values.view(stored), mask.shape, check_invariants=False
    )


def filled(mask, values, fill=0):
    return values.new_full(mask.shape, fill).masked_scatter(mask, values)


def stored_values(result, mask):
    """The values of a sparse result, which must have exactly the pattern of `mask`."""
    expected = Pattern.from_dense(mask)
    found = result[0] if isinstance(result, tuple) else Pattern.from_sparse(result)
    assert found.shape == expected.shape
    assert found.crow_indices.tolist() == expected.crow_indices.tolist()
    assert found.col_indices.tolist() == expected.col_indices.tolist()
    return result[1] if isinstance(result, tuple) else result.values().flatten()


class LargestDense(TorchDispatchMode):
    """Fails on any dense result of more than `limit` elements."""

    def __init__(self, limit):
        super().__init__()
        self.limit = limit

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and each.layout == torch.strided:
                assert each.numel() <= self.limit, func
        return result
