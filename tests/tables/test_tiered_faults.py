"""A tiered table under a full disk, interruptions, threads and forks."""

import copy
import errno
import gc
import itertools
import os
import threading

import pytest
import torch

import tilewright as tw
from tests.checkpoint.support import assert_identical
from tests.tables.test_interruptions import interrupted, is_free_for_other_threads
from tests.tables.twins import WIDTH, assert_same, batch, new_table, train, trained
from tilewright.checkpoint import CheckpointError, FlexCheckpoint

NEW = torch.arange(60)
ACTIONS = {
    "moves": lambda table, state: table.eval()(state["keys"][-60:]),
    "admission": lambda table, _: table(NEW),
    "insert": lambda table, state: table.insert(
        torch.cat([NEW, state["keys"]]), torch.ones(60 + len(state["keys"]), 5)
    ),
    "eviction": lambda table, _: table.evict(max_keys=30),
    "load": lambda table, state: table.load_state_dict(dict(state, weight=state["weight"] * 2)),
}


def settled(spill_to=None):
    """A copy has no spare room in its files."""
    return copy.deepcopy(trained(spill_to, steps=8)[0])


def contents(table):
    return [each.tolist() for each in (*table.export(), table.exp_avg)]


def open_files(folder):
    links = (os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd"))
    return [link for link in links if link.startswith(str(folder))]


def test_tables_in_one_folder_keep_apart_and_leave_nothing_behind(tmp_path):
    (tmp_path / "notes").write_text("mine")
    tables = [trained(tmp_path, seed=seed)[0] for seed in (1, 2)]
    assert_same(tables[0], trained(seed=1)[0])
    assert_same(tables[1], trained(seed=2)[0])
    assert os.listdir(tmp_path) == ["notes"] and open_files(tmp_path)
    del tables
    gc.collect()
    assert open_files(tmp_path) == []


def fill_disk(patch, after):
    allocations, allocate = itertools.count(), os.posix_fallocate

    def posix_fallocate(*arguments):
        if next(allocations) >= after:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        allocate(*arguments)

    patch.setattr(os, "posix_fallocate", posix_fallocate)


@pytest.mark.parametrize("name", [*ACTIONS, "cast"])
def test_a_full_disk_loses_nothing(tmp_path, monkeypatch, name):
    action, plain = ACTIONS.get(name, lambda table, _: table.double()), settled()
    state, original = plain.state(), settled(tmp_path)
    action(finished := copy.deepcopy(plain), state)
    for failing in itertools.count():
        table = copy.deepcopy(original)
        with monkeypatch.context() as patch:
            fill_disk(patch, failing)
            try:
                action(table, state)
                break
            except OSError as error:
                assert error.errno == errno.ENOSPC and f"{tmp_path}: No space left" in str(error)
        assert contents(table) == contents(plain) and table.weight.dtype == torch.float32
        action(table, state)
        assert contents(table) == contents(finished)
    assert (failing > 0) == (name != "eviction")
    assert_same(table, finished)


def test_a_full_disk_refuses_a_first_step_and_a_load_before_they_write(tmp_path, monkeypatch):
    def model(spill_to=None):
        return torch.nn.Sequential(torch.nn.Linear(2, 2), new_table(spill_to))

    FlexCheckpoint(tmp_path / "run").save(model())
    target = model(tmp_path)
    target[1](NEW).sum().backward()
    before = copy.deepcopy(target.state_dict())
    fill_disk(monkeypatch, 0)
    with pytest.raises(OSError, match="No space left"):
        tw.optim.SparseAdam(target.parameters()).step()
    with pytest.raises(CheckpointError, match="No space left"):
        FlexCheckpoint(tmp_path / "run").load(target)
    assert_identical(target.state_dict(), before)


@pytest.mark.parametrize("twice", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ACTIONS)
def test_a_change_happens_whole_or_not_at_all(name, twice):
    action, original, plain = ACTIONS[name], settled("cpu"), settled()
    state = plain.state()
    action(finished := copy.deepcopy(plain), state)
    for line in itertools.count():
        table = copy.deepcopy(original)
        if (error := interrupted(lambda: action(table, state), line, twice)) is None:  # noqa: B023
            break
        assert is_free_for_other_threads(table), error
        is_done = contents(table) == contents(finished)
        assert_same(table, finished if is_done else plain)
    assert line > 50


def test_a_signal_handler_that_reads_during_moves_finds_the_table_whole():
    original, plain = settled("cpu").eval(), settled()
    keys = plain.keys()[-60:]
    for line in itertools.count():
        table, read = copy.deepcopy(original), []
        interrupted(lambda: table(keys), line, handler=lambda: read.append(contents(table)))  # noqa: B023
        if not read:
            break
        assert read[0] == contents(plain)
        assert_same(table, plain)
    assert line > 50


def test_a_save_holds_its_moment_while_another_thread_moves_rows(tmp_path, monkeypatch):
    (table, optimizer), (plain, plain_optimizer) = trained(tmp_path), trained()
    write = tw.checkpoint.flex.write_checkpoint

    def write_after_training(*arguments):
        (thread := threading.Thread(target=train, args=(table, optimizer, range(20, 40)))).start()
        thread.join()
        return write(*arguments)

    monkeypatch.setattr(tw.checkpoint.flex, "write_checkpoint", write_after_training)
    FlexCheckpoint(tmp_path / "run").save(table, optimizer)
    FlexCheckpoint(tmp_path / "run").load(loaded := new_table("cpu"), tw.optim.SparseAdam(loaded.parameters()))
    assert_same(loaded, plain)
    train(plain, plain_optimizer, range(20, 40))
    assert_same(table, plain)


def test_a_finished_save_makes_no_thread_copy_the_cold_tier(tmp_path):
    table, optimizer = trained(tmp_path)
    gc.disable()
    try:
        for incremental in (False, True):
            FlexCheckpoint(tmp_path / "run").save(table, optimizer, incremental=incremental)
            tier = table.store._cold
            (thread := threading.Thread(target=train, args=(table, optimizer, range(20, 30)))).start()
            thread.join()
            assert table.store._cold is not tier and table.store._cold.guard is tier.guard
    finally:
        gc.enable()


def test_threads_that_look_up_at_once_read_their_own_rows(tmp_path):
    table, plain, verdicts = new_table(tmp_path), new_table(), []
    batches = [batch(number) for number in range(120)]
    expected = [plain(keys).detach() for keys in batches]

    def look_up(first):
        with torch.no_grad():
            verdicts.extend([torch.equal(table(batches[n]), expected[n]) for n in range(first, 120, 4)])

    threads = [threading.Thread(target=look_up, args=(first,)) for first in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert verdicts == [True] * 120
    assert_same(table, plain)


def in_fork(work, before=lambda: None):
    """The exit status of a child that calls `work` after this process has called `before`."""
    waiting, go = os.pipe()
    if not (child := os.fork()):
        status = 1
        try:
            threading.Timer(60, os._exit, (2,)).start()
            # The threads of OpenMP do not survive a fork.
            torch.set_num_threads(1)
            os.read(waiting, 1)
            work()
            status = 0
        finally:
            os._exit(status)
    before()
    os.write(go, b"1")
    for end in (waiting, go):
        os.close(end)
    return os.waitpid(child, 0)[1]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("in_files", [False, True])
def test_a_forked_process_never_shares_the_cold_rows(tmp_path, in_files):
    table, plain = settled(tmp_path if in_files else "cpu"), settled()
    keys = plain.keys()

    def overwrite():
        assert_same(table, plain)
        table.insert(keys, torch.ones(len(keys), WIDTH))
        assert table.eval()(keys[-60:]).eq(1).all()

    def find_stale():
        with pytest.raises(RuntimeError, match="its parent has changed them"):
            table.export()

    assert in_fork(overwrite) == 0
    assert_same(table, plain)
    assert (
        in_fork(find_stale if in_files else overwrite, lambda: table.insert(keys, torch.zeros(len(keys), WIDTH))) == 0
    )
    assert not table.export().rows.any()


def train_elsewhere(_, table, keys, rows):
    assert torch.equal(table.eval()(keys), rows)
    table.insert(keys, torch.ones_like(rows))
    table.train()(NEW)


@pytest.mark.slow
def test_a_spawned_process_gets_a_table_of_its_own(tmp_path):
    table, plain = settled(tmp_path), settled()
    torch.multiprocessing.spawn(train_elsewhere, (table, *(each[-60:].clone() for each in plain.export())))
    assert_same(table, plain)
    assert torch.equal(table(NEW), plain(NEW))
    assert_same(table, plain)
