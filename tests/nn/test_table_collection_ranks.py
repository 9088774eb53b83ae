"""Sharded tables in a `TableCollection`, on three ranks."""

import contextlib
import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tests.ranks import run_ranks
from tests.tables.many_tables import assert_same_tables, batch_for, mixed_tables, train_step, twins
from tilewright.tables.sharded import fetching

RANKS = 3
COLLECTIVES = ("all_to_all_single", "all_reduce", "broadcast", "all_gather", "all_gather_into_tensor")


def sharded_twins(make=lambda: mixed_tables(plain=False), dtype=torch.float32):
    return [tw.nn.data_parallel(model).module for model in twins(make, dtype=dtype)]


def adam(model):
    return tw.optim.SparseAdam(model.parameters(), lr=0.1)


@contextlib.contextmanager
def counting_collectives():
    with contextlib.ExitStack() as stack:
        spies = [stack.enter_context(mock.patch.object(dist, name, wraps=getattr(dist, name))) for name in COLLECTIVES]
        yield lambda: sum(each.call_count for each in spies)


def equals_one_process_on_all_ranks_batches(rank):
    def tables():
        # Without admission, with which the order of the ranks' batches would matter.
        return {name: each for name, each in mixed_tables(plain=False).items() if each.min_count <= 1}

    ours, whole = twins(tables, dtype=torch.float64)
    tw.nn.data_parallel(ours)
    optimizers = [tw.optim.SGD(ours.parameters(), 0.1), tw.optim.SGD(whole.parameters(), 0.1 / RANKS)]
    for step in range(3):
        batches = [batch_for(ours, RANKS * step + each, dtype=torch.float64) for each in range(RANKS)]
        found, expected = train_step(ours, optimizers[0], batches[rank]), [whole(batch) for batch in batches]
        torch.testing.assert_close(found, expected[rank], rtol=1e-12, atol=1e-12)
        whole.zero_grad()
        sum(each.sin().sum() for results in expected for each in results.values()).backward()
        optimizers[1].step()
    for name, table in ours.items():
        keys, rows = whole[name].export()
        torch.testing.assert_close(tuple(table.export()), (keys[table.owns(keys)], rows[table.owns(keys)]))


def equals_a_module_dict_in_any_dtypes(rank):
    ours, theirs = sharded_twins()
    for model in (ours, theirs):
        model["wide"].bfloat16(), model["narrow"].double(), model["mean"].half()
    optimizers = adam(ours), adam(theirs)
    for step in range(3):
        batch = batch_for(ours, RANKS * step + rank)
        if rank == step:
            batch |= {"wide": batch["wide"][:0], "max": (batch["max"][0][:0], batch["max"][1][:0])}
        found, expected = (train_step(*each, batch) for each in zip((ours, theirs), optimizers, strict=True))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert_same_tables(ours, theirs)


def a_step_takes_six_collectives(rank):
    ours, _ = sharded_twins()
    ours["wide"].bfloat16()
    optimizer, batches = adam(ours), [batch_for(ours, RANKS * step + rank) for step in range(5)]
    with counting_collectives() as count:
        train_step(ours, optimizer, batches[0])
        assert count() == 6
        ours.prefetch(batches[2])
        train_step(ours, optimizer, batches[1])
        before = count()
        ours.prefetch(batches[3])
        train_step(ours, optimizer, batches[2])
        assert count() - before == 6


def prefetching_changes_no_result(rank):
    ours, theirs = sharded_twins()
    optimizers, batches = (adam(ours), adam(theirs)), [batch_for(ours, RANKS * step + rank) for step in range(12)]
    between = {
        1: lambda model: model["wide"].insert(torch.arange(20), torch.ones(20, 70)),
        2: lambda model: model["shared"].evict(max_keys=5),
        3: lambda model: (model.eval()(batches[0]), model.train()),
        4: lambda model: model["max"].double(),
        5: lambda model: model["square"].eval(),
    }
    with mock.patch.object(fetching.Asked, "answer", autospec=True, side_effect=fetching.Asked.answer) as answer:
        for step, batch in enumerate(batches[:-1]):
            # One rank names no batch, and one a batch that does not come.
            if (step, rank) != (6, 0):
                ours.prefetch(batches[0 if (step, rank) == (7, 1) else step + 1])
            answer.reset_mock()
            found = train_step(ours, optimizers[0], batch)
            assert (answer.call_args.args[1] is not None) == (step not in (0, 5, 7, 8)), step
            torch.testing.assert_close(found, train_step(theirs, optimizers[1], batch), rtol=0, atol=0)
            for model in (ours, theirs):
                between.get(step, id)(model)
    assert_same_tables(ours, theirs)


