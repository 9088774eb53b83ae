"""Checked mode, the audit and the explanation, on kernels that are not ours."""

import pytest
import torch
import triton
import triton.language as tl

import tilewright as tw
from tilewright.cases import gpu_style


@triton.jit
def total_under_lock(x_ptr, total_ptr, lock_ptr, LOCKS: tl.constexpr):
    if LOCKS:
        while tl.atomic_cas(lock_ptr, 0, 1) == 1:
            pass
    tl.store(total_ptr, tl.load(total_ptr) + tl.load(x_ptr + tl.program_id(0)))
    tl.atomic_xchg(lock_ptr, 0)


def add_up(x, total, locks=True):
    total_under_lock[(len(x),)](x, total, torch.zeros(1, dtype=torch.int32), locks)
    return total


def test_a_lock_orders_programs_and_without_it_they_race():
    with tw.triton.checked():
        assert add_up(torch.ones(9), torch.zeros(1)) == 9
        with pytest.raises(tw.triton.MemoryFaultError, match=r"Racing load.*total_ptr.*test_for_authors.py"):
            add_up(torch.ones(9), torch.zeros(1), locks=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int32], ids=str)
def test_a_read_of_what_nothing_wrote(dtype):
    with tw.triton.checked():
        x = torch.zeros(1, dtype=dtype).new_empty(9)
        x[:6] = 1
        assert add_up(x[:6], torch.zeros(1, dtype=dtype)) == 6
        with pytest.raises(tw.triton.MemoryFaultError, match=r"Unwritten read: .* loads offset 6 of x_ptr"):
            add_up(x, torch.zeros(1, dtype=dtype))


def test_an_unwritten_read_in_a_backward_pass():
    x = torch.ones(3, requires_grad=True)
    x.register_hook(lambda grad: add_up(grad.contiguous(), torch.empty(1)).expand(3))
    with tw.triton.checked(), pytest.raises(tw.triton.MemoryFaultError, match="Unwritten read"):
        x.sum().backward()


def test_an_ordinary_nan_is_not_unwritten_and_bounds_are_checked():
    with tw.triton.checked():
        assert add_up(torch.empty(2).fill_(torch.nan), torch.zeros(1)).isnan()
        with pytest.raises(tw.triton.MemoryFaultError, match="Out of bounds"):
            gpu_style.add(torch.ones(100), torch.ones(99))


def test_the_audit_covers_each_configuration_and_runs_nothing():
    configs = [
        triton.Config({"TILE_M": side, "TILE_N": side, "TILE_K": 64, "BAND": 8}, num_stages=stages)
        for side, stages in ((64, 3), (128, 8))
    ]
    kernel = triton.autotune(configs, [])(gpu_style.matmul_kernel.fn)
    a, c = torch.ones(256, 256).half(), torch.zeros(256, 256).half()
    report = tw.triton.audit(lambda: kernel[(1,)](a, a, c, 256, 256, 256, 256, 1, 256, 1), "A100")
    modest, greedy = report.kernels
    assert modest.uses_tensor_cores and 0 < modest.registers <= 255 and not modest.faults
    assert greedy.shared_bytes > 166_912 and "shared memory" in report.faults[0]
    assert "TILE_M=128" in str(report) and not c.any()


@pytest.mark.parametrize("gpu", ["H100", "gfx942"])
def test_the_audit_takes_a_kernel_that_is_local_to_a_function(gpu):
    @triton.jit
    def clear(x_ptr):
        tl.store(x_ptr + tl.arange(0, 4096), 0)

    report = tw.triton.audit(lambda: clear[(1,)](torch.ones(4096), num_warps=64), gpu)
    assert "threads in a block" in report.faults[0] and not report.kernels[0].uses_tensor_cores


def test_the_audit_names_the_gpus_that_it_knows():
    with pytest.raises(ValueError, match=r"'T4'.*H100"):
        tw.triton.audit(print, "T4")


@triton.jit
def many_ways(x_ptr, index_ptr, out_ptr, length, stride):
    lanes = tl.arange(0, 64)
    x = tl.load(x_ptr + lanes, lanes < length)
    x += tl.load(x_ptr + lanes % length)
    x += tl.load(x_ptr + tl.load(index_ptr + lanes))
    x += tl.load(x_ptr + lanes * stride)
    x += tl.load(x_ptr + 2 * lanes)
    x += tl.load(x_ptr + lanes, x > 0)
    x += tl.sum(tl.load(x_ptr + tl.arange(0, 2)))
    tl.atomic_add(out_ptr + lanes, x)


def test_the_explanation_gives_each_slow_line_its_reason():
    x = torch.zeros(1)
    explanation = tw.triton.explain(lambda: many_ways[(1,)](x, x.int(), x, 5, 3))
    first = many_ways.fn.__code__.co_firstlineno
    reasons = {int(each.location.rpartition(":")[2]) - first: each.reason for each in explanation.slow}
    expected = {4: "`%`", 5: "loaded", 6: "stride", 7: "2 apart", 8: "mask", 9: "shorter", 10: "atomic"}
    assert reasons.keys() == expected.keys() and all(words in reasons[line] for line, words in expected.items())
    assert "many_ways" in str(explanation)


def test_the_explanation_follows_pointers_through_a_loop():
    a = torch.zeros(64, 64)
    with tw.triton.enable():
        launch = gpu_style.matmul_kernel.fn[(1,)]
        (slow,) = tw.triton.explain(lambda: launch(a, a, a, 64, 64, 64, 64, 1, 64, 1, 64, 64, 32, 8)).slow
    assert slow.method == "tested rows" and "`%`" in slow.reason
