"""Every kernel goes through Triton's real CUDA launcher, which the audit never reaches, onto a stub of libcuda."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from triton.backends.nvidia.driver import include_dirs

from tilewright.runtime.cpu.build import find_compiler

HERE = Path(__file__).parent


@pytest.mark.slow
def test_every_kernel_reaches_the_driver_as_it_would_from_triton(tmp_path):
    options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *(f"-I{folder}" for folder in include_dirs)]
    subprocess.run([*find_compiler(), *options, HERE / "libcuda.c", "-o", tmp_path / "libcuda.so.1"], check=True)
    environment = os.environ | {
        "TRITON_LIBCUDA_PATH": str(tmp_path),
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")])),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    done = subprocess.run([sys.executable, HERE / "stub_card.py"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout.splitlines()[-1])
    assert report["faults"] == {}
    assert report["missed"] == []
    assert any("persistent" in name for name in report["compared"]), "no launch had a TMA descriptor"
