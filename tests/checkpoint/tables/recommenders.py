"""Small models with hash tables, and their training."""

import torch
from torch import nn

import tilewright as tw

EXTREMES = torch.tensor([-(2**63), -1, 0, 2**63 - 1])


class Recommender(nn.Module):
    def __init__(self, name="users", kind=tw.nn.HashEmbedding, dim=4, dtype=None, **options):
        super().__init__()
        self.name = name
        self.add_module(name, kind(dim, dtype=dtype, **{"capacity": 4} | options))
        self.head = nn.Linear(dim, 1, dtype=dtype)

    @property
    def table(self):
        return self._modules[self.name]

    def forward(self, keys):
        return self.head(self.table(keys))


def batch(step, size=24):
    keys = torch.randint(40 + 4 * step, (size,), generator=torch.Generator().manual_seed(step)) * 7919 - 100_000
    return torch.cat([keys, EXTREMES])


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        (model(batch(step)) - 1).square().mean().backward()
        optimizer.step()


def fresh(start=0, **options):
    torch.manual_seed(start)
    model = Recommender(**options)
    return model, tw.optim.SparseAdam(model.parameters(), lr=0.1 + start)


def trained(start=0, **options):
    model, optimizer = fresh(start, **options)
    train(model, optimizer, range(start, start + 3))
    return model, optimizer


def without_moments(state):
    return {key: value for key, value in state.items() if "exp_avg" not in key}
