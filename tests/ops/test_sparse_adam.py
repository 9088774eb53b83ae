import mmap

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from tilewright.ops import sparse_adam_
from tilewright.runtime.settings import tiles_for
from tilewright.runtime.targets import GPU_TARGETS

WIDTH = 5


def tables_for(weight):
    return weight, torch.zeros_like(weight, dtype=torch.float32), torch.zeros_like(weight, dtype=torch.float32)


def torchs_step(weight, ids, grads):
    param = weight.detach().clone(memory_format=torch.contiguous_format)
    rows = grads.reshape(-1, *weight.shape[1:])
    param.grad = torch.sparse_coo_tensor(ids.reshape(1, -1), rows, weight.shape, check_invariants=False)
    optimizer = torch.optim.SparseAdam([param], lr=0.1)
    optimizer.step()
    return param, optimizer.state[param]["exp_avg"], optimizer.state[param]["exp_avg_sq"]


def test_repeated_ids_are_summed_before_the_update(device):
    _, mean, square = tables = tables_for(torch.zeros(5, WIDTH, device=device))
    sparse_adam_(*tables, torch.tensor([3, 3], device=device), torch.ones(2, WIDTH, device=device), step=1)
    assert_close(mean[:, 0], mean.new_tensor([0, 0, 0, 0.2, 0]), rtol=1e-6, atol=0)
    assert_close(square[:, 0], square.new_tensor([0, 0, 0, 0.004, 0]), rtol=1e-6, atol=0)


@pytest.mark.parametrize("repeats", [2, 300])
def test_float16_gradients_are_summed_in_float32(device, repeats):
    tables = tables_for(torch.zeros(2, WIDTH, dtype=torch.float16, device=device))
    grads = tables[0].new_full((repeats, WIDTH), 40000)
    sparse_adam_(*tables, torch.ones(repeats, dtype=torch.int64, device=device), grads, step=1, betas=(0, 0.99999))
    assert tables[1][1, 0] == 40000 * repeats
    assert tables[2][1, 0].item() == pytest.approx(1e-5 * (40000 * repeats) ** 2)


LAYOUTS = {
    "one dimension": lambda: torch.randn(9),
    "one row": lambda: torch.randn(1, WIDTH),
    "wide": lambda: torch.randn(9, 2, 67),
    "gaps": lambda: torch.randn(9, 2 * WIDTH)[:, 2:7],
    "transposed": lambda: torch.randn(WIDTH, 9).t(),
    "no single stride": lambda: torch.randn(9, 3, 2).transpose(1, 2),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_shape_and_strides(layout):
    weight = LAYOUTS[layout]().requires_grad_()
    ids = torch.randint(len(weight), (4, 10), dtype=torch.int32)[:, ::2]
    grads = torch.randn(4, 5, *weight.shape[1:])
    expected, tables = torchs_step(weight, ids, grads), tables_for(weight)
    sparse_adam_(*tables, ids, grads, step=1, lr=0.1)
    assert_close(tables, expected)


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_gpu_tiles_with_many_programs(target):
    ids, grads = (torch.rand(9000) ** 4 * 3000).long(), torch.randint(-9, 9, (9000, WIDTH)).float()
    tables = tables_for(torch.randn(3000, WIDTH))
    expected = torchs_step(tables[0], ids, grads)
    with tiles_for(GPU_TARGETS[target]):
        sparse_adam_(*tables, ids, grads, step=1, lr=0.1)
    assert_close(tables, expected)


def test_untouched_rows_keep_their_bits():
    tables = [torch.randint(-(2**31), 2**31, (600, WIDTH), dtype=torch.int32).view(torch.float32) for _ in range(3)]
    before = [each[1::2].clone().view(torch.int32) for each in tables]
    sparse_adam_(*tables, torch.arange(0, 600, 2), torch.ones(300, WIDTH), step=3, weight_decay=0.1)
    assert_close([each[1::2].view(torch.int32) for each in tables], before)


def test_int32_ids_reach_past_32_bit_offsets():
    rows, width = 2**25 + 1, 64
    lazy = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000)
    maps = [mmap.mmap(-1, rows * width * 4, flags=lazy) for _ in range(3)]
    tables = [torch.frombuffer(each, dtype=torch.float32).view(rows, width) for each in maps]
    ids = torch.tensor([0, 2**25], dtype=torch.int32)
    sparse_adam_(*tables, ids, torch.tensor([[1.0], [-1.0]]).repeat(1, width), step=1, lr=0.5)
    assert_close(tables[0][[0, 1, -2, -1]], torch.tensor([[-0.5], [0], [0], [0.5]]).expand(4, width))


def moved_by(change, start, dtype, step=1, rows=20000):
    """With both betas zero, a step moves each weight by the rate."""
    tables = tables_for(torch.full((rows, WIDTH), start, dtype=dtype))
    grads = torch.full((rows, WIDTH), -1 if change > 0 else 1, dtype=dtype)
    sparse_adam_(*tables, torch.arange(rows), grads, step=step, lr=abs(change), betas=(0, 0), eps=0)
    return tables[0].double() - start


