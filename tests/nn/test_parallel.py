"""One pair of ranks runs every scenario. Each compares its shard with a table that saw all batches."""

import contextlib
import copy
import json
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from tests.ranks import join_group, run_processes
from tilewright.tables.sharded.ownership import owner_of

pytestmark = pytest.mark.slow

RANKS = 2
DIM = 4
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def keys_of(step, rank, count=12):
    generator = torch.Generator().manual_seed(step * 10 + rank)
    return (torch.randint(40, (count,), generator=generator) - 20) * 2**57


class Model(torch.nn.Module):
    def __init__(self, table=None, dense=True, **options):
        super().__init__()
        torch.manual_seed(1)
        self.table = tw.nn.HashEmbedding(DIM, capacity=2, seed=5, **options) if table is None else table
        self.head = torch.nn.Linear(DIM, 1) if dense else torch.nn.Identity()

    def forward(self, keys, uses_rows=True):
        rows = self.table(keys)
        return self.head(rows if uses_rows else rows.detach()).sin().sum()


def assert_same(sharded, whole):
    for mine, theirs in zip(sharded.modules(), whole.modules(), strict=True):
        if isinstance(mine, tw.nn.HashEmbedding | tw.nn.HashEmbeddingBag):
            expected = theirs.state()
            for prefix in ("waiting_", "")["waiting_keys" not in expected :]:
                owned = mine.owns(expected[prefix + "keys"])
                for name, value in expected.items():
                    if value.ndim and name.startswith("waiting_") == bool(prefix):
                        expected[name] = value[owned]
            torch.testing.assert_close(mine.state(), expected)
        else:
            torch.testing.assert_close(list(mine.parameters(False)), list(theirs.parameters(False)))


def matches_one_rank(make, inputs=lambda step, rank: (keys_of(step, rank),), wrap=tw.nn.data_parallel, adam=False):
    sharded, whole = make(), make()
    kind = tw.optim.SparseAdam if adam else torch.optim.SGD
    optimizers = [kind(each.parameters(), lr=0.1) for each in (sharded, whole)]
    replica = wrap(sharded)
    for step in range(4):
        if (loss := replica(*inputs(step, dist.get_rank()))).requires_grad:
            loss.backward()
        (sum(whole(*inputs(step, rank)) for rank in range(RANKS)) / RANKS).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same(sharded, whole)
    return sharded, whole


def ranks_agree_on(value):
    values = [None] * RANKS
    dist.all_gather_object(values, value)
    return len(set(values)) == 1


def shard_only(model):
    tw.nn.data_parallel(model.table)
    return model


@scenario
def training_and_eval_match_one_rank(rank):
    sharded, whole = matches_one_rank(lambda: Model(padding_key=0), adam=True)
    assert 0 < len(sharded.table) < len(whole.table)
    keys = torch.cat([keys_of(0, rank), torch.tensor([0, 77])]).view(2, 7)
    with torch.inference_mode():
        torch.testing.assert_close(sharded.table.eval()(keys), whole.table.eval()(keys))
    assert_same(sharded, whole)


@scenario
def admission_and_clipping_are_global(rank):
    sharded, whole = Model(min_count=3), Model(min_count=3)
    replica = tw.nn.data_parallel(sharded)
    optimizers = [tw.optim.SparseAdamAsync(each.parameters(), lr=0.1) for each in (sharded, whole)]
    for step in range(5):
        replica(keys_of(step, rank)).backward()
        (whole(torch.cat([keys_of(step, each) for each in range(RANKS)])) / RANKS).backward()
        torch.testing.assert_close(*(tw.optim.clip_grad_norm_(each.parameters(), 0.1) for each in (sharded, whole)))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same(sharded, whole)


@scenario
def bags_match_one_rank(rank):
    for mode in ("sum", "mean", "max"):
        matches_one_rank(
            lambda mode=mode: Model(tw.nn.HashEmbeddingBag(DIM, mode=mode, seed=3, padding_key=0)),
            lambda step, rank: (keys_of(step, rank).view(4, 3),),
        )
    assert tw.nn.ShardedHashEmbeddingBag(DIM, mode="sum")(keys_of(0, rank), torch.tensor([0, 5])).shape == (2, DIM)


@scenario
def a_rank_has_no_keys(rank):
    for dense in (True, False):
        matches_one_rank(lambda dense=dense: Model(dense=dense), lambda step, rank: (keys_of(step, rank, rank),))


