"""Fused optimizers, with the arguments, results and state dicts of their twins in `torch.optim`."""

from tilewright.optim.adam import Adam, AdamW
from tilewright.optim.averaging import update_average
from tilewright.optim.clipping import clip_grad_norm_
from tilewright.optim.sgd import SGD
from tilewright.optim.sparse_adagrad import SparseAdagrad, SparseFtrl
from tilewright.optim.sparse_adam import SparseAdam, SparseAdamAsync

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "SparseAdagrad",
    "SparseAdam",
    "SparseAdamAsync",
    "SparseFtrl",
    "clip_grad_norm_",
    "update_average",
]
