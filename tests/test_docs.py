import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tilewright.bench.runner import Runner
from tilewright.cli import main
from tilewright.verify.check import compare

ROOT = Path(__file__).parents[1]
PAGES = {str(page.relative_to(ROOT)): page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
# These have tests of their own: the first in tests/ops/sparse/test_guide.py, and the others below.
TESTED_APART = ["docs/sparse.md", "docs/benchmarks.md", "docs/tuning.md", "docs/verification.md"]
TESTED_APART += ["docs/architecture.md", "docs/your-kernels.md"]
TESTED_APART += ["docs/checkpoints.md", "docs/checkpoint-importing.md", "docs/checkpoint-exporting.md"]


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


def run_examples(page, **names):
    for block in blocks(page):
        exec(block, names)
    return names


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page) and page not in TESTED_APART])
def test_the_examples_compute_gradients(page):
    names = run_examples(page)
    trained = list(names["model"].parameters())[-1] if "model" in names else names["x"]
    assert trained.grad.dtype == torch.float32 and trained.grad.abs().sum() > 0


def test_the_checkpoint_examples_and_commands_run():
    names = run_examples("docs/checkpoints.md")
    rules = names["rules"]
    run_examples("docs/checkpoint-importing.md", **names)
    run_examples("docs/checkpoint-exporting.md", **names)
    assert Path("exported", "model.safetensors").exists()
    Path("merge.rules").write_text("\n".join(rules))
    (commands,) = blocks("docs/checkpoint-exporting.md", "sh")
    for command in commands.splitlines():
        with pytest.raises(SystemExit) as ending:
            main(shlex.split(command, comments=True)[1:])
        assert ending.value.code == 0, command


def test_the_examples_of_a_users_own_kernels_run():
    """From a file, as Triton reads a kernel's source."""
    Path("sums.py").write_text("\n".join(blocks("docs/your-kernels.md")))
    printed = subprocess.check_output([sys.executable, "sums.py"], text=True)
    assert "Racing load" in printed and "Compiled for sm_90" in printed


def test_the_example_of_a_benchmark_case_runs():
    (case,) = run_examples("docs/benchmarks.md")["CASES"]
    assert Runner(torch.device("cpu"), torch.float32, ["eager"], seconds=0).run(case).failure is None


def test_the_example_of_a_declaration_runs():
    small, _, forward, both = run_examples("docs/verification.md")["CASES"]
    assert compare(small, torch.float32, torch.device("cpu")).failure is None
    assert (forward.name, both.name) == ("elementwise-tanh-fwd", "elementwise-tanh-fwdbwd")


def test_the_example_of_a_tunable_choice_is_the_real_one():
    (example,) = blocks("docs/tuning.md")
    assert any(
        example.removesuffix(" ...\n") in path.read_text() for path in (ROOT / "tilewright/kernels").rglob("*.py")
    )


@pytest.mark.slow
def test_the_example_of_a_new_operator_passes_its_checks_and_makes_the_c_that_is_shown(tmp_path):
    shutil.copytree(ROOT / "tilewright", "tilewright")
    for block in blocks("docs/architecture.md"):
        with open(block.partition("\n")[0].removeprefix("# "), "a") as file:
            file.write(block)
    environment = {"PYTHONPATH": str(tmp_path), "TILEWRIGHT_CPU_VECTORS": "avx512", "TILEWRIGHT_DUMP_DIR": "dump"}
    (commands,) = blocks("docs/architecture.md", "sh")
    for command, brevity in zip(commands.splitlines(), ([], ["--target", "sm_90"], ["--list"]), strict=True):
        run = [sys.executable, "-m", *command.split(), *brevity]
        assert "softsign" in subprocess.check_output(run, env=os.environ | environment, text=True)
    (shown,) = blocks("docs/compiler.md", "c")
    dumped = ["".join(file.read_text().split()) for file in Path("dump").glob("softsign_kernel*")]
    assert any("".join(shown.split()) in each for each in dumped)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`]*`", "", PAGES[page].read_text())
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)
