"""Rearranged tiles, control flow and random programs. TILEWRIGHT_RANDOM_PROGRAMS=500 makes a longer search."""

import os

import pytest
import torch

from tests.compiler import programs, random_programs
from tests.compiler.run_programs import programs_in, run
from tests.runtime.support import assert_same, run_python
from tilewright.runtime.launch import checked_mode, cpu_vectors

SEEDS = range(int(os.environ.get("TILEWRIGHT_RANDOM_PROGRAMS", "12")))


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    files = [programs.__file__, folder / "generated.py"]
    files[1].write_text(random_programs.source(SEEDS))
    run_python("-m", "tests.compiler.run_programs", folder / "results.pt", *files, TRITON_INTERPRET=1)
    kernels, interpreted = programs_in(*files), torch.load(folder / "results.pt")

    def compare(name):
        assert interpreted[name].any()
        assert_same(run(kernels[name]), interpreted[name], name)

    return compare


@pytest.mark.parametrize("name", [name for name in vars(programs) if name.startswith("program_")])
def test_program(name, check):
    check(name)


@pytest.mark.parametrize("name", [name for name in vars(programs) if name.startswith("program_")])
def test_checks_do_not_change_a_result(name, check):
    with checked_mode():
        check(name)


def test_transposes_at_every_width(check, every_vector_width):
    check("program_transposes")


@pytest.mark.parametrize("seed", SEEDS)
def test_random_program(seed, check):
    with cpu_vectors(["avx512", "avx2", "neon"][seed % 3]):
        check(f"program_{seed}")
