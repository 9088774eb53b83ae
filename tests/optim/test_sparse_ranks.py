import pytest
import torch
from torch.testing import assert_close

import tilewright as tw
from tests.optim.sparse_support import WIDTH
from tests.ranks import run_ranks
from tilewright.tables.lookup import locate
from tilewright.tables.sharded.sharding import shard_table

pytestmark = pytest.mark.slow

RANKS = 2
# The keys of each rank in each step. None leaves it without a gradient.
BATCHES = [([0, 2, 2], [1]), ([2], None), (None, None), ([], None), (None, [1, 3]), ([0], [1])]


def look_up_locally(table, keys):
    """Without an exchange, so that the step alone must make the ranks agree."""
    return table.read(*locate(table, keys), True)


def tables_match_one_rank(rank, optimizer_class):
    shard, whole = (tw.nn.HashEmbedding(WIDTH, seed=0) for _ in range(2))
    shard_table(shard)
    dense = [torch.nn.Parameter(torch.ones(3)) for _ in range(2)]
    optimizers = [optimizer_class([each.weight, other], 0.1) for each, other in zip((shard, whole), dense, strict=True)]
    for batch in BATCHES:
        norms = []
        for table, other, optimizer, parts in zip(
            (shard, whole), dense, optimizers, ([batch[rank]], batch), strict=True
        ):
            optimizer.zero_grad()
            for keys in parts:
                if keys is not None:
                    look_up_locally(table, torch.tensor(keys, dtype=torch.int64)).square().sum().backward()
            other.grad = torch.ones(3)
            norms.append(tw.optim.clip_grad_norm_([table.weight, other], 1.0))
            optimizer.step()
        assert_close(*norms)
        assert optimizers[0].state[shard.weight] == optimizers[1].state[whole.weight]
    assert_close(shard.export().rows, whole.export().rows[rank::RANKS])
    assert_close(*dense)


def one_ranks_overflow_skips_the_step_on_all(rank, scaler, unscales):
    shard = tw.nn.HashEmbedding(WIDTH, seed=0)
    shard_table(shard)
    optimizer = tw.optim.SparseAdam(shard.parameters())
    scaler.scale(look_up_locally(shard, torch.tensor([rank])).sum() * (torch.inf if rank else 1)).backward()
    before = shard.export()
    if unscales:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert_close(shard.export(), before, rtol=0, atol=0)
    scaler.update()
    return scaler.get_scale()


def dtensors_are_clipped_as_a_whole():
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (RANKS,))
    whole = [torch.zeros(shape) for shape in ((5, 3), (1, 4), (6,), (6,))]
    params = []
    for each, placement in zip(whole, (Shard(0), Shard(0), Replicate(), Replicate()), strict=True):
        params.append(distribute_tensor(each.clone(), mesh, [placement]))
        each.grad = torch.randn_like(each)
        params[-1].grad = distribute_tensor(each.grad.clone(), mesh, [placement])
    params[-1].grad = DTensor.from_local(whole[-1].grad / RANKS, mesh, [Partial()])
    assert_close(tw.optim.clip_grad_norm_(params, 1.0), torch.nn.utils.clip_grad_norm_(whole, 1.0))
    assert_close([each.grad.full_tensor() for each in params], [each.grad for each in whole])


def run_rank(rank):
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    torch.manual_seed(0)
    tables_match_one_rank(rank, tw.optim.SparseAdam)
    tables_match_one_rank(rank, tw.optim.SparseAdamAsync)
    for unscales in (False, True):
        assert one_ranks_overflow_skips_the_step_on_all(rank, torch.amp.GradScaler("cpu", init_scale=8), unscales) == 4
    assert one_ranks_overflow_skips_the_step_on_all(rank, ShardedGradScaler("cpu", init_scale=8), True) == 4
    dtensors_are_clipped_as_a_whole()


def test_two_ranks_match_one():
    run_ranks(RANKS, run_rank)
