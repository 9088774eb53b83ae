import random
from functools import partial
from itertools import accumulate, pairwise

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from tests.compare import DTYPES, assert_matches_torch
from tilewright.ops import grouped_mm
from tilewright.runtime.settings import tiles_for
from tilewright.runtime.targets import GPU_TARGETS

FORMS = ["rows", "sums", "columns"]


def operands(form, groups, length, device, dtype=torch.float32, sides=(24, 40)):
    m, n = sides
    shapes = {"rows": [(length, m), (groups, m, n)], "sums": [(m, length), (length, n)]}
    return [torch.randn(shape).to(device, dtype) for shape in shapes.get(form, [(groups, m, n), (n, length)])]


def loop(a, b, ends):
    spans = list(enumerate(pairwise([0, *ends])))
    if a.dim() == 3:
        return loop(b.mT, a.mT, ends).mT
    if b.dim() == 2:
        return torch.stack([a[:, start:stop] @ b[start:stop] for _, (start, stop) in spans])
    return F.pad(torch.cat([a[start:stop] @ b[group] for group, (start, stop) in spans]), (0, 0, 0, len(a) - ends[-1]))


def check(a, b, ends):
    offs = torch.tensor(ends, dtype=torch.int32, device=a.device)
    assert_matches_torch(partial(grouped_mm, offs=offs), partial(loop, ends=ends), a, b)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_empty_groups_and_a_rest_after_the_last(device, form, dtype):
    check(*operands(form, 5, 400, device, dtype), [0, 300, 300, 377, 377])


@pytest.mark.parametrize("target", [None, "sm_90"])
def test_random_groups(device, target):
    choose = random.Random(0).choice
    with tiles_for(GPU_TARGETS[target] if target else None):
        for groups in (1, 2, 7, 130):
            ends = list(accumulate(choose([0, 0, 1, 15, 16, 64, 65, 129]) for _ in range(groups)))
            check(*operands("rows", groups, ends[-1] + choose([0, 70]), device, torch.float64), ends)


@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="this torch lacks the twin")
@pytest.mark.parametrize("form", [*FORMS, "batch"])
def test_the_twin_agrees(form):
    a, b = operands(form, 3, 32, "cpu") if form != "batch" else (torch.randn(3, 8, 4), torch.randn(3, 4, 12))
    offs = None if form == "batch" else torch.tensor([8, 8, 32], dtype=torch.int32)
    torch.testing.assert_close(grouped_mm(a, b, offs=offs), F.grouped_mm(a, b, offs=offs))


def test_what_lies_after_the_last_group_is_never_read(device):
    (a, b), offs = operands("rows", 2, 9, device), torch.tensor([2, 5], dtype=torch.int32, device=device)
    a[5:] = torch.nan
    out = grouped_mm(a.requires_grad_(), b.requires_grad_(), offs=offs)
    out.backward(out.detach().index_fill(0, torch.arange(5, 9, device=device), torch.nan))
    assert not out[5:].any() and not a.grad[5:].any() and b.grad.isfinite().all()


def test_nothing_is_read_back():
    """Fake tensors have no values to read."""
    offs = torch.tensor([2, 5], dtype=torch.int32)
    graph = make_fx(lambda a, b, offs: grouped_mm(a, b, offs=offs), tracing_mode="fake")
    inputs = operands("rows", 2, 9, "cpu")
    torch.testing.assert_close(graph(*inputs, offs)(*inputs, offs + 2), loop(*inputs, [4, 7]))


def test_autocast_and_a_wide_result(device):
    (a, b), offs = operands("rows", 2, 9, device), torch.tensor([2, 9], dtype=torch.int32, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        narrow, wide = grouped_mm(a, b, offs=offs), grouped_mm(a, b, offs=offs, out_dtype=torch.float32)
    assert torch.equal(narrow, wide.bfloat16())
    torch.testing.assert_close(wide, loop(a.bfloat16().float(), b.bfloat16().float(), [2, 9]))


def test_second_derivatives(device):
    inputs = [x.requires_grad_() for x in operands("rows", 2, 5, device, torch.float64, (2, 3))]
    offs = torch.tensor([2, 4], dtype=torch.int32, device=device)
    assert torch.autograd.gradgradcheck(partial(grouped_mm, offs=offs), inputs, fast_mode=True)


@pytest.mark.parametrize("ends", [[5, 3, 9], [-1, 3, 9], [1, 3, 10], [2**31 - 1, 0, 9]], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_offsets_that_fall_or_leave_the_matrix(form, ends):
    with pytest.raises(RuntimeError, match="from 0 to 9"):
        grouped_mm(*operands(form, 3, 9, "cpu"), offs=torch.tensor(ends, dtype=torch.int32))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"offs": None}, "offs must be given"),
        ({"offs": torch.tensor([2, 9])}, "int32"),
        ({"offs": torch.tensor([9], dtype=torch.int32)}, "each of the 1 groups"),
        ({"mat_a": torch.ones(9, 5)}, "contraction"),
        ({"bias": torch.ones(40)}, "bias"),
        ({"out_dtype": torch.float16}, "out_dtype"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    a, b = operands("rows", 2, 9, "cpu")
    with pytest.raises(RuntimeError, match=message):
        grouped_mm(**{"mat_a": a, "mat_b": b, "offs": torch.tensor([2, 9], dtype=torch.int32)} | changes)
