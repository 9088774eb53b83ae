import copy
import io
import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import tilewright as tw
from tests.ranks import run_processes
from tests.tables.support import assert_whole, first_rows, new_table, step
from tilewright.checkpoint import FlexCheckpoint
from tilewright.checkpoint.tables.capturing import TableCapture
from tilewright.tables import graphs
from tilewright.tables.directory import Directory


@pytest.fixture(autouse=True)
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def together(*jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        return [each.result() for each in [pool.submit(job) for job in jobs]]


def batches(count, size=40):
    """Later ones have more keys to choose from, so a table grows throughout."""
    return [torch.randint(size * (number + 1), (size,)) for number in range(count)]


@pytest.mark.parametrize("min_count", [0, 3])
def test_lookups_count_each_occurrence_and_give_each_key_one_row(min_count):
    table, work = new_table(min_count=min_count), [batches(30) for _ in range(4)]
    together(*(lambda own=own: [table(keys) for keys in own] for own in work))
    keys, counts = torch.cat([torch.cat(own) for own in work]).unique(return_counts=True)
    state, is_admitted = table.state_dict(), counts >= min_count
    assert torch.equal(state["keys"], keys[is_admitted]) and torch.equal(state["counts"], counts[is_admitted])
    assert torch.equal(state["weight"], first_rows(keys[is_admitted]))
    assert_whole(table)


def test_backward_passes_lose_no_gradient_while_the_table_grows():
    for _ in range(5):
        table, work = new_table(), [batches(12) for _ in range(4)]
        together(*(lambda own=own, t=table: [t(keys).sum().backward() for keys in own] for own in work))
        _, counts = torch.cat([torch.cat(own) for own in work]).unique(return_counts=True)
        assert table.weight.grad.to_dense()[table.directory.rows_by_key(), 0].tolist() == counts.tolist()


def test_collections_that_hold_the_same_tables_in_any_order_lose_no_gradient():
    tables, work = {name: new_table() for name in "abc"}, [batches(12) for _ in range(3)]

    def train(names, own):
        collection = tw.nn.TableCollection(tables)
        for keys in own:
            sum(collection(dict.fromkeys(names, keys)).values()).sum().backward()

    together(*(partial(train, *each) for each in zip(("abc", "cba", "bca"), work, strict=True)))
    _, counts = torch.cat([torch.cat(own) for own in work]).unique(return_counts=True)
    for table in tables.values():
        assert table.weight.grad.to_dense()[table.directory.rows_by_key(), 0].tolist() == counts.tolist()
        assert_whole(table)


@pytest.mark.parametrize(
    "clear",
    [
        lambda table: table.zero_grad(),
        lambda table: tw.optim.SparseAdam(table.parameters()).zero_grad(),
        lambda table: torch.optim.SGD(table.parameters()).zero_grad(),
        lambda table: delattr(table.weight, "grad"),
    ],
)
def test_a_gradient_is_not_freed_while_another_thread_uses_the_table(clear):
    table = new_table()
    table(torch.arange(3)).sum().backward()
    thread = threading.Thread(target=clear, args=(table,))

    def use():
        thread.start()
        thread.join(0.3)
        return table.weight.grad

    assert table.store.journal.run(use) is not None
    thread.join()
    assert table.weight.grad is None


def test_another_thread_grows_the_table_just_before_a_gradient_arrives():
    table, keys = new_table(), torch.arange(3)
    table(keys).sum().backward()
    table.weight.register_hook(lambda _: together(lambda: table(torch.arange(50))) and None)
    table(keys).sum().backward()
    assert table.weight.grad.to_dense()[table.directory.find(keys)].unique().tolist() == [2]


def test_another_thread_evicts_just_before_a_gradient_arrives():
    table = new_table()
    table.weight.register_hook(lambda _: together(lambda: table.evict(max_keys=0)) and None)
    with pytest.raises(RuntimeError, match="Keys left"):
        table(torch.arange(3)).sum().backward()


@pytest.mark.parametrize("kind", [tw.optim.SparseAdam, torch.optim.SGD])
def test_steps_beside_lookups_equal_steps_alone(kind):
    table, alone, work, others = new_table(), new_table(), batches(25), batches(60)

    def train(each):
        optimizer = kind(each.parameters(), lr=0.1)
        for keys in work:
            step(each, optimizer, keys)

    together(lambda: train(table), torch.no_grad()(lambda: [table(-1 - keys) for keys in others]))
    train(alone)
    keys, rows = alone.export()
    torch.testing.assert_close(table.eval()(keys), rows)
    assert_whole(table)


def through_torch_save(table):
    torch.save(table, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_lookups_copies_and_saves_beside_evictions_see_each_key_with_its_own_row(tmp_path):
    table, work, is_done = new_table(), batches(40), threading.Event()
    expected = first_rows(torch.arange(1600))

    def churn():
        while not is_done.is_set():
            for keys in work:
                assert torch.equal(table(keys), expected[keys])
                table.evict(max_keys=30)

    def saved(**options):
        if future := FlexCheckpoint(tmp_path).save(table, **options):
            future.result()
        FlexCheckpoint(tmp_path).load(other := new_table())
        return other

    def through_state_dict():
        (other := new_table()).load_state_dict(table.state_dict())
        return other

    def read():
        ways = [saved, lambda: saved(incremental=True), lambda: saved(blocking=False), through_state_dict]
        ways += [lambda: copy.deepcopy(table), lambda: pickle.loads(pickle.dumps(table))]
        try:
            for way in [*ways, lambda: through_torch_save(table)] * 2:
                assert_whole(other := way())
                keys, rows = other.export()
                assert torch.equal(rows, expected[keys]) and torch.equal(table(keys), rows)
        finally:
            is_done.set()

    together(churn, read)


def test_a_save_keeps_the_rows_that_it_began_with():
    table, keys = new_table(), torch.arange(4)
    optimizer = tw.optim.SparseAdam(table.parameters())
    step(table, optimizer, keys)
    for change in (
        lambda: step(table, optimizer, keys),
        lambda: table.insert(keys, torch.ones(4, 4)),
        lambda: table.cpu().insert(keys, torch.full((4, 4), 2.0)),
        lambda: table.evict(max_keys=2),
        lambda: table.load_state_dict(new_table().state_dict()),
    ):
        before, capture = table.state_dict(), TableCapture("table", table, snapshot=False)
        together(change)
        assert torch.equal(capture.table().state()[0].read(), before["weight"])
        assert torch.equal(capture.moments()["exp_avg"].read(True)[1], before["exp_avg"])


def test_a_finished_save_costs_no_copy(tmp_path):
    table = new_table()
    table(torch.arange(4))
    address = table.weight.data_ptr()
    FlexCheckpoint(tmp_path).save(table)
    table.evict(max_keys=1)
    assert table.weight.data_ptr() == address


CHANGES = {
    "evict": lambda table: (table.evict(max_keys=0), table.insert(torch.arange(10, 14), torch.ones(4, 4))),
    "insert known": lambda table: table.insert(torch.arange(4), torch.ones(4, 4)),
    "insert new": lambda table: table.insert(torch.arange(4, 6), torch.ones(2, 4)),
    "insert and grow": lambda table: table.insert(torch.arange(2, 20), torch.ones(18, 4)),
    "load": lambda table: table.load_state_dict(new_table().state_dict()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@torch.no_grad()
def test_a_running_graph_keeps_the_rows_that_it_was_given(change, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(graphs, "_has_traced", False)
    table, keys = new_table(capacity=8), torch.arange(6)
    table(keys[:4])
    expected = table.eval()(keys)

    def backend(graph, _):
        return lambda *inputs: together(lambda: change(table)) and graph(*inputs)

    assert torch.equal(torch.compile(table, backend=backend, fullgraph=True)(keys), expected)
    assert not torch.equal(table(keys), expected)
    assert_whole(table)


@torch.no_grad()
def test_a_graph_that_starts_during_an_insert_reads_the_rows_from_before_it(monkeypatch):
    torch.compiler.reset()
    table, keys, seen = new_table(capacity=8), torch.arange(6), []
    table(keys[:4])
    compiled = torch.compile(table.eval(), backend="eager", fullgraph=True)
    before, enter = compiled(keys), Directory.enter
    monkeypatch.setattr(Directory, "enter", lambda *given: (enter(*given), seen.append(compiled(keys))))
    together(torch.no_grad()(lambda: table.insert(keys, torch.ones(6, 4))))
    assert torch.equal(*seen, before) and torch.equal(compiled(keys), torch.ones(6, 4))


@pytest.mark.parametrize("name", ["evict", "insert known", "load"])
def test_a_program_that_compiles_nothing_pays_for_no_copy(name, monkeypatch):
    monkeypatch.setattr(graphs, "_has_traced", False)
    table = new_table()
    table(torch.arange(4))
    rows = table.eval().weight.detach()
    together(lambda: CHANGES[name](table))
    assert table.weight.data_ptr() == rows.data_ptr()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_does_not_wait_for_a_thread_that_it_lacks():
    table, is_inside, may_leave = new_table(), threading.Event(), threading.Event()
    thread = threading.Thread(target=table.store.journal.run, args=(lambda: (is_inside.set(), may_leave.wait()),))
    thread.start()
    is_inside.wait()
    if not (child := os.fork()):
        threading.Timer(60, os._exit, (1,)).start()
        os._exit(len(table))
    may_leave.set()
    assert os.waitpid(child, 0)[1] == 0


def train_in_shared_memory(_, table):
    assert table.eval()(torch.arange(2)).all()
    with pytest.raises(RuntimeError, match="shares its rows with other processes"):
        table.train()(torch.tensor([7]))


@pytest.mark.slow
def test_another_process_admits_no_key_into_shared_memory():
    table = new_table().share_memory()
    table(torch.arange(2))
    run_processes(1, train_in_shared_memory, table)
