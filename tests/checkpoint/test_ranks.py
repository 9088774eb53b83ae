"""Which GPU carries the messages between ranks. NCCL and CUDA are mocked."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tilewright.checkpoint import ranks


@pytest.mark.parametrize(
    ("backends", "bound", "current", "devices", "expected"),
    [
        ("cuda:nccl", 2, 0, ["cuda:1"], 2),
        ("cuda:nccl", None, 2, ["cuda:0"], 2),
        ("cuda:nccl", None, 0, ["cpu", "cuda:1"], 1),
        ("cuda:nccl", None, 0, ["cpu"], 0),
        ("cuda:nccl", None, None, ["meta", "cuda"], 3),
        ("cpu:gloo,cuda:nccl", None, 0, ["cuda:1"], None),
    ],
)
def test_objects_travel_by_way_of_the_ranks_own_gpu(monkeypatch, backends, bound, current, devices, expected):
    selected, used = [None], []

    @contextlib.contextmanager
    def device(index):
        selected.append(index)
        yield
        selected.pop()

    def all_gather_object(messages, message, group):
        used.append(selected[-1])
        messages[:] = [message] * len(messages)

    monkeypatch.delenv("LOCAL_RANK", raising=False)
    monkeypatch.setattr(ranks, "has_process_group", lambda: True)
    group = mock.Mock(bound_device_id=None if bound is None else torch.device("cuda", bound))
    with (
        mock.patch.multiple(
            dist,
            get_rank=lambda *_: 7,
            get_world_size=lambda *_: 8,
            get_backend_config=lambda _: backends,
            all_gather_object=all_gather_object,
        ),
        mock.patch.multiple(
            torch.cuda,
            device=device,
            is_initialized=lambda: current is not None,
            current_device=lambda: current,
            device_count=lambda: 4,
        ),
    ):
        assert ranks.Ranks.of(group, map(torch.device, devices)).gather(lambda: "hello") == ["hello"] * 8
    assert (used, selected) == ([expected], [None])
