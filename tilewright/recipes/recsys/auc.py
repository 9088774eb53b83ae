"""The area under the ROC curve."""

from __future__ import annotations

import torch


def auc(scores: torch.Tensor, labels: torch.Tensor) -> float:
    """The chance that a positive outscores a negative, with a tie counted as half. Both kinds must be there."""
    distinct, which = scores.unique(return_inverse=True)
    is_positive = labels.bool()
    positives, negatives = (which[each].bincount(minlength=len(distinct)) for each in (is_positive, ~is_positive))
    twice_the_wins = (positives * (2 * negatives.cumsum(0) - negatives)).sum()
    return int(twice_the_wins) / (2 * int(positives.sum()) * int(negatives.sum()))
