import pytest
import torch

import tilewright as tw
from tests.ranks import run_ranks

pytestmark = pytest.mark.slow

RANKS = 2


def train_shards(rank):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (RANKS,))
    torch.manual_seed(0)
    # The shards of the first are uneven, and one rank holds nothing of the second.
    cases = [((5, 3), Shard(0)), ((1, 4), Shard(0)), ((6,), Replicate())]
    for name, settings in [("SGD", {"lr": 0.1, "momentum": 0.9}), ("AdamW", {"lr": 0.1})]:
        whole = [torch.randn(shape) for shape, _ in cases]
        params = [
            torch.nn.Parameter(distribute_tensor(x.clone(), mesh, [placement]))
            for x, (_, placement) in zip(whole, cases, strict=True)
        ]
        ours, theirs = getattr(tw.optim, name)(params, **settings), getattr(torch.optim, name)(whole, **settings)
        for _ in range(3):
            for param, x in zip(params, whole, strict=True):
                x.grad = torch.randn_like(x)
                param.grad = distribute_tensor(x.grad.clone(), mesh, param.placements)
            params[-1].grad = DTensor.from_local(whole[-1].grad / RANKS, mesh, [Partial()])
            version = params[0]._version
            ours.step()
            theirs.step()
            assert params[0]._version > version
        torch.testing.assert_close([param.full_tensor() for param in params], whole)
        assert all(isinstance(x, DTensor) for key, x in ours.state[params[0]].items() if key != "step")

        whole = torch.randn(5, 3).bfloat16()
        param = torch.nn.Parameter(distribute_tensor(whole.clone(), mesh, [Shard(0)]))
        sharded, alone = (getattr(tw.optim, name)([each], **settings) for each in (param, whole))
        for _ in range(3):
            whole.grad = torch.randn_like(whole)
            param.grad = distribute_tensor(whole.grad.clone(), mesh, param.placements)
            sharded.step()
            alone.step()
            sharded.load_state_dict(sharded.state_dict())
        found = param.full_tensor(), sharded.state[param]["master_weight"].full_tensor()
        torch.testing.assert_close(found, (whole, alone.state[whole]["master_weight"]))


def test_two_ranks_match_one():
    run_ranks(RANKS, train_shards)
