"""Moves rows between ranks. They travel as bytes, so one message carries several tensors of any dtypes."""

from __future__ import annotations

import json
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tilewright.common.tensors import flat_bytes

_devices: weakref.WeakKeyDictionary[Any, torch.device] = weakref.WeakKeyDictionary()


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def prefer_device(group: Any, device: torch.device) -> None:
    """This rank's GPU, for tensors that `group` cannot send from where they are. It need not be the current one."""
    _devices[group] = device


def sending_device(group: Any, device: torch.device) -> torch.device:
    """Where a tensor on `device` must be for `group` to send it. NCCL, for one, sends nothing from a CPU."""
    kinds = [each.partition(":")[0] for each in dist.get_backend_config(group).split(",")]
    if device.type in kinds:
        return device
    if "cpu" in kinds:
        return torch.device("cpu")
    if known := _devices.get(group) or group.bound_device_id:
        return known
    if kinds[0] == "cuda" and not torch.cuda.is_initialized():
        # The current GPU would be the first on every rank, and NCCL refuses to share one.
        prefer_device(
            group, torch.device("cuda", dist.get_node_local_rank(dist.get_rank()) % torch.cuda.device_count())
        )
        return _devices[group]
    return torch.device(kinds[0])


def largest_of_ranks(tensor: Tensor, group: Any) -> Tensor:
    """Element by element."""
    sent = tensor.to(sending_device(group, tensor.device), copy=True)
    dist.all_reduce(sent, dist.ReduceOp.MAX, group)
    return sent.to(tensor.device)


def copy_from_first_rank(tensor: Tensor, group: Any) -> None:
    sent = tensor.detach().to(sending_device(group, tensor.device))
    dist.broadcast(sent, dist.get_global_rank(group, 0), group=group)
    tensor.detach().copy_(sent)


def gather_json(value: Any, group: Any, device: torch.device) -> list[Any]:
    """Each rank's value. Torch's `all_gather_object` would use the current GPU, which a program need not have set."""
    text = torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8, device=sending_device(group, device))
    (texts,), lengths = gather_rows([text], group)
    return [json.loads(bytes(each.tolist())) for each in texts.split(lengths)]


def swap_numbers(numbers: Sequence[Any], group: Any, device: torch.device) -> list[Any]:
    """Each rank gets its entry of `numbers`, an integer or a list of them. Returns the entry from each rank."""
    sent = torch.tensor(numbers, dtype=torch.int64, device=sending_device(group, device))
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    return received.tolist()


def swap_rows(tensors: Sequence[Tensor], sent: list[int], expected: list[int], group: Any) -> list[Tensor]:
    """Rank r gets the next `sent[r]` rows of each tensor. What arrives is in the order of the ranks."""
    widths = [math.prod(each.shape[1:]) * each.element_size() for each in tensors]
    parts = [flat_bytes(each).view(len(each), width) for each, width in zip(tensors, widths, strict=True)]
    message = torch.cat(parts, 1).to(sending_device(group, tensors[0].device))
    received = message.new_empty(sum(expected), sum(widths))
    dist.all_to_all_single(received, message, expected, sent, group=group)
    results = [each.new_empty(len(received), *each.shape[1:]) for each in tensors]
    for result, part in zip(results, received.split(widths, 1), strict=True):
        flat_bytes(result).view(part.shape).copy_(part)
    return results


class Part(NamedTuple):
    """Of a message. Rank r gets the next `sent[r]` elements of the flat `values`, and sends `expected[r]`."""

    values: Tensor
    sent: Sequence[int]
    expected: Sequence[int]


def swap_parts(parts: Sequence[Part], group: Any) -> list[Tensor]:
    """One message. What arrives of each part is in the order of the ranks."""
    device = parts[0].values.device
    sent = [[count * part.values.itemsize for count in part.sent] for part in parts]
    expected = [[count * part.values.itemsize for count in part.expected] for part in parts]
    pieces = [flat_bytes(part.values).split_with_sizes(sizes) for part, sizes in zip(parts, sent, strict=True)]
    message = torch.cat([piece for of_rank in zip(*pieces, strict=True) for piece in of_rank])
    message = message.to(sending_device(group, device))
    received = message.new_empty(sum(map(sum, expected)))
    expected_bytes, sent_bytes = ([sum(of_rank) for of_rank in zip(*sizes, strict=True)] for sizes in (expected, sent))
    dist.all_to_all_single(received, message, expected_bytes, sent_bytes, group=group)
    arrived = received.split_with_sizes([size for of_rank in zip(*expected, strict=True) for size in of_rank])
    results = [part.values.new_empty(sum(part.expected)) for part in parts]
    for number, result in enumerate(results):
        flat_bytes(result).copy_(torch.cat(arrived[number :: len(parts)]))
    return results


def start_swap(part: Part, group: Any) -> Callable[[], Tensor]:
    """Returns at once, with a function that waits for what arrives."""
    values, size = part.values, part.values.itemsize
    message = flat_bytes(values).to(sending_device(group, values.device))
    received = message.new_empty(sum(part.expected) * size)
    expected, sent = ([count * size for count in counts] for counts in (part.expected, part.sent))
    work: Any = dist.all_to_all_single(received, message, expected, sent, group=group, async_op=True)

    def wait() -> Tensor:
        work.wait()
        return received.to(values.device).view(values.dtype) if len(received) else values[:0]

    return wait


def gather_rows(tensors: Sequence[Tensor], group: Any) -> tuple[list[Tensor], list[int]]:
    """The rows of all ranks, and how many came from each."""
    ranks = dist.get_world_size(group)
    sent = [len(tensors[0])] * ranks
    expected = swap_numbers(sent, group, tensors[0].device)
    return swap_rows([torch.cat([each] * ranks) for each in tensors], sent, expected, group), expected
