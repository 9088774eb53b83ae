import pytest
import torch
import torch.distributed as dist

from tilewright.recipes.catalogue import RECIPES
from tilewright.recipes.mnist.settings import MnistSettings
from tilewright.recipes.ranks import Rank
from tilewright.recipes.training import train_rank


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_rank_makes_its_gpu_current_before_it_joins(monkeypatch, device):
    """NCCL sends objects through the current GPU, which would be the first one for every rank."""
    calls = []

    def join(backend, **_):
        calls.append(backend)
        raise ConnectionError

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    monkeypatch.setattr(dist, "init_process_group", join)
    monkeypatch.setitem(RECIPES, "mnist", lambda *_: None)
    with pytest.raises(ConnectionError):
        train_rank(MnistSettings(device=device), Rank(3, 4, 1, 2), print)
    assert calls == [torch.device("cuda", 1), "nccl"]
