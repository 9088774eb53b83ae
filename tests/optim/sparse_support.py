import torch

# One width keeps the compiled kernels few.
WIDTH = 5


def sparse(ids, rows, shape):
    ids = torch.as_tensor(ids, dtype=torch.int64, device=rows.device)
    return torch.sparse_coo_tensor(ids[None], rows, shape, check_invariants=False)


def table(rows=20, dtype=torch.float32, device="cpu"):
    return torch.nn.Parameter(torch.randn(rows, WIDTH, dtype=dtype, device=device))


def random_gradient(param, count=60):
    """Half of the ids are 0, and the last rows are never named."""
    ids = torch.randint(len(param) - 3, (count,)) * torch.randint(2, (count,))
    return sparse(ids, torch.randn(count, *param.shape[1:]).to(param), param.shape)


def twin(param, dtype=None):
    return torch.nn.Parameter(param.detach().to(dtype or param.dtype, copy=True))
