"""Saves that go on while training does. One runs at a time, so that ranks meet in the same order."""

from __future__ import annotations

import logging
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch.distributed as dist

from tilewright.checkpoint.ranks import Ranks

_running: dict[str, threading.Thread] = {}
_side_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def start(path: Path, save: Callable[[], None]) -> Future[None]:
    """The thread is no daemon, so Python waits for it before exiting."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            save()
        except BaseException as error:
            # Nobody may ever ask the future.
            logging.getLogger("tilewright").error("The background save to %s failed: %s", path, error)
            future.set_exception(error)
        else:
            future.set_result(None)

    thread = _running[os.path.realpath(path)] = threading.Thread(target=run, name="tilewright-save", daemon=False)
    thread.start()
    return future


def wait(path: Path | None = None) -> None:
    """For the save to `path`, or to any path."""
    for target in list(_running) if path is None else [os.path.realpath(path)]:
        # A future's callback runs in the saving thread itself, and may start the next save.
        while (thread := _running.get(target)) and thread is not threading.current_thread():
            thread.join()
            if _running.get(target) is thread:
                _running.pop(target, None)


def side_ranks(ranks: Ranks) -> Ranks:
    """The same ranks in a group of their own, whose collectives cannot mix with those of training."""
    if ranks.count == 1:
        return ranks
    group = ranks.group or dist.group.WORLD
    if group not in _side_groups:
        members = dist.get_process_group_ranks(group)
        is_subgroup = len(members) < dist.get_world_size()
        _side_groups[group] = dist.new_group(members, backend="gloo", use_local_synchronization=is_subgroup)
    return Ranks.of(_side_groups[group])