@scenario
def a_rank_has_no_gradient(rank):
    def inputs(step, rank):
        return keys_of(step, rank), step % 3 == rank

    matches_one_rank(Model, inputs, adam=True)
    matches_one_rank(lambda: Model(dense=False), lambda step, rank: (keys_of(step, rank), step % 2 == rank))


@scenario
def ranks_reach_different_tables_without_a_wrapper(rank):
    tables = [tw.nn.ShardedHashEmbedding(DIM, init_std=0) for _ in range(2)]
    optimizer = torch.optim.SGD([each.weight for each in tables], lr=1)
    keys = torch.arange(8)
    results = [each(keys) for each in tables]
    results[rank].sum().backward()
    result = tables[0](keys)
    if rank == 0:
        result.sum().backward()
    optimizer.step()
    assert [each(keys).unique().tolist() for each in tables] == [[-1.0], [-0.5]]


@scenario
def sparse_embeddings_are_averaged(rank):
    for dense in (True, False):
        matches_one_rank(
            lambda dense=dense: Model(torch.nn.Embedding.from_pretrained(torch.eye(9, DIM), False, sparse=True), dense),
            lambda step, rank, dense=dense: (torch.tensor([step, rank, 8, 8]), not dense or step != rank),
        )
    embedding = torch.nn.Embedding.from_pretrained(torch.full((3, DIM), float(rank)), False, sparse=True)
    assert not tw.nn.data_parallel(embedding).module.weight.any()


@scenario
def micro_batches_accumulate_under_no_sync(rank):
    for dense in (True, False):
        sharded, whole = Model(dense=dense), Model(dense=dense)
        replica = tw.nn.data_parallel(sharded)
        for step in range(3):
            with replica.no_sync() if step < 2 else contextlib.nullcontext():
                replica(keys_of(step, rank)).backward()
            (sum(whole(keys_of(step, each)) for each in range(RANKS)) / RANKS).backward()
        for each in (sharded, whole):
            torch.optim.SGD(each.parameters(), lr=0.1).step()
        assert_same(sharded, whole)


@scenario
def a_frozen_table_stays_as_it_was_drawn(rank):
    matches_one_rank(lambda: Model(tw.nn.HashEmbedding(DIM, seed=1).requires_grad_(False)))


@scenario
def activation_checkpointing_counts_once(rank):
    class Checkpointed(Model):
        def forward(self, keys, uses_rows, reentrant):
            def look_up(scale):
                return (self.table(keys) * scale).sin()

            rows = checkpoint(look_up, torch.ones((), requires_grad=True), use_reentrant=reentrant)
            return self.head(rows if uses_rows else rows.detach()).sum()

    matches_one_rank(Checkpointed, lambda step, rank: (keys_of(step, rank), step != rank, step % 2 == 0))


@scenario
def compiled_models_match_one_rank(rank):
    sharded, whole = matches_one_rank(Model, wrap=lambda m: torch.compile(tw.nn.data_parallel(m), backend="aot_eager"))
    compiled = torch.compile(sharded.eval(), backend="aot_eager")
    torch.testing.assert_close(compiled(keys_of(0, rank)), whole.eval()(keys_of(0, rank)))


@scenario
def an_overflow_on_one_rank_skips_the_step_on_all(rank):
    for kind in (torch.optim.SGD, tw.optim.SparseAdam):
        table = tw.nn.ShardedHashEmbedding(DIM)
        optimizer, scaler = kind(table.parameters(), lr=0.1), torch.amp.GradScaler("cpu", init_scale=4.0)
        keys = torch.arange(20)
        keys = keys[table.owns(keys)]
        rows = table(keys)
        scaler.scale(rows.sum() * (torch.inf if rank == 0 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 2.0 and ranks_agree_on(table.steps)
        assert torch.equal(table(keys), rows)
    optimizer.step()
    assert not table.eval()(torch.tensor([99, 100, 101])).any() and not table.weight[:2].any()


@scenario
def gradients_that_come_after_unscaling_are_refused(rank):
    for kind, unscales in ((torch.optim.SGD, False), (tw.optim.SparseAdam, True), (tw.optim.SparseAdam, False)):
        table, other = tw.nn.ShardedHashEmbedding(DIM), torch.nn.Parameter(torch.ones(()))
        optimizer, scaler = kind([table.weight, other], lr=0.1), torch.amp.GradScaler("cpu", init_scale=4.0)
        rows = table(torch.arange(20))
        scaler.scale(other * 2 if rank else other + rows.sum()).backward()
        if unscales:
            scaler.unscale_(optimizer)
        if unscales or kind is torch.optim.SGD:
            with pytest.raises(RuntimeError, match="after GradScaler had unscaled"):
                scaler.step(optimizer)
        else:
            scaler.step(optimizer)
            torch.testing.assert_close(table.exp_avg, torch.full((len(table), DIM), 0.05))


@scenario
def lookups_from_several_threads_get_their_own_rows(rank):
    table, whole = tw.nn.ShardedHashEmbedding(DIM, seed=5, capacity=2), tw.nn.HashEmbedding(DIM, seed=5)
    batches = [keys_of(step, rank, step) for step in range(40)]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(table, batches)), list(map(whole, batches)))


