"""How launches live with the rest of the process: its threads, its forks, and Triton's own state."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl

from tests.runtime.support import run_python
from tilewright.common.errors import CompileError
from tilewright.compiler import host
from tilewright.runtime.launch import launch


@triton.jit
def meet(state_ptr, expected, patience):
    """Each program waits for `expected` programs to be running, and the most seen at once is recorded."""
    running, most = state_ptr, state_ptr + 1
    tl.atomic_max(most, tl.atomic_add(running, 1) + 1)
    turns = 0
    while (turns < 20_000) | ((tl.atomic_add(most, 0) < expected) & (turns < patience)):
        tl.atomic_add(state_ptr + 2, 1)
        turns += 1
    tl.atomic_add(running, -1)


@pytest.mark.parametrize("threads", [3, 1, 2])
def test_as_many_programs_run_at_once_as_torch_has_threads(threads, set_threads):
    set_threads(threads)
    state = torch.zeros(3, dtype=torch.int32)
    launch(meet, (8,), state, threads, 500_000_000)
    assert state[1] == threads


@triton.jit
def running_sums(x_ptr, y_ptr):
    offs = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    tl.store(y_ptr + offs, tl.cumsum(tl.load(x_ptr + offs), 0))


def test_python_threads_launch_side_by_side(set_threads):
    def is_right(value):
        x, y = torch.full((64, 4096), value), torch.zeros(64, 4096, dtype=torch.int64)
        launch(running_sums, (64,), x, y)
        return torch.equal(y, x.cumsum(1))

    set_threads(2)
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(is_right, range(30)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_after_a_threaded_launch(set_threads):
    """OpenMP would wait for ever for threads that the fork left behind."""
    set_threads(2)
    x, y = torch.ones(4, 4096, dtype=torch.int64), torch.zeros(2, 4, 4096, dtype=torch.int64).share_memory_()
    launch(running_sums, (4,), x, y[0])
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            launch(running_sums, (4,), x, y[1])
        finally:
            os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert torch.equal(y[1], x.cumsum(1))


UNTOUCHED = """
import os, torch, triton
from triton.runtime import driver
from tests.runtime.test_process import running_sums
from tilewright.runtime.launch import launch

def state():
    knobs = {name: group.knobs for name, group in vars(triton.knobs).items() if name in ("compilation", "runtime")}
    language = {name: id(value) for name, value in vars(triton.language.core).items()}
    return repr((vars(driver), knobs, language, dict(os.environ), running_sums.device_caches))

before = state()
x, y = torch.ones(2, 4096)
launch(running_sums, (1,), x, y.zero_())
print(int(y[-1]), state() == before, torch.cuda.is_initialized())
"""


def test_triton_is_left_as_it_was(tmp_path):
    printed = run_python("-c", UNTOUCHED, TILEWRIGHT_CACHE_DIR=tmp_path / "ours", TRITON_CACHE_DIR=tmp_path / "theirs")
    assert printed.split() == ["4096", "True", "False"]
    assert not (tmp_path / "theirs").exists()


def test_the_vector_width_can_be_named_in_the_environment(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CPU_VECTORS", " NEON ")
    assert host.instruction_set() is host.INSTRUCTION_SETS["neon"]
    monkeypatch.setenv("TILEWRIGHT_CPU_VECTORS", "mmx")
    with pytest.raises(CompileError, match="avx512, avx2"):
        host.instruction_set()
