"""Tables in a group that sends only from a GPU, as NCCL does."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tilewright as tw
from tests.tables.support import first_rows, new_table
from tilewright.tables.sharded import collectives

CPU = torch.device("cpu")


def group_with(monkeypatch, backends, bound=None):
    monkeypatch.setattr(dist, "get_backend_config", lambda _: backends)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    return mock.Mock(bound_device_id=bound)


@pytest.mark.parametrize(
    ("backends", "bound", "device", "expected"),
    [
        ("cuda:nccl", None, "cpu", "cuda"),
        ("cuda:nccl", None, "meta", "cuda"),
        ("cuda:nccl", torch.device("cuda:3"), "cpu", "cuda:3"),
        ("cuda:nccl", None, "cuda:1", "cuda:1"),
        ("cpu:gloo,cuda:nccl", None, "cpu", "cpu"),
        ("cpu:gloo,cuda:nccl", None, "meta", "cpu"),
        ("cpu:gloo", None, "cuda:1", "cpu"),
    ],
)
def test_the_device_that_a_group_sends_from(monkeypatch, backends, bound, device, expected):
    group = group_with(monkeypatch, backends, bound)
    assert collectives.sending_device(group, torch.device(device)) == torch.device(expected)


def test_the_models_gpu_comes_before_the_current_one(monkeypatch):
    group = group_with(monkeypatch, "cuda:nccl")
    collectives.prefer_device(group, torch.device("cuda:2"))
    assert collectives.sending_device(group, CPU) == torch.device("cuda:2")


def test_a_program_that_uses_no_gpu_sends_from_that_of_its_local_rank(monkeypatch):
    group = group_with(monkeypatch, "cuda:nccl")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(dist, "get_rank", lambda: 11)
    monkeypatch.setenv("LOCAL_RANK", "5")
    assert collectives.sending_device(group, CPU) == torch.device("cuda:5")


def test_every_message_of_a_cpu_table_goes_through_that_device(monkeypatch):
    """On one rank. `cpu:1` stands in for the GPU: tensors that are sent there become `OnWire`."""
    wire, group, sent = torch.device("cpu", 1), mock.Mock(), []

    class OnWire(torch.Tensor):
        pass

    class Wiring(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            is_sent = any(each is wire for each in (*args, *(kwargs or {}).values()))
            return result.as_subclass(OnWire) if is_sent else result

    def swap(received, message, *_, **__):
        sent.extend([received, message])
        received.copy_(message)

    replacements = {
        "is_initialized": lambda: True,
        "get_rank": lambda _: 0,
        "get_global_rank": lambda *_: 0,
        "get_world_size": lambda _: 1,
        "all_to_all_single": swap,
        "all_reduce": lambda tensor, *_: sent.append(tensor),
        "broadcast": lambda tensor, *_, **__: sent.append(tensor),
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(dist, name, replacement)
    monkeypatch.setattr(collectives, "sending_device", lambda *_: wire)
    table, keys = new_table(min_count=2, admission="bloom", bloom_size=99), torch.arange(5)
    table(keys)
    model = torch.nn.ModuleList([table, torch.nn.Embedding(3, 4, sparse=True)])
    with Wiring():
        tw.nn.data_parallel(model, process_group=group)
        assert torch.equal(table(keys), first_rows(keys))
        tw.optim.SparseAdam(table.parameters()).step()
        tw.optim.clip_grad_norm_(table.parameters(), 1.0)
        assert len(table.evict(max_keys=2)) == 3
    assert sent and all(isinstance(each, OnWire) for each in sent)
