"""A launch behaves as Triton's own does."""

import sys
import types

import pytest
import torch
import triton
import triton.language as tl
from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.tools.tensor_descriptor import TensorDescriptor

import tilewright as tw
from tilewright.triton import tuning

pytestmark = pytest.mark.usefixtures("enabled")
SCALE = tl.constexpr(1)
settings = types.ModuleType("settings")
settings.SCALE = tl.constexpr(1)


@triton.jit
def add_one(x_ptr, count, BLOCK: tl.constexpr, EVEN: tl.constexpr = False):
    tl.static_assert(BLOCK <= 64)
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = None if EVEN else offs < count
    tl.store(x_ptr + offs, tl.load(x_ptr + offs, mask) + 1, mask)


def blocks_of(x):
    return lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)


def test_heuristics_a_callable_grid_and_options_for_gpus():
    kernel = triton.heuristics({"EVEN": lambda args: args["count"] % args["BLOCK"] == 0})(add_one)
    for count in (16, 13):
        x = torch.zeros(20)
        kernel[blocks_of(x[:count])](x, count, BLOCK=8, num_warps=16, num_stages=5, num_ctas=2, waves_per_eu=2)
        assert x.tolist() == [1] * count + [0] * (20 - count)


def test_errors_have_tritons_types():
    x = torch.zeros(4)
    with pytest.raises(CompileTimeAssertionFailure):
        add_one[(1,)](x, 4, 128)
    with pytest.raises(CompilationError, match="power of 2"):
        add_one[(1,)](x, 4, 3)
    with pytest.raises(KeyError, match="blocks"):
        add_one[(1,)](x, 4, 4, blocks=1)
    with pytest.raises(TypeError, match="BLOCK"):
        add_one[(1,)](x, 4)
    add_one[(0,)](x, 4, 4)
    assert not x.any()


@pytest.mark.parametrize(("protection", "expected"), [("restore_value", 6), ("reset_to_zero", 1)])
def test_tuning_builds_few_of_many_configurations_and_leaves_no_trace_in_the_data(protection, expected):
    sizes = [2**bits for bits in range(12)]
    configs = [triton.Config({"BLOCK": size}, num_warps=warps) for size in sizes for warps in (1, 2, 4, 8)]
    kernel = triton.autotune(configs, ["count"], **{protection: ["x_ptr"]})(add_one)
    kernel[blocks_of(x := torch.full((100,), 5.0))](x, 100)
    assert x.eq(expected).all() and kernel.best_config.kwargs["BLOCK"] <= 64
    assert len({config.kwargs["BLOCK"] for config in kernel.configs_timings}) == tuning.MOST_CONFIGS
    assert len(kernel.configs_timings) == tuning.MOST_CONFIGS


def test_tuning_results_are_read_back_from_disk(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    timed = []

    def timer(call, quantiles):
        timed.append(call)
        return [len(timed)] * 3

    for _ in range(2):
        configs = [triton.Config({"BLOCK": size}) for size in (4, 8)]
        kernel = triton.autotune(configs, ["count"], do_bench=timer, cache_results=True)(add_one)
        kernel[blocks_of(x := torch.zeros(9))](x, 9)
        assert x.eq(1).all() and len(timed) == 2 and kernel.best_config == configs[0]


@triton.jit
def copy_kinds(source, pair, described, address, out_ptr, absent, factor: tl.float64):
    first_ptr, shift = pair
    tl.store(out_ptr, tl.load(source).to(tl.float64))
    tl.store(out_ptr + 1, tl.load(first_ptr) + shift)
    tl.store(out_ptr + 2, tl.sum(described.load([1, 0])))
    tl.store(out_ptr + 3, tl.load(address.to(tl.pointer_type(tl.float32))))
    tl.store(out_ptr + 4, factor if absent is None else 0)


def test_every_kind_of_argument():
    bits, matrix, out = torch.tensor([-1], dtype=torch.int32), torch.arange(8.0).view(2, 4), torch.zeros(5).double()
    described = TensorDescriptor.from_tensor(matrix, [2, 4])
    copy_kinds[(1,)](
        triton.reinterpret(bits, tl.uint32), (matrix[1], 1), described, matrix[1].data_ptr(), out, None, 0.1
    )
    assert out.tolist() == [2**32 - 1, 5, 22, 4, 0.1]


@triton.jit
def require_positive(x_ptr):
    tl.device_assert(tl.load(x_ptr) > 0, "not positive")


def test_an_assertion_fires_only_under_debug():
    require_positive[(1,)](torch.zeros(1))
    with pytest.raises(tw.triton.KernelAssertionError, match=r"not positive.*test_launching.py"):
        require_positive[(1,)](torch.zeros(1), debug=True)


@triton.jit
def square_less(x_ptr):
    ptrs = x_ptr + tl.arange(0, 16)
    tl.store(ptrs, tl.load(ptrs) * tl.load(ptrs) - tl.load(ptrs + 16))


def test_fusion_of_floats_can_be_turned_off():
    x = torch.rand(16) + 1
    square_less[(1,)](pair := torch.cat([x, x * x]), enable_fp_fusion=False)
    assert not pair[:16].any()


@triton.jit
def bare_scale():
    return SCALE


@triton.jit
def qualified_scale():
    return settings.SCALE


@triton.jit
def write_result(out_ptr, FUNCTION: tl.constexpr):
    tl.store(out_ptr, FUNCTION())


@triton.jit
def write_bare(out_ptr):
    tl.store(out_ptr, SCALE)


@triton.jit
def write_qualified(out_ptr):
    tl.store(out_ptr, qualified_scale())


def scale_in_a_closure():
    one = tl.constexpr(1)

    @triton.jit
    def scale():
        return SCALE * one

    return scale


@pytest.mark.parametrize(
    ("kernel", "more"),
    [(write_bare, []), (write_qualified, [])]
    + [(write_result, [each]) for each in (bare_scale, qualified_scale, scale_in_a_closure())],
    ids=["bare", "qualified", "bare in an argument", "qualified in an argument", "in a closure"],
)
def test_a_changed_global_is_used_or_refused(monkeypatch, kernel, more):
    kernel[(1,)](out := torch.zeros(1), *more)
    for owner in (sys.modules[__name__], settings):
        monkeypatch.setattr(owner, "SCALE", tl.constexpr(2))
    try:
        kernel[(1,)](out, *more)
    except RuntimeError as error:
        assert "SCALE" in str(error)
    else:
        assert out.item() == 2


@triton.jit
def with_assembly(x_ptr):
    tl.store(x_ptr, tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tl.load(x_ptr)], tl.float32, True, 1))


