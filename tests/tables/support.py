"""Small tables, and what it means for one to be whole."""

import torch

import tilewright as tw
from tilewright.tables.directory import RESERVED_ROWS

SEED = 3


def new_table(**options):
    return tw.nn.HashEmbedding(4, **{"capacity": 4, "seed": SEED} | options)


def first_rows(keys):
    with torch.no_grad():
        return new_table(capacity=keys.numel())(keys)


def step(table, optimizer, keys):
    optimizer.zero_grad()
    table(keys).sum().backward()
    optimizer.step()


def assert_whole(table):
    keys, rows = table.export()
    store, directory = table.store, table.directory
    assert len(table) == len(keys) == len(keys.unique()) == int(directory.slots[:, 1].count_nonzero())
    assert torch.equal(store.rows[directory.find(keys)], rows)
    assert rows.any(1).all() and not store.rows[:RESERVED_ROWS].any()
    assert sorted([*directory.free.tolist(), *directory.rows_in_use().tolist()]) == [
        *range(RESERVED_ROWS, len(store.rows))
    ]
    assert (table.weight.data_ptr(), table.weight.shape) == (store.rows.data_ptr(), store.rows.shape)
    for moment in store.moments.values():
        assert moment.shape == store.rows.shape and not moment[directory.free].any()
    state = table.state_dict()
    assert not torch.isin(state.get("waiting_keys", keys[:0]), keys).any()
    new_table(min_count=table.min_count).load_state_dict(state)
