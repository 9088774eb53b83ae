"""Drop-in PyTorch operators, layers and optimizers, written once in Triton for GPUs and CPUs."""

from tilewright import checkpoint, nn, ops, optim

__version__ = "0.1.0"
__all__ = ["checkpoint", "nn", "ops", "optim"]
