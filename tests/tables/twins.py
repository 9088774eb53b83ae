"""A tiered table beside an untiered one, which it must equal in every bit."""

import torch

import tilewright as tw
from tests.checkpoint.support import assert_identical
from tilewright.tables.directory import RESERVED_ROWS

HOT_KEYS, WIDTH = 64, 5


def new_table(spill_to=None, kind=tw.nn.HashEmbedding, **options):
    tiering = {} if spill_to is None else {"hot_keys": HOT_KEYS, "spill_to": spill_to}
    return kind(WIDTH, **{"capacity": 4, "seed": 3} | tiering | options)


def twins(spill_to, **options):
    return new_table(spill_to, **options), new_table(**options)


def batch(number, size=24):
    """Skewed towards a few keys, out of about 400 of both signs."""
    shares = torch.rand(size, generator=torch.Generator().manual_seed(number))
    return (400 * shares**2).long() * 7919 - 100_000


def loss_of(result):
    return (result.float() - torch.linspace(-1, 1, result.numel()).view_as(result)).square().sum()


def train(table, optimizer, numbers):
    for number in numbers:
        optimizer.zero_grad()
        loss_of(table(batch(number).view(-1, 3))).backward()
        optimizer.step()


def trained(spill_to=None, steps=20, **options):
    table = new_table(spill_to, **options)
    train(table, optimizer := tw.optim.SparseAdam(table.parameters(), lr=0.1), range(steps))
    return table, optimizer


def assert_same(tiered, plain):
    assert_identical(tiered.state(), plain.state())
    store = tiered.store
    assert len(tiered) == len(plain) and len(tiered.weight) <= RESERVED_ROWS + tiered.hot_keys
    assert (tiered.weight.data_ptr(), tiered.weight.shape) == (store.rows.data_ptr(), store.rows.shape)
    assert not any(moment[store.directory.free].any() for moment in store.moments.values())
    cold = store._cold
    assert sorted(cold.in_use()[2].tolist()) == (~cold.is_vacant).nonzero().view(-1).tolist()[RESERVED_ROWS:]
    for directory, *_ in store.tiers():
        rows = directory.rows_in_use()
        assert torch.equal(directory.find(directory.keys[rows]), rows) and not torch.isin(rows, directory.free).any()
        assert len(directory) == int(directory.slots[:, 1].count_nonzero())
