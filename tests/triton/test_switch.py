"""What `enable` changes, for how long, and for which tensors."""

import importlib.metadata
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.compiler import CompiledKernel
from triton.runtime.autotuner import Autotuner

import tilewright as tw
from tilewright.runtime.audit.stand_in import StandInDriver
from tilewright.runtime.targets import GPU_TARGETS
from tilewright.triton import routing, tuning

ROOT = Path(__file__).parents[2]


@triton.jit
def double(x_ptr, BLOCK: tl.constexpr):
    ptrs = x_ptr + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(ptrs, 2 * tl.load(ptrs))


def state():
    classes = triton.JITFunction, Autotuner, CompiledKernel, type(triton.runtime.driver)
    return [dict(vars(each)) for each in classes], dict(triton.backends.backends)


def test_it_nests_and_leaves_nothing_behind():
    before, x = state(), torch.ones(4)
    with tw.triton.enable():
        with tw.triton.enable():
            double[(1,)](x, 4)
        double[(1,)](x, 4)
    assert state() == before and x.tolist() == [4] * 4
    tw.triton.enable(), tw.triton.enable()
    tw.triton.disable()
    assert state() == before
    with pytest.raises((RuntimeError, ValueError)):
        double[(1,)](x, 4)


def test_importing_changes_nothing_for_triton_or_inductor():
    program = """
import torch, triton
from torch.utils._triton import has_triton
def state():
    has_triton.cache_clear()
    return dict(triton.backends.backends), triton.JITFunction.run, dict(vars(triton.runtime.driver)), has_triton()
before = state()
import tilewright as tw
assert state() == before
with tw.triton.enable():
    assert has_triton()
assert has_triton() == before[-1]
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)


def test_other_threads_are_served(enabled):
    rows = torch.ones(4, 8)
    threads = [threading.Thread(target=double[(1,)], args=(row, 8)) for row in rows]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert rows.eq(2).all()


def test_a_handle_launches_and_outlives_the_block():
    with tw.triton.enable():
        handle = double.warmup(torch.float32, 2, grid=(1,))
    handle._init_handles()
    handle[(2, 1, 1)](x := torch.ones(4), 2)
    assert x.tolist() == [2] * 4 and "tt.store" in handle.asm["ttir"]
    assert handle.n_regs > 0 and handle.metadata.shared > 0


@pytest.fixture
def beside_a_gpu(enabled, monkeypatch):
    """A meta tensor stands for one on the card."""
    for module in (routing, tuning):
        monkeypatch.setattr(module, "is_beside_gpu", lambda: True)
    for name in ("_default", "_active"):
        monkeypatch.setattr(triton.runtime.driver, name, StandInDriver(GPU_TARGETS["sm_80"]))


def test_beside_a_gpu_each_launch_goes_where_its_tensors_are(beside_a_gpu):
    double[(1,)](x := torch.ones(4), 4)
    assert x.tolist() == [2] * 4
    assert double.warmup(x.to("meta"), 4, grid=(1,)).metadata.target.arch == 80
    assert triton.runtime.driver.active.get_current_target().backend == "cuda"


def test_beside_a_gpu_the_cpus_tuning_is_kept_apart(beside_a_gpu):
    tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (2, 4)], [], restore_value=["x_ptr"])(double)
    tuned[lambda meta: (8 // meta["BLOCK"],)](x := torch.ones(8))
    assert x.tolist() == [2] * 8 and tuned.best_config in tuned.configs and not tuned.cache


@pytest.mark.gpu
def test_one_kernel_runs_on_both_devices(enabled):
    for device in ("cuda", "cpu", "cuda"):
        double[(1,)](x := torch.ones(4, device=device), 4)
        assert x.tolist() == [2] * 4


def test_the_driver_answers_what_libraries_ask(enabled):
    with routing.served_by(routing.CPU):
        active = triton.runtime.driver.active
        assert active.get_current_target().backend == "cpu" and active.get_active_torch_device().type == "cpu"
        assert active.utils.get_device_properties(0)["multiprocessor_count"] == torch.get_num_threads()
        call = mock.Mock()
        assert triton.testing.do_bench(call, warmup=1, rep=1) > 0 and call.call_count > 6


SUITE = """
import torch, triton, triton.language as tl

@triton.jit
def fill(x_ptr):
    tl.store(x_ptr, 7)

def test_one_program():
    fill[(1,)](x := torch.zeros(1))
    assert x.item() == 7

def test_two_programs():
    fill[(2,)](torch.zeros(1))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "outcome"),
    [([], "2 failed"), (["--triton-cpu"], "2 passed"), (["--triton-cpu=checked"], "1 failed, 1 passed")],
)
def test_the_pytest_option(tmp_path, options, outcome):
    if not any(importlib.metadata.distributions(name="tilewright")):
        pytest.skip("the option comes with the installed package")
    (tmp_path / "test_fill.py").write_text(SUITE)
    command = [sys.executable, "-m", "pytest", *options, "test_fill.py"]
    assert outcome in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
