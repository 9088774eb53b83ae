"""Reads tasks from stdin, and answers each with a line of JSON."""

from __future__ import annotations

import dataclasses
import faulthandler
import importlib.util
import itertools
import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterable
from contextlib import closing
from functools import cache

import torch

from tilewright.bench.runner import Runner, select_peers
from tilewright.cases import catalog
from tilewright.cases.case import Case, Size
from tilewright.cases.maker import Maker
from tilewright.cases.workload import COMPILE, OURS
from tilewright.common.dtypes import dtype_name
from tilewright.common.errors import TilewrightError
from tilewright.gpu_report.pool import Result, Task
from tilewright.recipes.devices import choose_device, describe_hardware, make_current, synchronize, versions
from tilewright.verify.check import planned_checks

# Timed first: the tensor cores, the memory's bandwidth, the cost of a call, and one of each harder kind.
MOST_TELLING = """
    gemm-4096-nt conv-resnet-128-fwdbwd elementwise-relu-large elementwise-relu-small linear-gelu-fwdbwd
    norm-layer-1024-fwdbwd softmax-1024-fwdbwd loss-linear-cross-entropy-fwdbwd optim-adamw-many gemm-few-rows-nt
    sparse_attention-window-fwdbwd sparse_conv-cached-fwdbwd hash-train-zipf linear-small-fwdbwd optim-adamw-small
""".split()
# The others are timed in bfloat16.
_FLOAT32_FAMILIES = {"embedding", "hash", "model", "optim", "sparse_adam", "sparse_matrix", "train"}
_SECONDS_A_CONTENDER = 0.1


def list_tasks(task: Task, device: torch.device) -> Result:
    chosen = catalog.select(catalog.all_cases(), task["patterns"])
    checked = [case for case in chosen if case.size != Size.BENCHMARK and not case.compile_only]
    checked = sorted(_families_in_turn(checked), key=lambda case: case.size != Size.SMALL)
    timed = sorted(_families_in_turn(filter(_is_timed, chosen)), key=_rank)
    return {
        "setting": versions() | {"device": str(device), "hardware": describe_hardware(device)},
        "checks": [_task(case, dtype) for case in checked for dtype in case.dtypes],
        "benchmarks": [_task(c, torch.float32 if c.family in _FLOAT32_FAMILIES else torch.bfloat16) for c in timed],
    }


def _is_timed(case: Case) -> bool:
    """Checkpoints tell of the disk, `tw.triton` of the CPU, and `torch.compile` would take up all the time."""
    is_relevant = case.size == Size.BENCHMARK and case.family not in ("checkpoint", "triton")
    is_relevant &= not case.name.endswith("-compiled")
    return is_relevant and not (case.needs and not importlib.util.find_spec(case.needs))


def _rank(case: Case) -> int:
    return MOST_TELLING.index(case.name) if case.name in MOST_TELLING else len(MOST_TELLING)


def _families_in_turn(cases: Iterable[Case]) -> list[Case]:
    families = [list(family) for _, family in itertools.groupby(cases, lambda case: case.family)]
    return [case for turn in itertools.zip_longest(*families) for case in turn if case]


def _task(case: Case, dtype: torch.dtype) -> Task:
    return {"case": case.name, "family": case.family, "dtype": dtype_name(dtype)}


def _case(task: Task) -> Case:
    return next(case for case in catalog.all_cases() if case.name == task["case"])


def check(task: Task, device: torch.device) -> Result:
    errors = {}
    for run in planned_checks([dataclasses.replace(_case(task), dtypes=[getattr(torch, task["dtype"])])], device):
        outcome = run()
        if outcome.accuracy:
            errors = {"our_error": outcome.accuracy.ours, "torch_error": outcome.accuracy.theirs}
        if outcome.failure:
            return errors | {"failure": f"{outcome.aspect}: {outcome.failure}"}
    return errors


def compile_benchmark(task: Task, device: torch.device) -> Result:
    """One call leaves the kernels in the cache on disk."""
    with closing(Maker(device, getattr(torch, task["dtype"]))) as make:
        for contender in _case(task).workload(make).contenders:
            if contender.name == OURS:
                contender.prepare()()
    return {}


def bench(task: Task, device: torch.device) -> Result:
    return _runner(device, task["dtype"]).run(_case(task)).as_json()


@cache
def _runner(device: torch.device, dtype: str) -> Runner:
    peers = [peer for peer in select_peers("all") if peer != COMPILE]
    return Runner(device, getattr(torch, dtype), peers, _SECONDS_A_CONTENDER)


def _answer(task: Task) -> Result:
    work = {"list": list_tasks, "check": check, "compile": compile_benchmark, "bench": bench}[task["stage"]]
    try:
        make_current(device := choose_device(task["device"]))
        result = work(task, device)
        if not result.get("failure"):
            # A kernel's fault shows only here, and other workers need the memory.
            synchronize(device)
            torch.cuda.empty_cache()
        return result
    except Exception as error:
        traceback.print_exc()
        return {"failure": str(error) if isinstance(error, TilewrightError) else f"{type(error).__name__}: {error}"}


def main() -> None:
    # Compilers print to stdout.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    faulthandler.enable()
    threads = torch.get_num_threads()
    for task, due in map(json.loads, sys.stdin):
        print(f"process {os.getpid()}: {task}", file=sys.stderr, flush=True)
        torch.set_num_threads(threads if task["stage"] in ("list", "bench") else 1)
        # The log gets the stack of a task that hangs, and the alarm ends it even if the pool is gone.
        left = max(due - (start := time.monotonic()), 2)
        faulthandler.dump_traceback_later(left - 1)
        signal.alarm(int(left) + 5)
        result = _answer(task) | {"seconds": round(time.monotonic() - start, 2)}
        signal.alarm(0)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(result), file=answers, flush=True)


if __name__ == "__main__":
    main()
