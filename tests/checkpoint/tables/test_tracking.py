"""An incremental save that lists only the keys that may have changed must never lose a change."""

import copy
import random

import pytest
import torch

import tilewright as tw
from tests.checkpoint.support import assert_identical, flip_byte
from tests.ranks import run_ranks
from tests.tables.twins import WIDTH, batch, loss_of, new_table, train, trained
from tilewright.checkpoint import FlexCheckpoint
from tilewright.checkpoint.storage.reading import verify_files
from tilewright.checkpoint.storage.transaction import Transaction
from tilewright.checkpoint.tables import increments, tracking
from tilewright.tables.listing import Listing


@pytest.fixture
def listed(monkeypatch):
    """How many keys each listing had."""
    lengths, on_cpu = [], Listing.on_cpu
    monkeypatch.setattr(Listing, "on_cpu", lambda self: lengths.append(len(self.keys)) or on_cpu(self))
    return lengths


def assert_holds(checkpoint, table):
    assert verify_files(checkpoint.path) == []
    loaded = new_table(dtype=table.weight.dtype, min_count=table.min_count, kind=type(table))
    kind = tw.optim.SparseAdagrad if "sum" in table.store.moments else tw.optim.SparseAdam
    checkpoint.load(loaded, kind(loaded.parameters()))
    assert_identical(loaded.state(), table.state())


def gradient_for(table, keys):
    """By hand. An evaluation first makes the keys hot."""
    with torch.no_grad():
        table.eval()(keys)
    rows = table.train().directory.find(keys)
    return torch.sparse_coo_tensor(rows[None], torch.ones(len(keys), WIDTH), table.weight.shape, check_invariants=True)


def a_step(table, optimizer, save):
    train(table, optimizer, [50])


def a_step_of_torch(table, optimizer, save):
    train(table, torch.optim.SGD(table.parameters(), lr=0.1, foreach=True), [50])
    train(table, torch.optim.SGD(table.parameters(), lr=0.1, maximize=True), [51])


def a_step_in_eval(table, optimizer, save):
    train(table.eval(), optimizer, [1])


def lookups_alone(table, optimizer, save):
    for number in (50, 50):
        table(batch(number))
        save()
    table(batch(50))


def a_lookup_before_the_save(table, optimizer, save):
    loss = loss_of(table(batch(50)))
    save()
    loss.backward()
    optimizer.step()


def a_lookup_before_an_earlier_step(table, optimizer, save):
    loss = loss_of(table(batch(50, 12)))
    train(table, optimizer, [51])
    optimizer.zero_grad()
    save()
    loss.backward()
    optimizer.step()


def a_gradient_applied_again(table, optimizer, save):
    train(table, optimizer, [50])
    for _ in range(2):
        save()
        optimizer.step()


def a_step_by_hand(table, optimizer, save):
    loss_of(table(batch(50))).backward()
    save()
    table.weight.data -= 0.1 * table.weight.grad


def a_made_up_update(table, optimizer, save):
    table.weight.data -= gradient_for(table, batch(1))


def a_made_up_gradient(table, optimizer, save):
    table.weight.grad = gradient_for(table, batch(1))
    optimizer.step()


def a_gradient_added_to_in_place(table, optimizer, save):
    loss_of(table(batch(50, 6))).backward()
    table.weight.grad.add_(gradient_for(table, batch(1)))
    optimizer.step()


def a_gradient_that_a_hook_adds_to(table, optimizer, save):
    more = gradient_for(table, batch(1))
    with table.weight.register_hook(lambda grad: grad + more):
        loss_of(table(batch(50, 6))).backward()
    torch.optim.SGD(table.parameters(), 0.1).step()


def an_insert(table, optimizer, save):
    table.insert(torch.cat([table.keys()[-9:], torch.arange(3)]), torch.ones(12, WIDTH))


def an_eviction_and_a_return(table, optimizer, save):
    table(table.evict(max_keys=len(table) - 20)[:5])


