import pytest
import torch

from tilewright.kernels.tables import directories
from tilewright.ops import hashing
from tilewright.tables.directory import Directory

EDGES = [0, -1, 1, 2**63 - 1, -(2**63), 2**32, -(2**32)]


def filled(keys, slot_count, device):
    slots = torch.zeros(slot_count, 2, dtype=torch.int64, device=device)
    keys = torch.as_tensor(keys, device=device)
    hashing.hash_insert_(slots, keys, values := torch.arange(1, len(keys) + 1, device=device))
    return slots, keys, values


def test_any_int64_is_a_key(device):
    slots, keys, values = filled(EDGES[1:], 16, device)
    assert hashing.hash_find(slots, torch.tensor(EDGES, device=device), -5, None).tolist() == [-5, *values.tolist()]
    slots, keys, values = filled(EDGES, 16, device)
    assert torch.equal(hashing.hash_find(slots, keys, -5, None), values)
    assert hashing.hash_find(slots, keys, -5, -(2**63)).tolist() == [1, 2, 3, 4, 0, 6, 7]


def test_a_full_table_keeps_every_key_and_does_not_hang(device):
    slots, keys, values = filled(torch.arange(1024) << 32, 1024, device)
    assert torch.equal(hashing.hash_find(slots, keys, -1, None), values)
    assert (hashing.hash_find(slots, keys[:40] + 1, -1, None) == -1).all()
    assert torch.equal(hashing.hash_find(hashing.hash_rehash(slots, 4096), keys, -1, None), values)


def test_one_key_too_many_is_an_error():
    with pytest.raises((IndexError, RuntimeError), match="full"):
        filled(torch.arange(17), 16, "cpu")


def test_threads_that_insert_at_once_lose_no_key(device):
    from tilewright.runtime.launch import checked_mode

    with checked_mode(False):
        slots, keys, values = filled(torch.randperm(200_000), 2**18, device)
        usage = torch.zeros(len(keys) + 1, 2, dtype=torch.int64, device=device)
        directory = Directory(keys, usage, slots, keys[:0])
        directories.search([directory], keys[:5].repeat(40_000), [0, 200_000], steps=[3])
        assert torch.equal(hashing.hash_find(slots, keys, -1, None), values)
    assert usage[1:7].tolist() == [[40_000, 3]] * 5 + [[0, 0]]


@pytest.mark.parametrize("slots", [torch.zeros(12, 2).long(), torch.zeros(0, 2).long(), torch.zeros(8, 2)])
def test_malformed_slots_are_refused(slots):
    with pytest.raises(RuntimeError, match="slots"):
        hashing.hash_find(slots, torch.zeros(1).long(), 0, None)
