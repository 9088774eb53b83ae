"""Products and softmax of sparse matrices.

They are checked against PyTorch's dense operators. They are timed against its sparse ones, where both sides get torch's
sparse tensors and so ours pays for checking the indices, and against dense products as the density rises.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.cases.case import FLOAT32, Case, as_leaves
from tilewright.cases.declaration import Operator, benchmark, forward_and_backward, tensors
from tilewright.cases.maker import Maker
from tilewright.cases.workload import EAGER, OURS, Call, Contender, Workload, call_of
from tilewright.kernels.sparse import sparse_product
from tilewright.ops import sparse
from tilewright.ops.sparse.pattern import Pattern, rows_of, trusted_pattern
from tilewright.ops.sparse.pattern_indices import coordinates, from_positions

# Of the benchmarks.
ROWS, ENTRIES, WIDTH = 50_000, 1_000_000, 64
SWEEP_SIZE, SWEEP_WIDTH, SWEEP_PERCENTS = 2048, 256, (1, 3, 10, 30)


def _inputs(make: Maker, shape: tuple[int, int], one_in: int, *dense: tuple[int, ...]) -> list[Any]:
    """A mask, its pattern, its values and dense tensors. One row is empty, and one is full, so that it is split."""
    mask = make.randint(one_in, *shape) == 0
    mask[1], mask[2] = False, True
    pattern = trusted_pattern(*from_positions(mask.flatten().nonzero()[:, 0], shape, torch.int32))
    pattern.transpose()
    return [mask, pattern, make.randn(pattern.nnz), *tensors(make, *dense)]


def _dense(mask: Tensor, values: Tensor, fill: float = 0) -> Tensor:
    return values.new_full(mask.shape, fill).masked_scatter(mask, values)


def _declare(ours: Any, theirs: Any, **traits: Any) -> Operator:
    """`ours` takes a pattern and `theirs` a mask, and then both take the values and the dense tensors."""
    return Operator(lambda _, *rest: ours(*rest), lambda mask, _, *rest: theirs(mask, *rest), _inputs, **traits)


def _through_torch_layouts(pattern: Pattern, values: Tensor, a: Tensor, b: Tensor) -> Any:
    """The indices of both layouts are inspected."""
    sampled = sparse.masked_matmul(a, b, pattern.to_sparse(values.detach(), torch.sparse_coo))
    return sparse.matmul(pattern.to_sparse(sampled.values() * values), b.T)


def _times_its_transpose(pattern: Pattern, values: Tensor) -> Tensor:
    transposed, order = pattern.transpose()
    product, sums = sparse.matmul((pattern, values), (transposed, values[order]))
    return sums.new_zeros(product.shape).index_put(tuple(coordinates(rows_of(product))), sums)


MATMUL = _declare(
    lambda pattern, values, x: sparse.matmul((pattern, values), x), lambda mask, values, x: _dense(mask, values) @ x
)
ADDMM = _declare(
    lambda pattern, values, bias, x: sparse.addmm(bias, (pattern, values), x, beta=0.5, alpha=2),
    lambda mask, values, bias, x: torch.addmm(bias, _dense(mask, values), x, beta=0.5, alpha=2),
)
SOFTMAX = _declare(
    lambda pattern, values: sparse.softmax((pattern, values))[1],
    lambda mask, values: _dense(mask, values, torch.finfo(values.dtype).min).softmax(1)[mask],
)
MAXIMA = _declare(
    lambda pattern, values, x: sparse.aggregate((pattern, values), x, "max"),
    lambda mask, values, x: (
        (_dense(mask, values)[:, :, None] * x).masked_fill(~mask[:, :, None], -torch.inf).amax(1).nan_to_num(neginf=0)
    ),
)
SQUARE = _declare(_times_its_transpose, lambda mask, values: _dense(mask, values) @ _dense(mask, values).T)
LAYOUTS = _declare(_through_torch_layouts, lambda mask, values, a, b: (a @ b * _dense(mask, values)) @ b.T)


def _matrix(make: Maker, rows: str, entries: int = ENTRIES) -> Tensor:
    """Coalesced COO. By the power law, the k-th longest row is drawn in proportion to 1 / k."""
    draws = 2 * entries
    if rows == "uniform":
        row = torch.randint(ROWS, (draws,), generator=make.generator)
    else:
        ranks = (ROWS ** torch.rand(draws, generator=make.generator, dtype=torch.float64)).long() - 1
        row = torch.randperm(ROWS, generator=make.generator)[ranks]
    keys = (row * ROWS + torch.randint(ROWS, (draws,), generator=make.generator)).unique()
    keys = keys[torch.randperm(len(keys), generator=make.generator)[:entries].sort().values].to(make.device)
    indices = torch.stack((keys // ROWS, keys % ROWS))
    return torch.sparse_coo_tensor(indices, make.randn(entries), (ROWS, ROWS), is_coalesced=True, check_invariants=True)


def _workload(ours: Any, theirs: Any, inputs: Sequence[Tensor], incoming: Tensor | None = None) -> Workload:
    contenders = [
        Contender(name, partial(call_of, each, inputs, incoming)) for name, each in ((OURS, ours), (EAGER, theirs))
    ]
    return Workload(contenders, counted=(ENTRIES, "entries/s"))


def _matmul(rows: str, make: Maker, grad: bool) -> Workload:
    """The sparse matrix gets no gradient, as in a graph network: torch would form it as a dense one."""
    inputs = [_matrix(make, rows).to_sparse_csr(), make.randn(ROWS, WIDTH).requires_grad_(grad)]
    return _workload(sparse.matmul, torch.sparse.mm, inputs)


def _mv(rows: str, make: Maker, grad: bool) -> Workload:
    return _workload(sparse.mv, torch.mv, [_matrix(make, rows).to_sparse_csr(), make.randn(ROWS).requires_grad_(grad)])


def _aggregate(reduce: str, make: Maker, grad: bool) -> Workload:
    matrix, x = _matrix(make, "uniform").to_sparse_csr(), make.randn(ROWS, WIDTH).requires_grad_(grad)
    graph, name = (Pattern.from_sparse(matrix), matrix.values()), "amax" if reduce == "max" else reduce
    if make.device.type == "cpu":
        return _workload(lambda x: sparse.aggregate(graph, x, reduce), lambda x: torch.sparse.mm(matrix, x, name), [x])
    # Torch reduces a sparse product only on a CPU.
    rows, columns = graph[0].edges()
    return _workload(
        lambda x: sparse.aggregate(graph, x, reduce),
        lambda x: torch.zeros_like(x).index_reduce(0, rows, x[columns] * graph[1][:, None], name, include_self=False),
        [x],
    )


def _sparse_by_sparse(make: Maker) -> Workload:
    """Torch's CSR product leaves its columns out of order, so what is compared is the product times a vector."""
    a, b = (_matrix(make, "uniform", ENTRIES // 4) for _ in range(2))
    vector = make.randn(ROWS)

    def prepare(product: Any, layout: torch.layout) -> Call:
        operands = [each.to_sparse(layout=layout) for each in (a, b)]

        def call() -> Iterator[Tensor]:
            # Only the check reads the generator, so the vector's product is not timed.
            return (torch.mv(result, vector) for result in [product(*operands)])

        return call

    contenders = [
        Contender(name, partial(prepare, product, layout), variant)
        for name, product in ((OURS, sparse.matmul), (EAGER, torch.sparse.mm))
        for variant, layout in (("CSR", torch.sparse_csr), ("COO", torch.sparse_coo))
    ]
    return Workload(contenders, counted=(ENTRIES // 2, "entries/s"))


def _masked_matmul(rows: str, make: Maker, grad: bool) -> Workload:
    mask = _matrix(make, rows).to_sparse_csr()
    return _workload(
        lambda a, b: sparse.masked_matmul(a, b.T, mask),
        lambda a, b: torch.sparse.sampled_addmm(mask, a, b.T, beta=0),
        as_leaves(tensors(make, (ROWS, WIDTH), (ROWS, WIDTH)), grad),
        mask,
    )


def _softmax(rows: str, make: Maker, grad: bool) -> Workload:
    """Torch takes only COO."""
    matrix = _matrix(make, rows)
    incoming = Pattern.from_sparse(matrix).to_sparse(make.randn(ENTRIES), torch.sparse_coo)
    return _workload(sparse.softmax, partial(torch.sparse.softmax, dim=1), [matrix.requires_grad_(grad)], incoming)


def _against_dense(percent: int, make: Maker, grad: bool) -> Workload:
    """A pattern with values, and the same matrix with its zeros. Both operands get gradients."""
    mask = make.randint(100, SWEEP_SIZE, SWEEP_SIZE) < percent
    pattern, filled = Pattern.from_dense(mask), make.randn(SWEEP_SIZE, SWEEP_SIZE) * mask
    matrix, values, x = as_leaves([filled, filled[mask], make.randn(SWEEP_SIZE, SWEEP_WIDTH)], grad)
    ours = call_of(lambda values, x: sparse.matmul((pattern, values), x), [values, x])
    dense = call_of(torch.mm, [matrix, x])

    def on_the_pattern() -> Iterator[Tensor]:
        return (result[mask] if result.shape == mask.shape else result for result in dense())

    contenders = [Contender(OURS, lambda: ours), Contender(EAGER, lambda: on_the_pattern)]
    return Workload(contenders, counted=(pattern.nnz, "entries/s"))


def _benchmarks() -> Iterator[Case]:
    for name, workload in (("matmul", _matmul), ("mv", _mv), ("masked", _masked_matmul), ("softmax", _softmax)):
        for rows in ("uniform", "power-law"):
            summary = f"{ROWS} x {ROWS}, {ENTRIES} entries in {rows} rows"
            summary += "" if name in ("mv", "softmax") else f", {WIDTH} dense columns"
            yield from forward_and_backward(f"sparse_matrix-{name}-{rows}", summary, partial(workload, rows))
    for reduce in ("mean", "max"):
        summary = f"{ROWS} nodes, {ENTRIES} edges, {WIDTH} features"
        yield from forward_and_backward(f"sparse_matrix-aggregate-{reduce}", summary, partial(_aggregate, reduce))
    summary = f"two of {ROWS} x {ROWS}, with {ENTRIES // 4} entries each"
    yield benchmark("sparse_matrix-sparse-fwd", summary, _sparse_by_sparse)
    for percent in SWEEP_PERCENTS:
        summary = f"{SWEEP_SIZE} x {SWEEP_SIZE}, {percent}% full, times {SWEEP_WIDTH} columns, against a dense product"
        yield from forward_and_backward(f"sparse_matrix-density-{percent}", summary, partial(_against_dense, percent))


_by_gustavson = partial(sparse_product.method.pinned, uses_gustavson=True)

CASES = [
    MATMUL.small("sparse_matrix-odd-vector", (5, 530), 60, (530,)),
    ADDMM.small("sparse_matrix-odd-addmm", (4, 270), 60, (19,), (270, 19)),
    LAYOUTS.small("sparse_matrix-odd-layouts", (7, 9), 3, (7, 19), (19, 9), reads_values=True, is_traceable=False),
    SQUARE.small("sparse_matrix-odd-sparse", (4, 9), 3, pins=_by_gustavson, reads_values=True, is_traceable=False),
    SOFTMAX.small("sparse_matrix-odd-softmax", (5, 1100), 60),
    MAXIMA.small("sparse_matrix-odd-maxima", (5, 9), 3, (9, 19)),
    MAXIMA.aligned("sparse_matrix-maxima", (256, 256), 16, (256, 64), dtypes=FLOAT32),
    MATMUL.aligned("sparse_matrix-matmul", (1024, 8192), 256, (8192, 64)),
    SOFTMAX.aligned("sparse_matrix-softmax", (1024, 8192), 256),
    *_benchmarks(),
]
