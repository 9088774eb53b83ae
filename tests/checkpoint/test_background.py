import copy
import subprocess
import sys
import threading

import pytest
import torch

from tests.checkpoint.support import assert_identical, module_of, take_steps, tensors
from tilewright.checkpoint import CheckpointError, FlexCheckpoint, flex


def test_a_background_save_holds_the_values_of_its_call(tmp_path, monkeypatch):
    gate, write = threading.Event(), flex.write_checkpoint
    monkeypatch.setattr(flex, "write_checkpoint", lambda *arguments: gate.wait(60) and write(*arguments))
    model = module_of(tensors(a=3))
    optimizer, extra = take_steps(torch.optim.Adam(model.parameters())), {"losses": [1.0], "best": torch.zeros(1)}
    expected = copy.deepcopy([model.state_dict(), optimizer.state_dict(), extra])
    future = FlexCheckpoint(tmp_path).save(model, optimizer, extra=extra, blocking=False)
    take_steps(optimizer)
    extra["losses"].append(2.0)
    extra["best"] += 1
    assert not future.done()
    gate.set()
    report = FlexCheckpoint(tmp_path).load(model, optimizer)
    assert future.done()
    assert_identical([model.state_dict(), optimizer.state_dict(), report.extra], expected)


def test_saves_finish_in_order(tmp_path):
    checkpoint = FlexCheckpoint(tmp_path)
    futures = [checkpoint.save(tensors(a=size), extra=size, blocking=False) for size in (2_000_000, 1)]
    assert [future.result() for future in futures] == [None, None]
    assert checkpoint.extra() == 1


def test_a_failure_is_logged_and_raised(tmp_path, caplog):
    (tmp_path / "file").write_text("mine")
    future = FlexCheckpoint(tmp_path / "file" / "under").save(tensors(a=1), blocking=False)
    with pytest.raises(CheckpointError):
        future.result()
    assert "The background save to" in caplog.text


def test_python_finishes_a_save_before_it_exits(tmp_path):
    script = (
        "import sys, torch, tilewright as tw\n"
        "model = {str(n): torch.zeros(1 << 21) for n in range(8)}\n"
        "tw.checkpoint.FlexCheckpoint(sys.argv[1]).save(model, extra=7, blocking=False)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=120)
    assert FlexCheckpoint(tmp_path).extra() == 7


def test_a_load_waits_for_a_save_that_a_callback_starts(tmp_path, monkeypatch):
    gates, write = [threading.Event(), threading.Event()], flex.write_checkpoint
    waiting = iter(gates)
    monkeypatch.setattr(flex, "write_checkpoint", lambda *arguments: next(waiting).wait(60) and write(*arguments))
    checkpoint, model = FlexCheckpoint(tmp_path), tensors(a=3)
    first = checkpoint.save(model, extra=1, blocking=False)
    first.add_done_callback(lambda _: checkpoint.save(model, extra=2, blocking=False))
    for gate, delay in zip(gates, (0.05, 0.4), strict=True):
        threading.Timer(delay, gate.set).start()
    assert checkpoint.load(model).extra == 2
