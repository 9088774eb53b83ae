from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from tilewright.kernels.dense.dropout import ROW
from tilewright.kernels.shared.random import Dropout, row_keys, stays
from tilewright.ops import dropout
from tilewright.runtime.launch import launch
from tilewright.runtime.settings import tiles_for
from tilewright.runtime.targets import GPU_TARGETS

COUNT = 2**20
# In standard deviations. Of the few hundred statistics here, none should pass it by chance.
LIMIT = 5


def kept(device, p=0.5, count=COUNT):
    return dropout(torch.ones(count, device=device), p) != 0


def deviations_of_agreement(one, other):
    return abs(2 * (one == other).sum().item() - one.numel()) / one.numel() ** 0.5


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.999])
def test_the_rate_and_the_scale(device, p):
    out = dropout(torch.ones(COUNT, device=device), p)
    assert out.unique().tolist() == [0, pytest.approx(1 / (1 - p))]
    assert abs((out == 0).sum().item() - p * COUNT) < LIMIT * (COUNT * p * (1 - p)) ** 0.5


def test_elements_are_independent(device):
    mask = kept(device)
    for lag in [*range(1, 34), *(2**power + step for power in range(6, 20) for step in (-1, 0, 1))]:
        assert deviations_of_agreement(mask[lag:], mask[:-lag]) < LIMIT, lag
    patterns = (mask.view(-1, 8) * 2 ** torch.arange(8, device=device)).sum(1).bincount(minlength=256)
    chi_square = ((patterns - COUNT / 2048) ** 2).sum() / (COUNT / 2048)
    assert abs(chi_square - 255) < LIMIT * 510**0.5


def test_calls_and_neighbouring_seeds_are_independent(device):
    masks = [kept(device), kept(device)]
    for seed in (1, 2):
        torch.manual_seed(seed)
        masks.append(kept(device))
    assert all(deviations_of_agreement(masks[i], masks[j]) < LIMIT for i in range(4) for j in range(i))


@triton.jit
def rows_kernel(out_ptr, rows_ptr, dropout, COLUMNS: tl.constexpr):
    start, flips = row_keys(dropout, tl.load(rows_ptr + tl.program_id(0)))
    columns = tl.arange(0, COLUMNS)
    tl.store(out_ptr + tl.program_id(0) * COLUMNS + columns, stays(dropout, start, flips, columns))


def test_the_counter_does_not_wrap(device):
    rows = torch.tensor([0, 2**31 // ROW.value, 2**32 // ROW.value, 2**31, 2**32], device=device)
    masks = torch.empty(5, 4096, dtype=torch.int8, device=device)
    launch(rows_kernel, (5,), masks, rows, Dropout.of(torch.tensor([7], device=device), 0.5), COLUMNS=4096)
    assert all(deviations_of_agreement(masks[i], masks[j]) < LIMIT for i in range(5) for j in range(i))


def test_the_mask_depends_on_no_thread_count_tile_or_dtype(device, set_threads):
    def draw(dtype=torch.float32):
        torch.manual_seed(1)
        return dropout(torch.ones(100_003, dtype=dtype, device=device)) != 0

    expected = draw()
    for threads in (1, 3):
        set_threads(threads)
        assert torch.equal(draw(), expected)
    with tiles_for(GPU_TARGETS["sm_90"]):
        assert torch.equal(draw(torch.bfloat16), expected)


@pytest.mark.parametrize("layout", ["plain", "transposed", "expanded"])
def test_backward_finds_the_mask_again(device, layout):
    x, saved = (torch.rand(50, 70, device=device).T + 1).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.numel()) or each, lambda each: each):
        out = dropout(x, 0.75)
    grad = {
        "plain": torch.randn(70, 50),
        "transposed": torch.randn(50, 70).T,
        "expanded": torch.randn(50).expand(70, 50),
    }
    out.backward(grad := grad[layout].to(device))
    assert saved == [1] and out.stride() == x.stride()
    assert torch.equal(x.grad, grad * 4 * (out != 0))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(device, use_reentrant):
    def gradient(run):
        torch.manual_seed(1)
        x = torch.ones(1000, device=device, requires_grad=True)
        (run(lambda x: dropout(x).square(), x) * dropout(x)).sum().backward()
        return x.grad

    assert torch.equal(gradient(partial(checkpoint, use_reentrant=use_reentrant)), gradient(lambda f, x: f(x)))


def test_a_resumed_generator_draws_the_same(device):
    module = torch.cuda if device.type == "cuda" else torch
    kept(device)
    state, expected = module.get_rng_state(), kept(device)
    module.set_rng_state(state)
    assert torch.equal(kept(device), expected)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_calls_draw_afresh(device, backend):
    torch.compiler.reset()
    twice = torch.compile(lambda x: torch.stack([dropout(x), dropout(x)]), fullgraph=True, backend=backend)
    x = torch.ones(4096, device=device, requires_grad=True)
    first, second = twice(x), twice(x)
    assert deviations_of_agreement(*first) < LIMIT and deviations_of_agreement(first, second) < LIMIT
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first.sum(0))


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_draws_afresh():
    x, graph = torch.ones(4096, device="cuda"), torch.cuda.CUDAGraph()
    dropout(x)
    with torch.cuda.graph(graph):
        out = dropout(x)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert deviations_of_agreement(first, out) < LIMIT


def test_the_edges(device):
    x = torch.randn(100, device=device)
    assert dropout(x, 0.0) is x and dropout(x, training=False) is x and tw.nn.Dropout().eval()(x) is x
    assert not dropout(x, 1.0).any() and dropout(x[:0]).shape == (0,) and dropout(x[0]).shape == ()
    assert dropout(x * torch.nan).isnan().all()
    assert tw.nn.Dropout(inplace=True)(x) is x and 20 < (x == 0).sum() < 80
    with pytest.raises(ValueError, match="between 0 and 1"):
        dropout(x, 1.1)