def a_gradient_past_the_lookups(table, optimizer, save):
    rows = gradient_for(table, batch(1))._indices()[0]
    (torch.nn.functional.embedding(rows, table.weight, sparse=True).sum() + table(batch(50, 6)).sum()).backward()
    optimizer.step()


def a_load(table, optimizer, save):
    table.load_state_dict(dict(table.state(), weight=table.export().rows * 2))


def a_cast_and_back(table, optimizer, save):
    table.bfloat16().float()


def a_write_to_shared_memory(table, optimizer, save):
    table.share_memory().store.rows[2:] += 1


def another_optimizer(table, optimizer, save):
    train(table, tw.optim.SparseAdam(table.parameters()), [50])


TRACKED = [
    *(a_step, a_step_of_torch, a_step_in_eval, lookups_alone, a_lookup_before_the_save),
    *(a_lookup_before_an_earlier_step, a_gradient_applied_again, a_step_by_hand, a_made_up_update),
    *(a_made_up_gradient, a_gradient_added_to_in_place, a_gradient_that_a_hook_adds_to, a_gradient_past_the_lookups),
    *(an_insert, an_eviction_and_a_return),
]
COMPARED = [a_load, a_cast_and_back, a_write_to_shared_memory, another_optimizer]


@pytest.mark.parametrize("spill_to", [None, "cpu"])
@pytest.mark.parametrize("change", [*TRACKED, *COMPARED], ids=lambda change: change.__name__)
def test_every_way_to_write_a_row_is_saved_and_exported(tmp_path, listed, change, spill_to):
    def save():
        checkpoint.save(table, optimizer, incremental=True)
        export.export_tables(table, incremental=True)

    (table, optimizer), checkpoint = trained(spill_to), FlexCheckpoint(tmp_path / "run")
    export = FlexCheckpoint(tmp_path / "export")
    optimizer.zero_grad()
    save()
    change(table, optimizer, save)
    optimizer.zero_grad()
    save()
    assert all(count < 50 if change in TRACKED else count == len(table) for count in listed[-2:])
    assert_holds(checkpoint, table)
    served, (keys, rows) = tw.nn.MappedEmbedding(export.path), table.export()
    assert len(served) == len(keys) and torch.equal(served(keys), rows)


def test_a_usual_step_after_a_save_notes_no_key(tmp_path, monkeypatch):
    tables = tw.nn.TableCollection({"a": tw.nn.HashEmbedding(WIDTH)})
    optimizer = tw.optim.SparseAdam(tables.parameters())
    FlexCheckpoint(tmp_path).save(tables)
    monkeypatch.setattr(tables["a"].store.changes, "note", lambda _: pytest.fail("a key was noted"))
    monkeypatch.setattr(tables["a"].store.changes, "forget", lambda: None)
    for look_up in (tables["a"], lambda keys: tables({"a": keys})["a"]):
        optimizer.zero_grad()
        look_up(batch(1)).sum().backward()
        optimizer.step()
    assert tables["a"].store.changes.marks


def test_stored_rows_are_neither_compared_nor_summed_again(tmp_path, monkeypatch):
    def refuse(*_):
        raise AssertionError("the stored table was read")

    (table, optimizer), checkpoint = trained(), FlexCheckpoint(tmp_path)
    monkeypatch.setattr(tracking, "_QUICKLY_VERIFIED_BYTES", 0)
    checkpoint.save(table, optimizer)
    with monkeypatch.context() as patch:
        patch.setattr(tracking, "verify_file", refuse)
        patch.setattr(increments, "_extended", refuse)
        for number in range(3):
            train(table, optimizer, [50 + number])
            checkpoint.save(table, optimizer, incremental=True)
    assert_holds(checkpoint, table)
    flip_byte(max(tmp_path.glob("tables*"), key=lambda file: file.stat().st_size))
    checkpoint.save(table, optimizer, incremental=True)
    assert_holds(checkpoint, table)