@scenario
def float16_gradients_are_not_summed_in_float16(rank):
    table = tw.nn.ShardedHashEmbedding(DIM, dtype=torch.float16)
    table(torch.tensor([3, 3])).backward(torch.full((2, DIM), 40000.0, dtype=torch.float16))
    assert table.weight.grad._values().float().sum() == 80000 * DIM * len(table)


@scenario
def eviction_is_global(rank):
    sharded, whole = matches_one_rank(Model, adam=True)
    for limit in ({"steps_to_live": 3}, {"max_keys": 9}, {"min_norm": 1.5}):
        evicted = sharded.table.evict(**limit)
        assert len(evicted) and torch.equal(evicted, whole.table.evict(**limit))
        assert_same(sharded, whole)
    sharded.table(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match="pending"):
        sharded.table.evict(max_keys=0)
    sharded.zero_grad()
    rows = sharded.table(torch.tensor([1]))
    sharded.table.evict(max_keys=1)
    with pytest.raises(RuntimeError, match="Keys left"):
        rows.sum().backward()


@scenario
def sharding_and_insert_keep_the_keys_of_all_ranks(rank):
    torch.manual_seed(rank)
    keys = torch.arange(10) + 5 * rank
    early, late = tw.nn.HashEmbedding(DIM), tw.nn.ShardedHashEmbedding(DIM)
    weight = early.weight
    for table in (early, late):
        table.insert(keys, torch.full((10, DIM), rank + 1.0))
        assert tw.nn.data_parallel(table).module is table
        assert table.owns(table.keys()).all()
        assert table(torch.arange(15))[:, 0].tolist() == [1] * 10 + [2] * 5
        assert ranks_agree_on(table.seed)
    assert early.weight is weight


@scenario
def state_dicts_load_whole_or_in_their_own_place(rank):
    sharded, whole = matches_one_rank(Model, adam=True)
    for source in (sharded, whole):
        target = shard_only(Model())
        target.load_state_dict(source.state_dict())
        assert_same(target, whole)
    with pytest.raises(RuntimeError, match=f"only the keys of rank {rank} of 2"):
        Model().load_state_dict(sharded.state_dict())
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(sharded)


@scenario
def a_shard_saved_or_loaded_in_mixed_precision_does_not_pass_for_a_table(rank):
    mixed = tw.nn.MixedPrecision
    for source, target in ((mixed(shard_only(Model())), Model()), (shard_only(Model()), mixed(Model()))):
        with pytest.raises(RuntimeError, match=f"only the keys of rank {rank} of 2"):
            target.load_state_dict(source.state_dict())


@scenario
def a_rank_without_a_backward_pass_clips_and_steps(rank):
    table, keys = tw.nn.ShardedHashEmbedding(DIM, init_std=0), torch.arange(16)
    optimizer = tw.optim.SparseAdam(table.parameters(), lr=1)

    def backward():
        optimizer.zero_grad()
        rows = table(keys)
        if rank == 0:
            rows.sum().backward()

    backward()
    assert tw.optim.clip_grad_norm_(table.parameters(), 1.0) == 4
    torch.testing.assert_close(table.weight.grad.coalesce().values(), torch.full((len(table), DIM), 1 / 8))
    optimizer.step(backward)
    torch.testing.assert_close(table(keys), -torch.ones(16, DIM))
    with pytest.raises(RuntimeError, match="rank 0 is in clipping"):
        optimizer.step() if rank else tw.optim.clip_grad_norm_(table.parameters(), 1.0)


@scenario
def mixed_precision_drops_copies_that_the_broadcast_made_stale(rank):
    model = tw.nn.MixedPrecision(torch.nn.Linear(1, 1, bias=False).requires_grad_(False))
    model.weight.fill_(rank + 1)
    model(torch.ones(1, 1))
    assert tw.nn.data_parallel(model)(torch.ones(1, 1)) == 1