def tiers_change_no_result(rank):
    ours, theirs = (tw.nn.TableCollection(mixed_tables(False, **options)) for options in ({"hot_keys": 24}, {}))
    tw.nn.data_parallel(ours), tw.nn.data_parallel(theirs)
    optimizers = adam(ours), adam(theirs)
    batches = [batch_for(ours, RANKS * step + rank, first_id=30 * (step % 4)) for step in range(8)]
    for batch, following in itertools.pairwise(batches):
        ours.prefetch(following)
        found, expected = (train_step(*each, batch) for each in zip((ours, theirs), optimizers, strict=True))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert len(ours["shared"]) > 24
    assert_same_tables(ours, theirs)


def only_changed_rows_are_sent_again(rank):
    tables = tw.nn.TableCollection({"a": tw.nn.ShardedHashEmbedding(4)})
    keys, optimizer = torch.arange(100), adam(tables)
    tables({"a": keys})
    tables.prefetch({"a": keys})
    train_step(tables, optimizer, {"a": keys[:10]})
    with mock.patch.object(fetching, "swap_parts", wraps=fetching.swap_parts) as swap:
        assert torch.equal(tables({"a": keys})["a"], tables["a"](keys))
    assert sum(swap.call_args_list[0].args[0][1].expected) == 10 * 4 * 2


def checkpointing_and_unused_features(rank):
    ours, theirs = sharded_twins()
    batch = batch_for(ours, rank)

    def loss(model):
        return sum(each.square().sum() for number, each in enumerate(model(batch).values()) if number % RANKS != rank)

    checkpoint(loss, ours, use_reentrant=False).backward()
    loss(theirs).backward()
    adam(ours).step(), adam(theirs).step()
    assert_same_tables(ours, theirs)


def a_cast_drops_an_announced_batch(rank):
    ours, theirs = sharded_twins()
    batches = [batch_for(ours, rank + step, dtype=torch.float64) for step in range(2)]
    ours.prefetch(batches[1])
    for batch in batches:
        torch.testing.assert_close(ours.double()(batch), theirs.double()(batch), rtol=0, atol=0)


def one_rank_may_watch_its_tables(rank):
    (ours, theirs), seen = sharded_twins(), []
    if rank == 0:
        ours["wide"].register_forward_hook(lambda _, __, result: seen.append(result))
    batch = batch_for(ours, rank)
    with FlopCounterMode(display=False) if rank == 1 else contextlib.nullcontext():
        found = train_step(ours, adam(ours), batch)
    torch.testing.assert_close(found, train_step(theirs, adam(theirs), batch), rtol=0, atol=0)
    assert seen == ([found["wide"]] if rank == 0 else [])
    assert_same_tables(ours, theirs)


def a_rank_that_owned_no_key_accumulates_its_own(rank):
    tables = tw.nn.TableCollection({name: tw.nn.ShardedHashEmbedding(4) for name in "ab"})
    keys = torch.arange(30)
    tables(dict.fromkeys("ab", torch.arange(90)))
    for batch in ({"a": keys[:1], "b": keys + 50}, {"a": keys, "b": keys + 50}):
        sum(each.sum() for each in tables(batch).values()).backward()
    for table, expected in zip(tables.values(), (keys, keys + 50), strict=True):
        named = table.row_keys[table.weight.grad._indices()[0]]
        assert torch.equal(named.unique(), expected[table.owns(expected)])


def ranks_with_other_features_are_told(rank):
    tables = tw.nn.TableCollection({name: tw.nn.ShardedHashEmbedding(4) for name in "abc"})
    with pytest.raises(RuntimeError, match="not with the same other tables"):
        tables(dict.fromkeys("ab" if rank else "ac", torch.arange(3)))
    assert len(tables(dict.fromkeys("abc", torch.arange(3)))) == 3


def run_all(rank):
    equals_one_process_on_all_ranks_batches(rank)
    equals_a_module_dict_in_any_dtypes(rank)
    a_step_takes_six_collectives(rank)
    prefetching_changes_no_result(rank)
    tiers_change_no_result(rank)
    only_changed_rows_are_sent_again(rank)
    checkpointing_and_unused_features(rank)
    a_cast_drops_an_announced_batch(rank)
    one_rank_may_watch_its_tables(rank)
    a_rank_that_owned_no_key_accumulates_its_own(rank)
    ranks_with_other_features_are_told(rank)


def test_sharded_collections():
    run_ranks(RANKS, run_all)


def test_prefetch_does_nothing_without_sharded_tables():
    ours, theirs = twins(mixed_tables)
    ours.prefetch(batch := batch_for(ours, 0))
    assert_same_tables(copy.deepcopy(ours), theirs)
    torch.testing.assert_close(ours(batch), theirs(batch), rtol=0, atol=0)