def test_moments_that_a_save_left_out_are_caught_up(tmp_path):
    (table, optimizer), checkpoint = trained(), FlexCheckpoint(tmp_path)
    for number, saved in enumerate([optimizer, None, optimizer]):
        train(table, optimizer, [50 + number])
        checkpoint.save(table, saved, incremental=True)
    assert_holds(checkpoint, table)


def test_tables_that_swap_their_names(tmp_path):
    tables, checkpoint = [trained(seed=seed)[0] for seed in (1, 2)], FlexCheckpoint(tmp_path)
    for order in (tables, tables[::-1]):
        checkpoint.save(torch.nn.ModuleList(order), incremental=True)
    checkpoint.load(loaded := torch.nn.ModuleList([new_table(), new_table()]))
    assert_identical([each.export() for each in loaded], [each.export() for each in tables[::-1]])


def test_a_copy_that_adds_to_the_folder_is_noticed(tmp_path):
    (table, optimizer), checkpoint = trained(), FlexCheckpoint(tmp_path)
    checkpoint.save(table, optimizer)
    train(other := copy.deepcopy(table), other_optimizer := tw.optim.SparseAdam(other.parameters()), [50])
    checkpoint.save(other, other_optimizer, incremental=True)
    checkpoint.save(table, optimizer, incremental=True)
    assert_holds(checkpoint, table)


def test_the_folder_is_replaced_while_a_save_waits_for_it(tmp_path, monkeypatch, listed):
    def begin_after_another_save(*arguments):
        patch.undo()
        checkpoint.save(*trained(seed=9))
        return Transaction.begin(*arguments)

    (table, optimizer), checkpoint = trained(), FlexCheckpoint(tmp_path)
    checkpoint.save(table, optimizer)
    train(table, optimizer, [50])
    with monkeypatch.context() as patch:
        patch.setattr(Transaction, "begin", begin_after_another_save)
        checkpoint.save(table, optimizer, incremental=True)
    assert listed[1] < 50
    assert_holds(checkpoint, table)


def test_notes_for_a_save_that_never_comes_are_dropped(tmp_path):
    (table, optimizer), checkpoint = trained(), FlexCheckpoint(tmp_path)
    checkpoint.save(table, optimizer)
    table.insert(torch.arange(70_000), torch.ones(70_000, WIDTH))
    assert not table.store.changes.marks
    checkpoint.save(table, optimizer, incremental=True)
    assert_holds(checkpoint, table)


@pytest.mark.parametrize("spill_to", [None, "cpu"])
def test_long_chains_in_two_folders(tmp_path, listed, spill_to):
    (table, optimizer), rng = trained(spill_to, steps=60, min_count=2), random.Random(0)
    for turn in range(60):
        optimizer.zero_grad()
        rng.choice([an_insert, an_eviction_and_a_return, a_step_in_eval])(table, optimizer, None)
        train(table.train(), optimizer, [100 + turn])
        checkpoint = FlexCheckpoint(tmp_path / "ab"[turn % 2])
        checkpoint.save(table, optimizer, incremental=True, blocking=turn % 3 > 0)
        if turn % 7 == 6 or turn >= 58:
            assert checkpoint.exists()
            assert_holds(checkpoint, table)
    assert max(listed[2:]) < 130 < min(listed[:2])


def _save_shards(rank, folder):
    table, checkpoint = new_table("cpu", kind=tw.nn.ShardedHashEmbedding), FlexCheckpoint(folder)
    train(table, optimizer := tw.optim.SparseAdam(table.parameters()), range(rank, 40, 2))
    for change in (a_step, a_step_in_eval, a_lookup_before_an_earlier_step, an_eviction_and_a_return):
        optimizer.zero_grad()
        checkpoint.save(table, optimizer, incremental=True)
        change(table.train(), optimizer, lambda: checkpoint.save(table, optimizer, incremental=True))
        assert table.store.changes.marks
        checkpoint.save(table, optimizer, incremental=True)
        assert_holds(checkpoint, table)


def test_each_rank_tracks_its_shard(tmp_path):
    run_ranks(2, _save_shards, tmp_path)
