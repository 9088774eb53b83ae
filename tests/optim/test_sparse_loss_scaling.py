import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tilewright as tw
from tests.optim.sparse_support import WIDTH, table, twin

IDS = torch.tensor([3, 3, 0, 7, 3])


def train(params, scale, clip=None, factor=1.0):
    """A table and a dense parameter. The gradients are small integers, so scaling them by a power of two is exact."""
    device = params[0].device
    optimizer = tw.optim.SparseAdam(params, lr=0.1)
    scaler = torch.amp.GradScaler(device.type, init_scale=scale or 1.0, enabled=scale is not None)
    rows = F.embedding(IDS.to(device), params[0], sparse=True)
    loss = (rows.float() * torch.arange(WIDTH, device=device)).sum() * factor + params[1].sum()
    scaler.scale(loss).backward()
    if clip:
        clip(scaler, optimizer)
    scaler.step(optimizer)
    scaler.update()
    return optimizer, scaler


def unscale_and_clip(scaler, optimizer):
    scaler.unscale_(optimizer)
    tw.optim.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)


def clip_scaled(scaler, optimizer):
    tw.optim.clip_grad_norm_(optimizer.param_groups[0]["params"], scaler.get_scale())


@pytest.mark.parametrize(
    ("dtype", "clip"),
    [
        (torch.float32, None),
        (torch.float32, unscale_and_clip),
        (torch.bfloat16, unscale_and_clip),
        (torch.float16, None),
    ],
)
def test_a_scaled_step_equals_a_plain_one(device, dtype, clip):
    params = [table(dtype=dtype, device=device), table(device=device)]
    others = [twin(each) for each in params]
    (scaled, _), (plain, _) = train(params, 256.0, clip), train(others, None, clip)
    assert_close(params, others, rtol=0, atol=0)
    assert_close(scaled.state_dict()["state"], plain.state_dict()["state"], rtol=0, atol=0)


def test_a_float16_table_is_clipped_before_unscaling(device):
    params = [table(dtype=torch.float16, device=device), table(device=device)]
    optimizer, _ = train(params, 256.0, clip_scaled)
    first_moments = torch.cat([optimizer.state[each]["exp_avg"] for each in params])
    assert first_moments.norm().item() == pytest.approx(0.1, rel=torch.finfo(torch.float16).eps)


def test_a_float16_table_with_float32_gradients_is_unscaled_and_clipped(device):
    params = [table(dtype=torch.float16, device=device), table(device=device)]
    params[0].grad_dtype = torch.float32
    optimizer, _ = train(params, 256.0, unscale_and_clip)
    first_moments = torch.cat([optimizer.state[each]["exp_avg"] for each in params])
    assert first_moments.norm().item() == pytest.approx(0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_overflow_in_the_table_skips_every_parameter(device, dtype):
    params = [table(dtype=dtype, device=device), table(device=device)]
    before = [twin(each) for each in params]
    optimizer, scaler = train(params, 256.0, factor=1e38)
    assert_close(params, before, rtol=0, atol=0)
    assert not optimizer.state and scaler.get_scale() == 128
