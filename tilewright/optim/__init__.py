"""Fused optimizers, with the arguments, results and state dicts of their twins in `torch.optim`."""

from tilewright.optim.adam import Adam, AdamW
from tilewright.optim.sgd import SGD

__all__ = ["SGD", "Adam", "AdamW"]
