"""Ctrl-C, pressed at lines spread over a whole call, those of the standard library included."""

import fcntl
import itertools
import linecache
import multiprocessing
import os
import signal
import sys
import threading

import pytest
import torch

import tilewright
from tests.checkpoint.storage.samples import strays
from tests.checkpoint.support import saved
from tilewright.checkpoint import CheckpointError, FlexCheckpoint, flex
from tilewright.checkpoint.exporting.replacement import Replacement

PRESSES = 60
PACKAGE = tilewright.__path__[0]


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A process that a shell starts in the background ignores the signal."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def can_strike(frame, event):
    """A tracer also stops where Python runs no handler, such as before `__exit__`. A press there would leak a lock."""
    if event == "call":
        return True
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0).lstrip()
    return event == "line" and frame.f_code.co_filename.startswith(PACKAGE) and not line.startswith(("with ", "try:"))


def lines_run(call, press_at=None):
    lines, tracer = itertools.count(), sys.gettrace()

    def trace(frame, event, _):
        if can_strike(frame, event) and next(lines) == press_at:
            signal.raise_signal(signal.SIGINT)
        return trace

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(tracer)
    return next(lines)


def interrupted_everywhere(call):
    """Yields after each press."""
    call()
    total = lines_run(call)
    yield
    for press_at in range(0, total, total // PRESSES):
        try:
            lines = lines_run(call, press_at)
        except KeyboardInterrupt:
            pass
        else:
            assert lines <= press_at, "Ctrl-C was lost"
        yield


def filled(value):
    return {name: torch.full((70_000,), float(value)) for name in "abcd"}


def values_in(model):
    return set(torch.cat(list(model.values())).unique().tolist())


@pytest.mark.parametrize("blocking", [True, False])
def test_a_save_ends_and_leaves_the_old_checkpoint_or_the_new(tmp_path, blocking):
    checkpoint, new, outcomes = FlexCheckpoint(tmp_path), filled(2), set()

    def save():
        if future := checkpoint.save(new, blocking=blocking):
            future.result()

    for _ in interrupted_everywhere(save):
        checkpoint.load(model := filled(0))
        outcomes.add(frozenset(values_in(model)))
        checkpoint.save(filled(1))
        assert not strays(tmp_path)
    assert outcomes == {frozenset({1}), frozenset({2})}


def test_an_export_ends_and_leaves_the_old_folder_or_the_new(tmp_path):
    target, outcomes = FlexCheckpoint(tmp_path / "out"), set()

    def export(value):
        target.export(filled(value), like=tmp_path / str(value))

    for value in (1, 2):
        FlexCheckpoint(tmp_path / str(value)).save(filled(0))
        (tmp_path / str(value) / "notes.txt").write_text(str(value))
    for _ in interrupted_everywhere(lambda: export(2)):
        target.load(model := filled(0))
        outcomes.add((*values_in(model), (target.path / "notes.txt").read_text()))
        export(1)
    assert outcomes == {(1, "1"), (2, "2")}


def test_an_export_that_is_interrupted_as_it_ends_unlocks_its_folder(tmp_path, monkeypatch):
    leave = Replacement.__exit__
    monkeypatch.setattr(Replacement, "__exit__", lambda *args: signal.raise_signal(signal.SIGINT) or leave(*args))
    with pytest.raises(KeyboardInterrupt):
        FlexCheckpoint(tmp_path / "out").export(filled(1), like=saved(tmp_path / "original", filled(0)))
    descriptor = os.open(tmp_path / "out", os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(descriptor)


def test_a_child_forked_during_an_export_does_not_keep_its_lock(tmp_path):
    with Replacement(tmp_path):
        child = multiprocessing.get_context("fork").Process(target=signal.pause)
        child.start()
    descriptor = os.open(tmp_path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    finally:
        os.close(descriptor)
        child.kill()
        child.join()


def test_a_load_ends_and_leaves_the_old_model_or_the_new(tmp_path):
    checkpoint, model, outcomes = saved(tmp_path, filled(2)), filled(1), set()
    for _ in interrupted_everywhere(lambda: checkpoint.load(model)):
        outcomes.add(frozenset(values_in(model)))
        model.update(filled(1))
    assert outcomes == {frozenset({1}), frozenset({2})}


@pytest.mark.parametrize("wait", [lambda checkpoint, _: checkpoint.exists(), lambda _, future: future.result()])
def test_a_background_save_outlasts_an_interrupted_wait(tmp_path, monkeypatch, wait):
    gate, write = threading.Event(), flex.write_checkpoint
    monkeypatch.setattr(flex, "write_checkpoint", lambda *arguments: gate.wait(60) and write(*arguments))
    checkpoint = FlexCheckpoint(tmp_path)
    future = checkpoint.save(filled(1), extra="new", blocking=False)
    with pytest.raises(TimeoutError):
        future.result(0.01)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        wait(checkpoint, future)
    threading.Timer(0.1, gate.set).start()
    assert checkpoint.extra() == "new"


def test_a_handler_may_save_in_the_middle_of_a_save(tmp_path, monkeypatch):
    from tilewright.checkpoint.storage import writing

    checkpoint, stream = FlexCheckpoint(tmp_path), writing.stream

    def press(*arguments):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        stream(*arguments)

    monkeypatch.setattr(writing, "stream", press)
    signal.signal(signal.SIGINT, lambda *_: checkpoint.save(filled(2), extra="last words"))
    with pytest.raises(CheckpointError, match="took its place"):
        checkpoint.save(filled(1))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    assert (checkpoint.extra(), strays(tmp_path)) == ("last words", [])