@scenario
def plain_ddp_is_refused_before_it_writes(rank):
    model = Model()
    model(keys_of(0, rank))
    before = model.table.export()
    with pytest.raises(RuntimeError, match=r"'table.weight'.*data_parallel"):
        DistributedDataParallel(model)
    torch.testing.assert_close(model.table.export(), before)
    assert isinstance(tw.nn.data_parallel(model, find_unused_parameters=True), DistributedDataParallel)
    with pytest.raises(RuntimeError, match="data_parallel"):
        DistributedDataParallel(model)


@scenario
def misuse_raises_on_every_rank(rank):
    with pytest.raises(ValueError, match="embedding_dim is 4 on rank 0, and 5 on rank 1"):
        tw.nn.ShardedHashEmbedding(DIM + rank)
    table = tw.nn.ShardedHashEmbedding(DIM)
    with pytest.raises(RuntimeError, match=r"rank 0 is in training lookup.*rank 1 is in eval lookup"):
        table.train(rank == 0)(torch.arange(3))
    with pytest.raises(RuntimeError, match="Use backward"):
        torch.autograd.grad(table.train()(torch.arange(3)).sum(), table.weight)


@scenario
def a_failed_backward_pass_leaves_nothing_behind(rank):
    table = tw.nn.ShardedHashEmbedding(DIM)
    early = torch.ones((), requires_grad=True) * 2
    early.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (table(torch.arange(9)).sum() + early).backward()
    table.zero_grad()
    table(torch.arange(9))
    assert table.weight.grad is None


@scenario
def ddp_options_are_passed_on(rank):
    for option in ("static_graph", "find_unused_parameters", "gradient_as_bucket_view"):
        matches_one_rank(Model, wrap=lambda model, option=option: tw.nn.data_parallel(model, **{option: True}))


@scenario
def no_call_follows_one_that_was_cut_short(rank):
    table = tw.nn.ShardedHashEmbedding(DIM, process_group=dist.new_group())
    table(torch.arange(9))
    with pytest.raises(KeyboardInterrupt):
        with mock.patch("tilewright.tables.sharded.fetching.swap_parts", side_effect=KeyboardInterrupt):
            table(torch.arange(9))
    with pytest.raises(RuntimeError, match="was cut short"):
        table(torch.arange(9))
    assert table.keys().tolist() == torch.arange(9)[table.owns(torch.arange(9))].tolist()


def run_scenarios(rank, folder):
    too_early = tw.nn.ShardedHashEmbedding(DIM)
    join_group(rank, RANKS, folder)
    with pytest.raises(RuntimeError, match="before init_process_group"):
        too_early(torch.arange(3))
    outcomes = {}
    for name, function in SCENARIOS.items():
        try:
            function(rank)
            outcomes[name] = "passed"
        except BaseException:
            outcomes[name] = traceback.format_exc()
        Path(folder, f"{rank}.json").write_text(json.dumps(outcomes))
        if outcomes[name] != "passed":
            # The ranks may be out of step from here on.
            sys.exit(1)
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    # The files tell which scenario failed.
    with contextlib.suppress(torch.multiprocessing.ProcessExitedException):
        run_processes(RANKS, run_scenarios, folder)
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
@pytest.mark.parametrize("name", SCENARIOS)
def test_two_ranks(outcomes, name):
    results = [each.get(name, "not reached") for each in outcomes]
    assert results == ["passed"] * RANKS, "\n".join(results)


def test_without_a_process_group_there_is_one_rank():
    sharded, plain = Model(tw.nn.ShardedHashEmbedding(DIM, seed=5)), Model()
    replica = tw.nn.data_parallel(sharded, find_unused_parameters=True)
    with replica.no_sync():
        assert torch.equal(replica(keys_of(0, 0)), plain(keys_of(0, 0)))
    assert replica.module is sharded and sharded.table.owns(keys_of(0, 0)).all()
    with pytest.raises(TypeError, match="find_unused"):
        tw.nn.data_parallel(sharded, find_unused=True)


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("stride", [1, -1, 2, 24, 2**16, 2**32, 2**48, 2**32 + 1])
def test_strided_keys_spread_evenly(ranks, stride):
    shares = owner_of(torch.arange(24000) * stride, ranks).bincount() * ranks / 24000
    assert len(shares) == ranks and (shares - 1).abs().max() < 0.07
