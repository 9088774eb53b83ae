"""Labelled interactions, from a file or generated, and their split."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import torch

from tilewright.recipes.errors import DataError
from tilewright.recipes.recipe import TensorSamples
from tilewright.recipes.recsys.reading import Ratings, key_of, read_ratings
from tilewright.recipes.recsys.settings import RecsysSettings

DEFAULT_THRESHOLD = 4.0
_TEST_SHARE = 0.2
_GENERATED_USERS, _GENERATED_ITEMS, _GENERATED_CLICKS, _TASTES = 1000, 2000, 100_000, 4


@dataclass(frozen=True)
class Interactions(TensorSamples):
    users: torch.Tensor
    items: torch.Tensor
    labels: torch.Tensor


def load_split(settings: RecsysSettings, device: torch.device) -> tuple[Interactions, Interactions, str]:
    """The training and the test set, and what they are in words."""
    if settings.data is None:
        source, ratings = "generated, not real", generate_clicks()
    else:
        source = str(settings.data)
        ratings = read_ratings(Path(os.path.expanduser(source)), settings.column_names(), settings.decimal)
    labels, meaning = _labels_of(ratings, settings.threshold, source)
    # Not the generator that orders the batches, which has the same seed.
    generator = torch.Generator().manual_seed(key_of(f"split {settings.seed}"))
    order = torch.randperm(len(labels), generator=generator)
    test, train = order.tensor_split([round(_TEST_SHARE * len(labels))])
    if len(labels[test].unique()) < 2:
        raise DataError(
            f"{source}: AUC needs a positive and a negative among the test samples, and there are {len(test)} of one "
            f"kind; {int(labels.sum())} of all {len(labels)} samples are positive"
        )
    whole = Interactions(ratings.users, ratings.items, labels)
    first, second = (Interactions(*whole.batch(part)).to(device) for part in (train, test))
    counts = f"{len(whole.users.unique()):,} users, {len(whole.items.unique()):,} items"
    return first, second, "; ".join([f"{source}: {counts}, {labels.mean():.1%} {meaning}", *ratings.remarks])


def generate_clicks() -> Ratings:
    """Always the same. A click follows from hidden tastes and biases, and a few items are shown far more often."""
    generator = torch.Generator().manual_seed(0)
    sizes = {"user": _GENERATED_USERS, "item": _GENERATED_ITEMS}
    users = torch.randint(_GENERATED_USERS, (_GENERATED_CLICKS,), generator=generator)
    items = (torch.rand(_GENERATED_CLICKS, generator=generator) ** 3 * _GENERATED_ITEMS).long()
    of_users, of_items = (torch.randn(size, _TASTES + 1, generator=generator) for size in sizes.values())
    logits = (of_users[users, 1:] * of_items[items, 1:]).sum(1) + 0.7 * (of_users[users, 0] + of_items[items, 0])
    clicks = torch.rand(_GENERATED_CLICKS, generator=generator) < logits.sigmoid()
    keys = [torch.tensor([key_of(f"{kind} {each}") for each in range(size)]) for kind, size in sizes.items()]
    return Ratings(keys[0][users], keys[1][items], clicks.double())


def _labels_of(ratings: Ratings, threshold: float | None, source: str) -> tuple[torch.Tensor, str]:
    values = ratings.values
    if threshold is None and ((values == 0) | (values == 1)).all():
        labels, meaning = values == 1, "clicked"
    else:
        threshold = DEFAULT_THRESHOLD if threshold is None else threshold
        labels, meaning = values >= threshold, f"rated at least {threshold:g}"
    if labels.all() or not labels.any():
        low, high = float(values.min()), float(values.max())
        remedy = "the file needs both kinds" if low == high else "choose a --threshold between them"
        raise DataError(
            f"{source}: {'every' if labels.any() else 'no'} sample is {meaning}, so there is nothing to learn; "
            f"the values run from {low:g} to {high:g}, and {'; '.join([remedy, *ratings.remarks])}"
        )
    return labels.float(), meaning
