"""The processes that do the tasks. This one never imports torch, so nothing that a card does can hold it up."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import IO, Any

Task = dict[str, Any]
# A task, with what was found. It has a `failure` unless all went well.
Result = dict[str, Any]
WORKER = [sys.executable, "-m", "tilewright.gpu_report.worker"]


class Pool:
    """A worker is never used after a failure, which may have poisoned its CUDA context."""

    def __init__(self, size: int, log: IO[str]) -> None:
        self._log = log
        self._answers: queue.Queue[tuple[subprocess.Popen[str], Result]] = queue.Queue()
        self._busy: dict[subprocess.Popen[str], tuple[Task, float]] = {}
        self._idle = deque(self._start() for _ in range(size))

    def run(self, tasks: Iterable[Task], at_once: int, patience: float, end: float) -> Iterator[Result]:
        """Each task has `patience` seconds. One that is under way at the time `end` has no result."""
        waiting = deque(tasks)
        while (waiting or self._busy) and time.monotonic() < end:
            while waiting and len(self._busy) < at_once:
                self._assign(waiting.popleft(), time.monotonic() + patience)
            worker, (_, due) = min(self._busy.items(), key=lambda item: item[1][1])
            try:
                worker, answer = self._answers.get(timeout=max(0, min(due, end) - time.monotonic()))
            except queue.Empty:
                if end <= due:
                    break
                answer = {"failure": f"no answer in {patience:g} s", "hung": True}
            if worker in self._busy:
                task, _ = self._busy.pop(worker)
                if answer.get("failure"):
                    _kill(worker)
                else:
                    self._idle.appendleft(worker)
                yield task | answer
        while self._busy:
            _kill(self._busy.popitem()[0])

    def close(self) -> None:
        for worker in (*self._idle, *self._busy):
            _kill(worker)

    def _assign(self, task: Task, due: float) -> None:
        self._idle = deque(worker for worker in self._idle if worker.returncode is None)
        worker: Any = self._idle.popleft() if self._idle else self._start()
        self._busy[worker] = task, due
        # Its listener reports a worker that has just ended.
        with contextlib.suppress(BrokenPipeError, ValueError):
            os.write(worker.stdin.fileno(), f"{json.dumps([task, due])}\n".encode())

    def _start(self) -> subprocess.Popen[str]:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        # In a group of its own, so that its compilers are killed with it.
        worker = subprocess.Popen(WORKER, **pipes, env=environment, text=True, process_group=0)
        threading.Thread(target=self._listen, args=[worker], daemon=True).start()
        return worker

    def _listen(self, worker: subprocess.Popen[str]) -> None:
        with worker:
            for line in worker.stdout or ():
                if line.endswith("\n"):
                    self._answers.put((worker, json.loads(line)))
        self._answers.put((worker, {"failure": f"the process ended with status {worker.returncode}"}))


def _kill(worker: subprocess.Popen[str]) -> None:
    """It does not wait, as a process that is stuck in the driver may never end."""
    if worker.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
