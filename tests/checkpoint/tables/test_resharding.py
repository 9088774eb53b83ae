"""Two ranks run, and then three. Every rank sees the whole batch, so averaging changes nothing."""

import pytest
import torch
import torch.distributed as dist

import tilewright as tw
from tests.checkpoint.support import assert_identical, flip_byte
from tests.checkpoint.tables.recommenders import batch, fresh, trained
from tests.checkpoint.test_many_ranks import run_scenarios
from tests.ranks import run_ranks
from tilewright.checkpoint import CheckpointError, FlexCheckpoint
from tilewright.checkpoint.foreign import Hints
from tilewright.checkpoint.inspection import differences, entries
from tilewright.checkpoint.opening import open_contents

pytestmark = pytest.mark.slow

EXACT = {"min_count": 3, "dtype": torch.float64, "seed": 5}
BLOOM = {"min_count": 3, "admission": "bloom", "bloom_size": 4096}


def sharded(start, **options):
    return fresh(start, kind=tw.nn.ShardedHashEmbedding, **options)


def run(model, optimizer, steps, checkpoint=None):
    """Each rank takes its share of the batch. The head stays as it is, so it needs no DDP."""
    rank, count = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    model.head.requires_grad_(False)
    for step in steps:
        optimizer.zero_grad()
        (count * (model(batch(step)[rank::count]) - 1).square().sum()).backward()
        optimizer.step()
        model.table.evict(steps_to_live=3)
        if checkpoint:
            checkpoint.save(model, optimizer, incremental=True, blocking=step % 2 == 0)
            checkpoint.exists()


def differing(*paths):
    return list(differences(*(entries(open_contents(path, Hints())) for path in paths)))


def two_start(folder):
    run(*sharded(0, **EXACT), range(4), FlexCheckpoint(folder / "run"))
    assert len(list((folder / "run").glob("tables-1-*"))) > 1
    model, optimizer = sharded(0, **BLOOM)
    run(model, optimizer, range(3), FlexCheckpoint(folder / "bloom"))
    torch.save(model.table.state()["bloom_counters"], folder / f"counters-{dist.get_rank()}")


def three_go_on(folder):
    with torch.device("meta"):
        model, optimizer = sharded(1, **EXACT)
    FlexCheckpoint(folder / "run").load(model, optimizer, device="cpu")
    run(model, optimizer, range(4, 8), FlexCheckpoint(folder / "run"))


def replicas_and_shards_load_each_other(folder):
    whole, part, again = trained(**EXACT), sharded(1, **EXACT), fresh(2, **EXACT)
    FlexCheckpoint(folder / "replica").save(*whole)
    assert [file.name[:8] for file in (folder / "replica").glob("tables*")] == ["tables-0"]
    FlexCheckpoint(folder / "replica").load(*part)
    for name in ("keys", "waiting_keys"):
        keys, own = whole[0].table.state()[name], part[0].table.state()[name]
        assert 0 < len(own) < len(keys)
        assert_identical(own, keys[part[0].table.owns(keys)])
    FlexCheckpoint(folder / "parts").save(*part)
    FlexCheckpoint(folder / "parts").load(*again)
    assert_identical(again[0].state_dict(), whole[0].state_dict())


def data_parallel_leaves_no_trace(folder):
    (model, optimizer), (other, other_optimizer) = trained(), fresh(1)
    FlexCheckpoint(folder / "plain").save(model, optimizer)
    wrapped = tw.nn.data_parallel(other)
    FlexCheckpoint(folder / "plain").load(wrapped, other_optimizer)
    assert 0 < len(other.table) < len(model.table)
    FlexCheckpoint(folder / "wrapped").save(wrapped, other_optimizer)
    assert not differing(folder / "plain", folder / "wrapped")


def mistakes_are_raised_on_all(folder):
    model, optimizer = sharded(0, **EXACT)
    run(model, optimizer, range(2), checkpoint := FlexCheckpoint(folder / "damaged"))
    with pytest.raises(CheckpointError, match="is on a rank that does not save it"):
        FlexCheckpoint(folder / "alone", collective=False).save(model)
    with pytest.raises(CheckpointError, match="is sharded, and cannot be exported"):
        FlexCheckpoint(folder / "out.safetensors").export(model, like=checkpoint)
    model.table.store.steps += dist.get_rank()
    with pytest.raises(CheckpointError, match=r"steps 2, .* on rank 0 and .* steps 3"):
        checkpoint.save(model)
    if dist.get_rank() == 0:
        flip_byte(next(checkpoint.path.glob("tables-1-*")))
    dist.barrier()
    before = model.table.state()
    with pytest.raises(CheckpointError, match=r"tables-1-.* is damaged"):
        checkpoint.load(model, optimizer)
    assert_identical(model.table.state(), before)


GROUPS = [
    (2, [two_start, data_parallel_leaves_no_trace, mistakes_are_raised_on_all]),
    (3, [three_go_on, replicas_and_shards_load_each_other]),
]


def test_tables_move_from_two_ranks_to_three_to_one(tmp_path):
    for count, scenarios in GROUPS:
        run_ranks(count, run_scenarios, scenarios, tmp_path)
    resumed, unbroken = fresh(2, **EXACT), fresh(0, **EXACT)
    FlexCheckpoint(tmp_path / "run").load(*resumed)
    run(*resumed, range(8, 10))
    run(*unbroken, range(10))
    torch.testing.assert_close(resumed[0].state_dict(), unbroken[0].state_dict(), rtol=1e-10, atol=1e-10)

    model, _ = fresh(**BLOOM)
    FlexCheckpoint(tmp_path / "bloom").load(model)
    first, second = (torch.load(tmp_path / f"counters-{rank}") for rank in range(2))
    assert not torch.equal(first, second)
    assert_identical(model.table.state()["bloom_counters"], torch.maximum(first, second))
    assert not differing(tmp_path / "replica", tmp_path / "parts")
