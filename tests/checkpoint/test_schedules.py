import pytest
import torch
from torch.optim import lr_scheduler

from tests.checkpoint.support import module_of, saved, take_steps, tensors

RATES = {"a": 1.0, "b": 0.01, "new": 0.3}


def sequential(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, total_iters=3), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
    return lr_scheduler.SequentialLR(optimizer, parts, [3])


def start(order, make):
    model = module_of(tensors(**dict.fromkeys(order, 2)))
    optimizer = torch.optim.SGD([{"params": [getattr(model, key)], "lr": RATES[key]} for key in order])
    return model, optimizer, make(optimizer)


def rates_after(count, optimizer, scheduler):
    for _ in range(count):
        take_steps(optimizer, 1)
        scheduler.step()
    return [group["lr"] for group in optimizer.param_groups]


@pytest.mark.parametrize("make", [lambda each: lr_scheduler.LambdaLR(each, lambda step: 0.5**step), sequential])
@pytest.mark.parametrize("order", [["b", "a"], ["b"], ["new", "b", "a"]])
def test_rates_follow_their_groups(tmp_path, make, order):
    model, optimizer, scheduler = start(["a", "b"], make)
    rates_after(2, optimizer, scheduler)
    checkpoint = saved(tmp_path, model, optimizer, state={"scheduler": scheduler})
    model, optimizer, scheduler = start(order, make)
    checkpoint.load(model, optimizer, state={"scheduler": scheduler}, strict=False)
    assert rates_after(3, optimizer, scheduler) == rates_after(5, *start(order, make)[1:])
