"""The way in to `tilewright train`: alone, in workers of our own, or under `torchrun`."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import cast

import torch

from tilewright.common.errors import TilewrightError
from tilewright.recipes.errors import TrainingError
from tilewright.recipes.events import Event, Listener, Result
from tilewright.recipes.ranks import Rank
from tilewright.recipes.settings import Settings
from tilewright.recipes.training import train_rank

Setup = Callable[[], contextlib.AbstractContextManager[object]]


def train(
    settings: Settings, listener: Listener = lambda _: None, worker_setup: Setup = contextlib.nullcontext
) -> Result:
    """Each worker of our own runs inside `worker_setup()`, since it inherits none of this process's state."""
    rank = Rank.from_environment()
    if rank is None and settings.nproc > 1:
        return _train_in_workers(settings, listener, worker_setup)
    if rank is not None and settings.nproc not in (1, rank.local_count):
        raise TrainingError(f"torchrun has started the ranks already; leave out --nproc {settings.nproc}")
    return train_rank(settings, rank or Rank(), listener)


def speaks_for_the_run() -> bool:
    """Under `torchrun` every rank runs the command, and only the first should print."""
    return (Rank.from_environment() or Rank()).index == 0


def _train_in_workers(settings: Settings, listener: Listener, setup: Setup) -> Result:
    """Rank 0's result. The first error of any rank ends them all and is raised here. No worker outlives the run."""
    count = settings.nproc
    threads = max(1, torch.get_num_threads() // count)
    # A forked child inherits neither a usable CUDA context nor OpenMP's threads.
    context = multiprocessing.get_context("spawn")
    workers: dict[Connection, BaseProcess] = {}
    with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
        try:
            with _interrupts_held():
                for index in range(count):
                    rank = Rank(index, count, index, count, rendezvous=f"file://{folder}/rendezvous")
                    receiver, sender = context.Pipe(duplex=False)
                    arguments = (settings, rank, threads, sender, setup)
                    worker = context.Process(target=_work, args=arguments, name=f"rank {index}")
                    worker.start()
                    workers[receiver] = worker
                    sender.close()
            return _supervise(workers, listener)
        finally:
            # All are stopped before any is awaited, so that none lives to complain of another's end.
            for each in workers.values():
                each.kill()
            for connection, each in workers.items():
                each.join()
                connection.close()


@contextlib.contextmanager
def _interrupts_held() -> Iterator[None]:
    """Children started in here never see Ctrl-C, not even while they import; the parent stops them instead."""
    # Starting the tracker unblocks SIGINT, so that must be over first.
    resource_tracker.ensure_running()
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _supervise(workers: dict[Connection, BaseProcess], listener: Listener) -> Result:
    results: dict[Connection, Result] = {}
    while running := [connection for connection in workers if connection not in results]:
        # Everything is received before anything is raised: a rank's death explains its peers' errors.
        ready = cast(list[Connection], wait(running))
        for connection, message in [(each, _receive(each, workers[each])) for each in ready]:
            if isinstance(message, Event):
                listener(message)
            elif isinstance(message, Result):
                results[connection] = message
            else:
                raise message
    return results[next(iter(workers))]


def _receive(connection: Connection, worker: BaseProcess) -> Event | Result | Exception:
    try:
        return connection.recv()
    except EOFError:
        worker.join()
        status = worker.exitcode or 0
        ending = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        raise TrainingError(f"{worker.name} {ending} before it had finished") from None


def _end_with_parent() -> None:
    """A rank that outlived `kill -9` of the command could save over the checkpoint of the run that resumes it."""
    cast(BaseProcess, multiprocessing.parent_process()).join()
    os._exit(1)


def _work(settings: Settings, rank: Rank, threads: int, parent: Connection, setup: Setup) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    # The ranks share this machine, so they need not listen on a network or resolve its name.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(threads)
    outcome: Result | Exception
    try:
        with setup():
            outcome = train_rank(settings, rank, parent.send if rank.index == 0 else lambda _: None)
    except TilewrightError as error:
        outcome = error
    except Exception:
        outcome = RuntimeError(f"rank {rank.index} failed:\n{traceback.format_exc()}")
    # A parent that is gone has no use for the outcome.
    with contextlib.suppress(BrokenPipeError):
        parent.send(outcome)
