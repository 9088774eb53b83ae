"""A converted model, with `enable` on, under each kind of parallelism."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tilewright as tw
from tests.ranks import run_ranks

RANKS = 2
WAYS = {
    "tensor parallel": lambda model, mesh: parallelize_module(
        model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}
    ),
    "fsdp": lambda model, mesh: fully_shard(model, mesh=mesh),
    "ddp": lambda model, mesh: nn.parallel.DistributedDataParallel(model),
}


def results(model, x):
    (y := model(x)).square().mean().backward()
    grads = [each.grad for each in model.parameters()]
    return y, *(grad.full_tensor() if hasattr(grad, "full_tensor") else grad for grad in grads)


def each_way_gives_the_same(rank):
    stock = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128), nn.LayerNorm(128))
    x, mesh = torch.randn(128, 128), init_device_mesh("cpu", (RANKS,))
    expected = results(copy.deepcopy(stock), x)
    for name, spread in WAYS.items():
        with tw.enable() as enabled:
            found = results(spread(tw.nn.convert(copy.deepcopy(stock)), mesh), x)
        torch.testing.assert_close(found, expected, msg=f"{name}: {{}}".format)
        # Layers with sharded weights run PyTorch's code, whose products on the shards are then served.
        assert ("mm" in enabled.report().served) == (name == "tensor parallel")


@pytest.mark.slow
def test_each_way_gives_the_same():
    run_ranks(RANKS, each_way_gives_the_same)
