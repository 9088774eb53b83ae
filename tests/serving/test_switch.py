import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tilewright as tw
from tilewright.serving.registry import SERVERS

LARGE = torch.ones(256, 256)


def dispatch_tables():
    return {name: torch._C._dispatch_dump(f"aten::{name}") for name in SERVERS}, set(torch.library._impls)


def test_disable_restores_the_dispatcher():
    before = dispatch_tables()
    tw.enable()
    tw.enable()
    assert all(table != before[0][name] for name, table in dispatch_tables()[0].items())
    tw.disable()
    tw.disable()
    assert dispatch_tables() == before


def test_blocks_nest_and_each_reports_its_own_calls():
    before = dispatch_tables()
    with tw.enable() as outer:
        LARGE @ LARGE
        with tw.enable() as inner:
            LARGE @ LARGE
        LARGE @ LARGE
    assert dispatch_tables() == before
    with tw.enable():
        LARGE @ LARGE
    assert (outer.report().served, inner.report().served) == ({"mm": 3}, {"mm": 1})


def test_an_error_ends_the_block():
    before = dispatch_tables()
    with pytest.raises(KeyError), tw.enable() as enabled:
        raise KeyError
    assert dispatch_tables() == before
    with pytest.raises(RuntimeError, match="has ended"), enabled:
        pass


def test_the_report_gives_reasons():
    with tw.enable() as enabled:
        for x in (LARGE, LARGE[:2, :2], LARGE.long(), LARGE.cfloat()):
            assert (x @ x)[0, 0] == len(x)
        assert (LARGE.to_sparse() @ LARGE)[0, 0] == 256
    report = enabled.report()
    assert report.served == {"mm": 1}
    reasons = "too small to gain", "not a float of 16 bits or more", "complex numbers"
    assert report.handed_back == {("mm", reason): 1 for reason in reasons}
    assert str(report).splitlines()[-1] == "Served: 1 of 4 calls"


def test_a_shape_at_which_we_are_slower_is_handed_back():
    x = torch.ones(2, 64, 32, 32)
    with tw.enable() as enabled:
        for groups in (1, 2):
            torch.nn.functional.conv2d(x, torch.ones(64, 64 // groups, 3, 3), groups=groups)
    assert enabled.report().served == {"convolution": 1}
    assert enabled.report().handed_back == {("convolution", "PyTorch is faster at this shape"): 1}


def test_other_threads_are_served():
    with tw.enable() as enabled, ThreadPoolExecutor(4) as pool:
        assert [x[0, 0] for x in pool.map(torch.mm, [LARGE] * 8, [LARGE] * 8)] == [256] * 8
    assert enabled.report().served == {"mm": 8}


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously")
@pytest.mark.parametrize("first", ["theirs", "ours"])
def test_someone_elses_kernel_wins_and_stays(first):
    with torch.library._scoped_library("aten", "IMPL") as library:
        if first == "ours":
            tw.enable()
        library.impl("bmm", lambda a, b: torch.zeros(()), "CPU", allow_override=False)
        for switch in (tw.enable, tw.disable, tw.enable):
            switch()
            assert torch.bmm(LARGE[None], LARGE[None]).item() == 0
    assert torch.bmm(LARGE[None], LARGE[None])[0, 0, 0] == 256


@pytest.mark.slow
def test_a_process_prints_nothing_and_may_end_while_enabled():
    program = "import torch, tilewright as tw; tw.enable(); torch.ones(2, 2) @ torch.ones(2, 2)"
    finished = subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-c", program], capture_output=True, text=True
    )
    assert (finished.returncode, finished.stdout, finished.stderr) == (0, "", "")