def test_what_cannot_run_is_named_and_can_be_printed():
    message = r"with_assembly.*tl.inline_asm_elementwise.*test_launching.py:\d+\. Write it in Triton"
    with pytest.raises(tw.triton.UnsupportedOperationError, match=message) as raised:
        with_assembly[(1,)](torch.zeros(1))
    assert len(str(raised.getrepr(funcargs=True, showlocals=True))) < 100_000


def test_tuning_passes_over_a_configuration_that_cannot_run():
    @triton.autotune([triton.Config({"ASSEMBLY": each}) for each in (True, False)], key=[])
    @triton.jit
    def either(x_ptr, ASSEMBLY: tl.constexpr):
        if ASSEMBLY:
            with_assembly(x_ptr)
        tl.store(x_ptr, 1)

    either[(1,)](x := torch.zeros(1))
    assert x == 1


@triton.jit(noinline=True)
def _poll(arrived_ptr):
    return tl.atomic_add(arrived_ptr, 0)


@triton.jit
def meet(arrived_ptr, out_ptr, WAY: tl.constexpr):
    tl.atomic_add(arrived_ptr, 1)
    if WAY == "atomic":
        while tl.atomic_add(arrived_ptr, 0) < tl.num_programs(0):
            pass
    elif WAY == "call":
        while _poll(arrived_ptr) < tl.num_programs(0):
            pass
    elif WAY == "barrier":
        while tl.load(arrived_ptr, cache_modifier=".cv") < tl.num_programs(0):
            tl.debug_barrier()
    else:
        seen = tl.zeros((64,), tl.int32)
        while tl.sum(seen) < tl.num_programs(0):
            seen = tl.load(arrived_ptr + tl.arange(0, 64), volatile=True)
    tl.store(out_ptr + tl.program_id(0), 1)


@pytest.mark.parametrize("way", ["atomic", "call", "barrier", "tile"])
@pytest.mark.parametrize("threads", [1, 3])
def test_a_barrier_over_the_grid_passes_if_all_programs_run_and_is_an_error_if_not(set_threads, threads, way):
    set_threads(threads)
    meet[(threads,)](torch.zeros(64, dtype=torch.int32), out := torch.zeros(threads), way)
    assert out.all()
    with pytest.raises(tw.triton.DeadlockError, match=r"Split the kernel.*meet.*test_launching.py:\d+"):
        meet[(50,)](torch.zeros(64, dtype=torch.int32), torch.zeros(50), way)


@triton.jit
def count_in_memory(done_ptr, count_ptr, last):
    while tl.load(done_ptr, volatile=True) == 0:
        count = tl.load(count_ptr) + 1
        tl.store(count_ptr, count)
        tl.store(done_ptr, 1, count == last)


def test_progress_that_shows_only_in_memory_is_no_deadlock():
    done, count = torch.zeros(2, 1, dtype=torch.int32)
    count_in_memory[(1,)](done, count, 20_000_000)
    assert count == 20_000_000


@triton.jit
def pass_on(ready_ptr, totals_ptr, work):
    program, total = tl.program_id(0), 0.0
    for _ in range(work):
        total = total * 0.5 + 0.5
    if program > 0:
        while tl.atomic_add(ready_ptr + program - 1, 0) == 0:
            pass
        total += tl.load(totals_ptr + program - 1)
    tl.store(totals_ptr + program, total)
    tl.atomic_xchg(ready_ptr + program, 1)


def test_a_long_wait_for_an_earlier_program_is_no_deadlock(set_threads):
    set_threads(3)
    pass_on[(12,)](torch.zeros(12, dtype=torch.int32), totals := torch.zeros(12), 3_000_000)
    assert totals.tolist() == list(range(1, 13))
    with tw.triton.checked():
        pass_on[(12,)](torch.zeros(12, dtype=torch.int32), totals, 100)
