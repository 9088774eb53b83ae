"""Raises at each line of an operation in turn, as Ctrl-C or any other signal handler might."""

import copy
import itertools
import linecache
import sys
import threading
from pathlib import Path

import pytest
import torch

import tilewright as tw
from tests.tables.support import assert_whole, first_rows, new_table, step
from tilewright.checkpoint import CheckpointError, FlexCheckpoint
from tilewright.tables import directory

PACKAGE = Path(tw.__file__).parent
WATCHED = (str(PACKAGE / "tables"), str(PACKAGE / "optim" / "sparse.py"), str(PACKAGE / "ops" / "hashing.py"))
# These only read, and would multiply the lines to try.
PASSED_OVER = ("protection.py", "registry.py", "state.py", "state_dicts.py", "watchers.py")
OLD, NEW = torch.arange(4) * 7, torch.arange(2, 12) * 7


def is_at_a_with_statement(frame):
    """Its line starts again when the block ends, where Python runs no signal handler before it calls `__exit__`."""
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")


def ctrl_c():
    raise KeyboardInterrupt


def interrupted(action, line, twice=False, handler=ctrl_c):
    """The exception, or None if `action` has fewer lines. `twice` also interrupts the attempt to finish."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(WATCHED) or frame.f_code.co_filename.endswith(PASSED_OVER):
            return None
        if event == "line" and not is_at_a_with_statement(frame) and next(lines) == line:
            if twice:
                sys.setprofile(again)
            handler()
        return trace

    def again(frame, event, _):
        if event == "call" and frame.f_code.co_name == "finish":
            raise KeyboardInterrupt

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.setprofile(None)
        sys.settrace(before)
        torch.set_grad_enabled(True)
    return None


def contents(table):
    keys, rows = table.export()
    return keys.tolist(), rows.tolist()


def trained(**options):
    table = new_table(**options)
    optimizer = tw.optim.SparseAdam(table.parameters(), lr=0.1)
    step(table, optimizer, torch.cat([OLD, OLD, NEW[-2:]]))
    return table, optimizer


def other_state():
    table = new_table(seed=9, min_count=2)
    step(table, tw.optim.SparseAdam(table.parameters()), torch.tensor([1, 1, 7, 7, 8]))
    return table.state_dict()


def is_free_for_other_threads(table):
    thread = threading.Thread(target=len, args=(table,), daemon=True)
    thread.start()
    thread.join(20)
    return not thread.is_alive()


ACTIONS = {
    "growth": ({}, lambda table, _: table(NEW)),
    "exact admission": ({"min_count": 2}, lambda table, _: table(torch.cat([NEW, torch.arange(300, 600)]))),
    "bloom admission": ({"min_count": 2, "admission": "bloom", "bloom_size": 999}, lambda table, _: table(NEW)),
    "insert": ({"min_count": 2}, lambda table, _: table.insert(NEW, torch.ones(10, 4))),
    "eviction": ({"min_count": 2}, lambda table, _: table.evict(max_keys=1, steps_to_live=1)),
    "load": ({"min_count": 2}, lambda table, state: table.load_state_dict(state)),
    "load in eval": ({}, lambda table, state: table.eval().load_state_dict(state)),
}


@pytest.mark.parametrize("twice", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ACTIONS)
def test_a_change_happens_whole_or_not_at_all(name, twice):
    (options, action), state = ACTIONS[name], other_state()
    original, _ = trained(**options)
    action(finished := copy.deepcopy(original), state)
    outcomes = [contents(original), contents(finished)]
    seen = set()
    for line in itertools.count():
        table = copy.deepcopy(original)
        # The traceback stays alive, as it does in a notebook.
        if (error := interrupted(lambda: action(table, state), line, twice)) is None:  # noqa: B023
            break
        assert is_free_for_other_threads(table), error
        seen.add(outcomes.index(contents(table)))
        assert_whole(table)
    assert seen == {0, 1}


@pytest.mark.parametrize("name", ["growth", "eviction", "load"])
def test_a_signal_handler_that_reads_the_table_finds_it_whole(name):
    (options, action), state = ACTIONS[name], other_state()
    original, _ = trained(**options)
    action(finished := copy.deepcopy(original), state)
    for line in itertools.count():
        table, read = copy.deepcopy(original), []
        interrupted(lambda: action(table, state), line, handler=lambda: read.append(contents(table)))  # noqa: B023
        if not read:
            break
        assert read[0] in (contents(original), contents(finished)) and contents(table) == contents(finished)
    assert line > 20


@pytest.mark.parametrize("twice", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_collection_admits_keys_to_all_its_tables_or_to_none(twice):
    original = tw.nn.TableCollection({"all": trained()[0], "frequent": trained(min_count=2)[0]})
    batch = dict.fromkeys(original, NEW)
    (finished := copy.deepcopy(original))(batch)
    outcomes, seen = [list(map(contents, each.values())) for each in (original, finished)], set()
    for line in itertools.count():
        tables = copy.deepcopy(original)
        if (error := interrupted(lambda: tables(batch), line, twice)) is None:  # noqa: B023
            break
        assert all(map(is_free_for_other_threads, tables.values())), error
        seen.add(outcomes.index(list(map(contents, tables.values()))))
        for table in tables.values():
            assert_whole(table)
    assert seen == {0, 1}


def test_a_first_training_step_leaves_a_table_that_saves_and_trains(tmp_path):
    for line in itertools.count():
        table = new_table()
        optimizer, loss = tw.optim.SparseAdam(table.parameters()), table(OLD).sum() + table(NEW).sum()
        if (error := interrupted(lambda: (loss.backward(), optimizer.step()), line)) is None:  # noqa: B023
            break
        assert is_free_for_other_threads(table), error
        assert_whole(table)
        if optimizer.state and line % 4 == 0:
            FlexCheckpoint(tmp_path).save(table, optimizer)
            FlexCheckpoint(tmp_path).load(other := new_table(), tw.optim.SparseAdam(other.parameters()))
        step(table, optimizer, NEW + 1)
        assert_whole(table)
    assert line > 50


def test_a_checkpoint_loads_whole_or_not_at_all(tmp_path):
    source, original = trained(seed=9)[0], trained()[0]
    (checkpoint := FlexCheckpoint(tmp_path)).save(source)
    for line in itertools.count(step=2):
        table = copy.deepcopy(original)
        if interrupted(lambda: checkpoint.load(table), line) is None:  # noqa: B023
            break
        assert contents(table) in (contents(source), contents(original)) and "keys" in table.state_dict()
        assert_whole(table)
    assert line > 50


def test_a_compiled_lookup_finishes_what_two_interruptions_left():
    table, state = trained()[0].eval(), other_state()
    compiled = torch.compile(table, backend="eager")
    compiled(OLD)
    for line in itertools.count():
        assert interrupted(lambda: table.load_state_dict(state), line, twice=True)
        if table.store.journal.was_interrupted:
            break
    assert torch.equal(compiled(state["keys"].clone()), state["weight"])


@pytest.mark.parametrize("name", ACTIONS)
def test_running_out_of_memory_loses_nothing(name, monkeypatch):
    (options, action), state = ACTIONS[name], other_state()
    for failing in itertools.count():
        table, _ = trained(**options)
        before, allocations = contents(table), itertools.count()

        def allocate(tensor, failing=failing, allocations=allocations):
            if next(allocations) == failing:
                raise MemoryError
            return tensor

        with monkeypatch.context() as patch:
            patch.setattr(directory, "in_huge_pages", allocate)
            try:
                action(table, state)
                break
            except MemoryError:
                pass
        assert contents(table) == before
        assert_whole(table)
    assert failing > 0


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda table: table.row_keys.fill_(7), "7 is there twice"),
        (lambda table: setattr(table, "padding_key", 14), "14 is the padding key"),
        (lambda table: table.store.moments.pop("exp_avg"), "lacks 'exp_avg'"),
    ],
)
def test_a_table_that_would_not_load_does_not_replace_a_checkpoint(tmp_path, damage, cause, incremental):
    table, optimizer = trained()
    (checkpoint := FlexCheckpoint(tmp_path)).save(table, optimizer)
    before = contents(table)
    # An incremental save looks only at the keys that were used since the last.
    table(OLD)
    damage(table)
    with pytest.raises(CheckpointError, match=f"would not load: .*{cause}"):
        checkpoint.save(table, optimizer, incremental=incremental)
    checkpoint.load(other := new_table())
    assert contents(other) == before
    assert torch.equal(other(NEW + 1), first_rows(NEW + 1))