@pytest.mark.parametrize(
    ("dtype", "start", "spacing"),
    [
        (torch.bfloat16, 1.5, 2**-7),
        (torch.bfloat16, -1.0, 2**-8),
        (torch.float16, -1.5, 2**-10),
        (torch.float16, 1024.0, 1),
        (torch.float16, 0.0, 2**-24),
    ],
)
@pytest.mark.parametrize("share", [1 / 64, 0.75])
def test_stochastic_rounding_is_unbiased(dtype, start, spacing, share):
    moved = moved_by(share * spacing, start, dtype) / spacing
    assert moved.unique().tolist() == [0, 1]
    assert abs(moved.mean() - share) < 4 * (share * (1 - share) / moved.numel()) ** 0.5


def test_rounding_is_independent_across_steps_rows_and_columns_and_draws_no_random_number():
    state = torch.get_rng_state()
    first, again, second = (moved_by(2**-8, 1.0, torch.bfloat16, step) for step in (1, 1, 2))
    assert torch.equal(first, again) and torch.equal(state, torch.get_rng_state())
    for one, other in ((first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])):
        assert abs((one == other).double().mean() - 0.5) < 4 * 0.5 / one.numel() ** 0.5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_keeps_every_value_that_needs_none(dtype):
    values = torch.arange(-(2**15), 2**15 + 4).to(torch.int16).view(dtype).view(-1, WIDTH)
    tables = tables_for(values.clone())
    sparse_adam_(*tables, torch.arange(len(values)), torch.zeros_like(values), step=1)
    assert_close(tables[0], values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("backend", "as_tensors"), [("aot_eager", False), ("aot_eager", True), ("inductor", False)])
def test_it_compiles_whole_and_once_for_all_steps_and_rates(backend, as_tensors):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)

    def update(tables, ids, grads, step, lr):
        sparse_adam_(*tables, ids, grads, step=step, lr=lr, weight_decay=0.1)

    compiled = torch.compile(update, fullgraph=True, backend=counter)
    found = tables_for(torch.nn.Parameter(torch.randn(9, WIDTH)))
    expected = [each.detach().clone() for each in found]
    for step in range(1, 14):
        settings = (torch.tensor(step), torch.tensor(0.1 / step)) if as_tensors else (step, 0.1 / step)
        batch = torch.randint(9, (12,)), torch.randn(12, WIDTH)
        compiled(found, *batch, *settings)
        update(expected, *batch, *settings)
    assert_close(list(found), expected, rtol=0, atol=0)
    # Dynamo fixes a number until it has seen it change.
    assert counter.frame_count == (1 if as_tensors else 2)


SHARED = torch.zeros(4, WIDTH)
BAD = [
    ({"ids": torch.tensor([0, 4])}, IndexError, "id 4 is out of range for a table of 4 rows"),
    ({"ids": torch.tensor([-1, 0])}, IndexError, "id -1 is out of range"),
    ({"ids": torch.tensor([0, 2**32])}, IndexError, "id 4294967296 is out of range"),
    ({"ids": torch.zeros(2)}, RuntimeError, "int32 or int64"),
    ({"ids": [0, 1]}, TypeError, "ids must be a Tensor"),
    ({"grads": torch.ones(3, WIDTH)}, RuntimeError, r"grads must have shape \[2, 5\]"),
    ({"grads": torch.ones(2, WIDTH, device="meta")}, RuntimeError, "same device"),
    ({"exp_avg": torch.zeros(3, WIDTH)}, RuntimeError, "exp_avg must have shape"),
    ({"exp_avg": SHARED.half(), "exp_avg_sq": SHARED.half()}, RuntimeError, "must be torch.float32"),
    ({"exp_avg": SHARED, "exp_avg_sq": SHARED}, RuntimeError, "must not share memory"),
    ({"exp_avg": SHARED[0].expand(4, WIDTH)}, RuntimeError, "one memory location"),
    ({"step": 0}, ValueError, "step counts from 1"),
    ({"step": 1.5}, TypeError, "step must be an int"),
    ({"lr": torch.ones(2)}, RuntimeError, "lr must have one element"),
    ({"lr": -1}, ValueError, "lr must be at least 0"),
    ({"betas": (0.9, 1)}, ValueError, "betas must be"),
]


@pytest.mark.parametrize(("changes", "error", "message"), BAD)
def test_bad_arguments_raise_and_change_nothing(changes, error, message):
    arguments = dict(zip(("weight", "exp_avg", "exp_avg_sq"), tables_for(torch.zeros(4, WIDTH)), strict=True))
    arguments |= {"ids": torch.tensor([0, 1]), "grads": torch.ones(2, WIDTH), "step": 1}
    with pytest.raises(error, match=message):
        sparse_adam_(**arguments | changes)
    assert not arguments["weight"].any()


@pytest.mark.parametrize(("shape", "count"), [((4, WIDTH), 0), ((0, WIDTH), 0), ((4, 0), 2)])
def test_nothing_to_update(shape, count):
    tables = tables_for(torch.zeros(shape))
    sparse_adam_(*tables, torch.arange(count), torch.ones(count, shape[1]), step=1)
    assert not any(each.any() for each in tables)
