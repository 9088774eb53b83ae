"""The report, rehearsed on the CPU."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from tilewright.cases.catalog import checked_cases
from tilewright.common.errors import TilewrightError
from tilewright.gpu_report import pool, report, worker

ROOT = Path(__file__).parents[2]
# It answers at once, so the test of the deadline does not depend on how long torch takes to import.
STUCK_WORKER = """
import json, os, sys, time
for task, _ in map(json.loads, sys.stdin):
    print(os.getpid(), file=sys.stderr, flush=True)
    time.sleep(0 if task["stage"] == "list" or task["case"] == "quick" else 600)
    tasks = [{"case": name, "family": "f", "dtype": "float32"} for name in ("quick", "stuck", "stuck", "unreached")]
    print(json.dumps({"setting": {}, "checks": tasks, "benchmarks": tasks[1:]}), flush=True)
"""


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_it_ends_in_time_and_leaves_no_process_when_every_stage_hangs(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "WORKER", [sys.executable, "-c", STUCK_WORKER])
    start = time.monotonic()
    found = report.write_report(tmp_path, [], "cpu", seconds=8, jobs=2)
    assert 4 < time.monotonic() - start < 8
    assert found.overview() == "1 of 4 checks and 0 of 3 benchmarks ran. Failures: 0."
    assert re.search(r"^f +1 +0 +3$", (tmp_path / "summary.txt").read_text(), re.MULTILINE)
    time.sleep(1)
    workers = (tmp_path / "log.txt").read_text().split()
    assert workers and not any(map(is_running, workers))


@pytest.mark.slow
def test_the_cases_after_a_poisoned_context_a_crash_and_a_hang_still_run(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "WORKER", [sys.executable, str(Path(__file__).with_name("planted_worker.py"))])
    real_run = pool.Pool.run

    def run(self, tasks, at_once, patience, end):
        """Only the case that hangs is given little time. Its worker has already started."""
        for task in tasks:
            yield from real_run(self, [task], at_once, 3 if task.get("case") == "hang" else patience, end)

    monkeypatch.setattr(pool.Pool, "run", run)
    found = report.write_report(tmp_path, ["poison", "sound", "hang", "crash", "last", "timed-sound"], "cpu", 600, 1)
    assert {each["case"]: each.get("failure") for each in found.results[1:]} == {
        "poison": "values: RuntimeError: CUDA error: an illegal memory access was encountered",
        "crash": "the process ended with status 7",
        "sound": None,
        "hang": "no answer in 3 s",
        "last": None,
        "timed-sound": None,
    }
    summary = (tmp_path / "summary.txt").read_text()
    assert "5 of 5 checks and 1 of 1 benchmarks ran. Failures: 3." in summary
    assert re.search(r"^check +poison +float32 +values: .*illegal memory", summary, re.MULTILINE)
    assert re.search(r'planted_worker.py", line \d+ in hang', (tmp_path / "log.txt").read_text())


@pytest.mark.slow
def test_make_needs_no_environment_and_few_packages(tmp_path):
    for name in ("zlib_ng", "chardet", "xopen", "matplotlib", "trimesh", "transformers", "timm"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('a borrowed machine may lack it')")
    out, environment = tmp_path / "a report", os.environ | {"PYTHONPATH": str(tmp_path)}
    arguments = "--device cpu --jobs 1 relu-odd elementwise-relu-small"
    variables = [f"PYTHON={sys.executable}", f"VENV={tmp_path}/none", f"OUT={out}", f"ARGS={arguments}"]
    subprocess.run(["make", "gpu-report", *variables], cwd=ROOT, env=environment, check=True)
    results = list(map(json.loads, (out / "results.jsonl").read_text().splitlines()))
    assert [each["stage"] for each in results] == ["setting", "check", "compile", "bench"]
    assert re.search(r"^elementwise-relu-small +bfloat16 .* eager +\d", (out / "summary.txt").read_text(), re.MULTILINE)
    assert not (tmp_path / "none").exists()


def test_an_earlier_report_is_not_overwritten(tmp_path):
    (tmp_path / "results.jsonl").touch()
    with pytest.raises(TilewrightError, match="already holds a report"):
        report.write_report(tmp_path, [], "cpu", 60, 1)


def test_every_family_is_checked_first_and_the_most_telling_cases_are_timed_first():
    listed = worker.list_tasks({"patterns": []}, torch.device("cpu"))
    names = list(dict.fromkeys(task["case"] for task in listed["checks"]))
    assert sorted(names) == sorted(case.name for case in checked_cases() if not case.compile_only)
    families = {case.family for case in checked_cases() if case.size == worker.Size.SMALL}
    assert {case.family for case in checked_cases() if case.name in names[: len(families)]} == families
    assert [task["case"] for task in listed["benchmarks"][: len(worker.MOST_TELLING)]] == worker.MOST_TELLING
