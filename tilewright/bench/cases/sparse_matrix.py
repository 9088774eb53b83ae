"""Sparse matrices against torch's sparse kernels, and against dense products as the density rises.

Against torch's kernels, both are given torch's sparse tensors, so ours pays for checking the indices in every call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

import tilewright as tw
from tilewright.bench.case import EAGER, OURS, Call, Case, Contender, Setup, Workload, forward_and_backward

ROWS, ENTRIES, WIDTH = 50_000, 1_000_000, 64
SWEEP_SIZE, SWEEP_WIDTH, SWEEP_PERCENTS = 2048, 256, (1, 3, 10, 30)


def _matrix(setup: Setup, rows: str) -> Tensor:
    """Coalesced COO. By the power law, the k-th longest row is drawn in proportion to 1 / k."""
    draws = 2 * ENTRIES
    if rows == "uniform":
        row = torch.randint(ROWS, (draws,), generator=setup.generator)
    else:
        ranks = (ROWS ** torch.rand(draws, generator=setup.generator, dtype=torch.float64)).long() - 1
        row = torch.randperm(ROWS, generator=setup.generator)[ranks]
    keys = (row * ROWS + torch.randint(ROWS, (draws,), generator=setup.generator)).unique()
    keys = keys[torch.randperm(len(keys), generator=setup.generator)[:ENTRIES].sort().values].to(setup.device)
    indices = torch.stack((keys // ROWS, keys % ROWS))
    return torch.sparse_coo_tensor(
        indices, setup.randn(ENTRIES), (ROWS, ROWS), is_coalesced=True, check_invariants=True
    )


def _stored(results: Sequence[Tensor]) -> Iterator[Tensor]:
    for result in results:
        result = result.detach()
        yield result if result.layout == torch.strided else (result.coalesce() if result.is_sparse else result).values()


def _contender(name: str, function: Callable[..., Tensor], inputs: Sequence[Tensor], incoming: Tensor) -> Contender:
    leaves = [tensor for tensor in inputs if tensor.requires_grad]

    def call() -> Iterator[Tensor]:
        output = function(*inputs)
        return _stored((output, *(torch.autograd.grad(output, leaves, incoming) if leaves else ())))

    def prepare() -> Call:
        return call

    return Contender(name, prepare)


def _workload(
    ours: Callable[..., Tensor], theirs: Callable[..., Tensor], inputs: Sequence[Tensor], incoming: Tensor
) -> Workload:
    contenders = [_contender(OURS, ours, inputs, incoming), _contender(EAGER, theirs, inputs, incoming)]
    return Workload(contenders, counted=(ENTRIES, "entries/s"))


def matmul(rows: str, setup: Setup, grad: bool) -> Workload:
    """The sparse matrix gets no gradient, as in a graph network: torch would form it as a dense one."""
    inputs = [_matrix(setup, rows).to_sparse_csr(), setup.randn(ROWS, WIDTH, grad=grad)]
    return _workload(tw.ops.sparse.matmul, torch.sparse.mm, inputs, setup.randn(ROWS, WIDTH))


def masked_matmul(rows: str, setup: Setup, grad: bool) -> Workload:
    mask = _matrix(setup, rows).to_sparse_csr()
    return _workload(
        lambda a, b: tw.ops.sparse.masked_matmul(a, b.T, mask),
        lambda a, b: torch.sparse.sampled_addmm(mask, a, b.T, beta=0),
        [setup.randn(ROWS, WIDTH, grad=grad), setup.randn(ROWS, WIDTH, grad=grad)],
        mask,
    )


def softmax(rows: str, setup: Setup, grad: bool) -> Workload:
    """Torch takes only COO."""
    matrix = _matrix(setup, rows)
    incoming = tw.ops.sparse.Pattern.from_sparse(matrix).to_sparse(setup.randn(ENTRIES), torch.sparse_coo)
    inputs = [matrix.requires_grad_(grad)]
    return _workload(tw.ops.sparse.softmax, partial(torch.sparse.softmax, dim=1), inputs, incoming)


def against_dense(percent: int, setup: Setup, grad: bool) -> Workload:
    """A pattern with values, and the same matrix with its zeros. Both operands get gradients."""
    mask = setup.randint(100, SWEEP_SIZE, SWEEP_SIZE) < percent
    matrix, x = (setup.randn(SWEEP_SIZE, SWEEP_SIZE) * mask), setup.randn(SWEEP_SIZE, SWEEP_WIDTH, grad=grad)
    pattern, incoming = tw.ops.sparse.Pattern.from_dense(mask), setup.randn(SWEEP_SIZE, SWEEP_WIDTH)
    inputs = [matrix[mask].requires_grad_(grad), x]
    ours = _contender(OURS, lambda values, x: tw.ops.sparse.matmul((pattern, values), x), inputs, incoming)
    dense = _contender(EAGER, torch.mm, [matrix.requires_grad_(grad), x], incoming).prepare()

    def on_the_pattern() -> Iterator[Tensor]:
        return (result[mask] if result.shape == mask.shape else result for result in dense())

    return Workload([ours, Contender(EAGER, lambda: on_the_pattern)], counted=(pattern.nnz, "entries/s"))


def _cases() -> Iterator[Case]:
    for name, build in (("matmul", matmul), ("masked", masked_matmul), ("softmax", softmax)):
        for rows in ("uniform", "power-law"):
            summary = f"{ROWS} x {ROWS}, {ENTRIES} entries in {rows} rows"
            summary += "" if name == "softmax" else f", {WIDTH} dense columns"
            yield from forward_and_backward(f"sparse_matrix-{name}-{rows}", summary, partial(build, rows))
    for percent in SWEEP_PERCENTS:
        summary = f"{SWEEP_SIZE} x {SWEEP_SIZE}, {percent}% full, times {SWEEP_WIDTH} columns, against a dense product"
        yield from forward_and_backward(f"sparse_matrix-density-{percent}", summary, partial(against_dense, percent))


CASES = list(_cases())
