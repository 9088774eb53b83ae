"""Runs a test's code in other processes, usually as the ranks of a gloo group."""

import multiprocessing
import os
import tempfile
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tilewright.runtime.launch import checked_mode

SECONDS = 600
# A fork of the test's own process would inherit its threads, and a new interpreter spends longer on these imports than
# most tests take. So one server imports them, and every rank is a fork of that.
multiprocessing.set_forkserver_preload(
    [__name__, "torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp", "tilewright.nn"]
)


def run_processes(count, function, *arguments):
    """Calls `function(index, *arguments)` in each. The first failure ends the others, and is raised here."""
    context = torch.multiprocessing.start_processes(
        _start, (dict(os.environ), function, arguments), count, join=False, start_method="forkserver"
    )
    deadline = time.monotonic() + SECONDS
    try:
        while not context.join(timeout=1):
            assert time.monotonic() < deadline, f"{function.__name__} did not finish in {SECONDS} s"
    finally:
        for process in context.processes:
            process.kill()


def run_ranks(count, function, *arguments):
    """Calls `function(rank, *arguments)` in each process of a new group."""
    if not dist.is_available():
        pytest.skip("needs torch.distributed")
    with tempfile.TemporaryDirectory() as folder:
        run_processes(count, _in_group, count, folder, function, arguments)


def join_group(rank, count, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=200), count, rank)


def _start(index, environment, function, arguments):
    """The server has the environment of whichever test started it."""
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with checked_mode(environment.get("TILEWRIGHT_CHECKED", "0") not in ("", "0")):
        function(index, *arguments)


def _in_group(rank, count, folder, function, arguments):
    join_group(rank, count, folder)
    function(rank, *arguments)
    dist.barrier()
    dist.destroy_process_group()
