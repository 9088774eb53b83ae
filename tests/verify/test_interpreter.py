"""Triton's own interpreter, as a witness that owes nothing to our compiler."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

from tilewright.cases.case import Size
from tilewright.cases.catalog import checked_cases
from tilewright.kernels.dense.gemm import gemm
from tilewright.runtime.cpu.compiled import CompiledKernel
from tilewright.runtime.launch import observing
from tilewright.runtime.settings import tiles_for
from tilewright.runtime.targets import GPU_TARGETS
from tilewright.verify.audit import plan_audit
from tilewright.verify.check import Draw, judge

TARGET = GPU_TARGETS["sm_90"]


def interpret_small_cases():
    """Small problems would never choose TMA, so one case is run again with it pinned."""
    runs = [(case, {}) for case in checked_cases() if case.size == Size.SMALL]
    runs += [(case, {"persistent": True}) for case in checked_cases(["linear-small"])]
    launched, failures = set(), {}
    for case, pins in runs:
        with ExitStack() as stack:
            for context in (tiles_for(TARGET), gemm.pinned(**pins), case.settings()):
                stack.enter_context(context)
            stack.enter_context(observing(lambda kernel, *_: launched.add(kernel.fn.__name__)))
            if failure := judge(partial(Draw, case, torch.float32, torch.device("cpu"))).failure:
                failures[case.name] = failure
    return {"launched": sorted(launched), "failures": failures}


@pytest.mark.slow
def test_every_kernel_gives_torchs_values_in_the_interpreter():
    finished = subprocess.run(
        [sys.executable, "-m", "tests.verify.test_interpreter"],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr[-3000:]
    report = json.loads(finished.stdout)
    assert report["failures"] == {}
    assert set(report["launched"]) == {
        record.name for record in plan_audit(checked_cases(), TARGET, full=False).recorded
    }


if __name__ == "__main__":
    with mock.patch.object(CompiledKernel, "__init__", side_effect=AssertionError("our compiler was used")):
        print(json.dumps(interpret_small_cases()))
