import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import tilewright as tw
from tests.ranks import run_ranks

pytestmark = pytest.mark.slow

RANKS = 2


class Model(nn.Module):
    def __init__(self, has_unused=False):
        super().__init__()
        self.linear, self.conv = nn.Linear(3, 2), nn.Conv2d(3, 2, 1)
        self.unused = nn.Linear(1, 1) if has_unused else None

    def forward(self, x):
        return self.linear(x).float().sum() + self.conv(x.view(1, 3, 1, 1)).float().sum()


def values(model):
    grads = [param.grad for param in model.parameters() if param.grad is not None]
    assert [grad.dtype for grad in grads] == [torch.float32] * 4
    whole = [grad.full_tensor() if hasattr(grad, "full_tensor") else grad for grad in grads]
    return torch.cat([grad.flatten() for grad in whole]).unique().tolist()


def ddp_accumulates(rank):
    for options in ({}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}):
        model = DistributedDataParallel(tw.nn.MixedPrecision(Model("find_unused_parameters" in options)), **options)
        for count in (512, 3):
            with model.no_sync():
                for _ in range(count - 1):
                    model(torch.ones(1, 3)).backward()
            # The mean over the ranks needs more than the 8 bits of a bfloat16.
            (model(torch.ones(1, 3)) * (1 if count == 512 else 1 + rank / 128)).backward()
            assert values(model) == [512 if count == 512 else 3 + 1 / 256]
            model.zero_grad(set_to_none=False)


def an_overflow_on_one_rank_skips_the_step_on_all(rank):
    model = DistributedDataParallel(tw.nn.MixedPrecision(Model(), torch.float16))
    optimizer, scaler = tw.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu", init_scale=1024)
    before = [param.detach().clone() for param in model.parameters()]
    with model.no_sync():
        scaler.scale(model(torch.ones(1, 3)) * (1000 if rank else 1)).backward()
    scaler.scale(model(torch.ones(1, 3))).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 512
    assert all(map(torch.equal, model.parameters(), before))


def fsdp_accumulates_and_trains(_):
    mesh = init_device_mesh("cpu", (RANKS,))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for model in (
        fully_shard(tw.nn.MixedPrecision(Model()), mesh=mesh),
        fully_shard(Model(), mesh=mesh, mp_policy=policy),
    ):
        for number in range(512):
            model.set_requires_gradient_sync(number == 511)
            (loss := model(torch.ones(1, 3))).backward()
        assert values(model) == [512]
        tw.optim.SGD(model.parameters(), lr=1 / 512).step()
        assert abs(model(torch.ones(1, 3)) - (loss - 16)) < 0.2


def a_frozen_base_stays_narrow(rank):
    def build():
        model = Model().bfloat16()
        model.conv.requires_grad_(False)
        return tw.nn.MixedPrecision(model)

    unfrozen = DistributedDataParallel(unfreeze(build()))
    (unfrozen(torch.ones(1, 3)) * (1 + rank / 128)).backward()
    assert values(unfrozen) == [1 + 1 / 256]

    sharded = fully_shard(build(), mesh=init_device_mesh("cpu", (RANKS,)))
    sharded(torch.ones(1, 3)).backward()
    assert (sharded.conv.weight.dtype, sharded.linear.weight.grad.dtype) == (torch.bfloat16, torch.float32)
    unfreeze(sharded)
    with pytest.raises(RuntimeError, match="was sharded in 16 bits and now trains"):
        sharded(torch.ones(1, 3))


def unfreeze(model):
    model.conv.requires_grad_()
    return model


def run_rank(rank):
    a_frozen_base_stays_narrow(rank)
    for scenario in (ddp_accumulates, an_overflow_on_one_rank_skips_the_step_on_all, fsdp_accumulates_and_trains):
        scenario(rank)


def test_two_ranks_accumulate_in_float32():
    run_ranks(RANKS, run_rank)
