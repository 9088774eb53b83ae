"""A `TableCollection` of every kind of table, and the `ModuleDict` that it must equal."""

import torch

import tilewright as tw
from tilewright.tables.protection import plain_alias


class Looped(torch.nn.ModuleDict):
    def forward(self, features):
        return {name: self[name](*(each if isinstance(each, tuple) else [each])) for name, each in features.items()}


def mixed_tables(plain=True, **options):
    def hashed(kind, width, **own):
        return kind(width, capacity=8, seed=width, **own, **options)

    shared, filtered = hashed(tw.nn.HashEmbedding, 8), hashed(tw.nn.HashEmbedding, 6, min_count=2)
    tables = {
        "shared": shared,
        "narrow": hashed(tw.nn.HashEmbedding, 1, padding_key=3),
        "filtered": filtered,
        "wide": hashed(tw.nn.HashEmbedding, 70),
        "bloom": hashed(tw.nn.HashEmbedding, 5, min_count=2, admission="bloom", bloom_size=97),
        "weighted": hashed(tw.nn.HashEmbeddingBag, 7, mode="sum", min_count=2),
        "mean": hashed(tw.nn.HashEmbeddingBag, 9, padding_key=2, include_last_offset=True),
        "max": hashed(tw.nn.HashEmbeddingBag, 4, mode="max"),
        "square": hashed(tw.nn.HashEmbeddingBag, 3, mode="sum"),
        "shared again": shared,
        "filtered again": filtered,
    }
    if plain:
        tables["plain"] = tw.nn.Embedding(40, 8, padding_idx=1, sparse=True)
        tables["plain bag"] = tw.nn.EmbeddingBag(40, 20, sparse=True)
    return tables


def twins(make, device="cpu", dtype=torch.float32):
    models = []
    for kind in (tw.nn.TableCollection, Looped):
        torch.manual_seed(1)
        models.append(kind(make()).to(device, dtype))
    return models


def batch_for(tables, seed, device="cpu", dtype=torch.float32, first_id=0):
    """Ids of several shapes and dtypes. The names `square` and `weighted` get 2-D bags and weights."""
    generator, batch = torch.Generator().manual_seed(seed), {}
    for number, (name, table) in enumerate(tables.items()):
        ids = torch.randint(
            first_id, first_id + 40, (24, 2), generator=generator, dtype=torch.int32 if number % 3 else torch.int64
        ).to(device)
        if not hasattr(table, "mode") or name == "square":
            batch[name] = ids if number % 2 or name == "square" else ids[:, 0]
            continue
        # With `include_last_offset`, the last ids are in no bag.
        offsets = torch.tensor([0, 3, 3, 10, 21], device=device, dtype=ids.dtype)
        weights = torch.rand(24, generator=generator).to(device, dtype) if name == "weighted" else None
        batch[name] = (ids[:, 1], offsets, weights)
    return batch


def train_step(model, optimizers, batch, clips=False):
    model.zero_grad()
    found = model(batch)
    trained = [each for each in found.values() if each.requires_grad]
    torch.autograd.backward(trained, [each.detach().cos() for each in trained])
    if clips:
        tw.optim.clip_grad_norm_(model.parameters(), 1.0)
    for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
        optimizer.step()
    return found


def assert_same_tables(model, other, rtol=0, atol=0):
    states = [{name: plain_alias(tensor) for name, tensor in each.state_dict().items()} for each in (model, other)]
    assert list(states[0]) == list(states[1])
    torch.testing.assert_close(*states, rtol=rtol, atol=atol)
