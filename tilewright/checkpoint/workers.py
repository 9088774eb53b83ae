"""Threads that work beside a save or a load.

`threading`, `queue.Queue` and executors take their locks in Python code, where Ctrl-C can leave one taken for good.
Executors also refuse work in a save that outlives the main thread. So this rests on native calls alone.
"""

from __future__ import annotations

import _thread
import contextlib
from collections.abc import Callable, Iterator
from queue import SimpleQueue

Job = Callable[[], object]


@contextlib.contextmanager
def workers(threads: int = 1, most_waiting: int | None = None) -> Iterator[Callable[[Job], None]]:
    """Gives a function that hands over a job. One thread runs them in order.

    The block's end waits for all jobs, and raises the first failure. If the block fails, the jobs left are dropped.
    """
    jobs: SimpleQueue[Job | None] = SimpleQueue()
    outcomes: SimpleQueue[BaseException | None] = SimpleQueue()
    is_over, started, unfinished = False, 0, 0

    def work() -> None:
        while (job := jobs.get()) and not is_over:
            try:
                job()
            except BaseException as error:
                outcomes.put(error)
            else:
                outcomes.put(None)
        jobs.put(None)

    def wait_until(most: int) -> None:
        nonlocal unfinished
        while unfinished > most:
            unfinished -= 1
            if (error := outcomes.get()) is not None:
                raise error

    def hand_over(job: Job) -> None:
        nonlocal started, unfinished
        if started < threads:
            # No thread can start while Python exits.
            with contextlib.suppress(RuntimeError):
                _thread.start_new_thread(work, ())
                started += 1
        if not started:
            job()
            return
        if most_waiting is not None:
            wait_until(most_waiting)
        unfinished += 1
        jobs.put(job)

    try:
        yield hand_over
        wait_until(0)
    finally:
        is_over = True
        jobs.put(None)
