import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import tilewright as tw

pytestmark = pytest.mark.slow

RANKS = 2
ROOT = str(Path(tw.__file__).parents[1])


def train_shards(rank, store):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh

    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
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
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_two_ranks_match_one(tmp_path):
    subprocess.run(
        [sys.executable, __file__, tmp_path / "store"], check=True, timeout=300, env=os.environ | {"PYTHONPATH": ROOT}
    )


if __name__ == "__main__":
    torch.multiprocessing.start_processes(train_shards, (sys.argv[1],), RANKS, start_method="fork")
