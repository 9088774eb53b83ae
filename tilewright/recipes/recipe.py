"""What a recipe supplies: data, model, optimizers, loss and metrics. The rest of a run is the same for all."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, Self

import torch
from torch.nn.parallel import DistributedDataParallel

import tilewright
from tilewright.recipes.settings import Engine

Batch = Sequence[Any]
Forward = Callable[..., Any]


def library_of(engine: Engine) -> Any:
    """The package whose `nn` and `optim` do the work."""
    return torch if engine == Engine.TORCH else tilewright


class Samples(Protocol):
    """The training or the test data, on the run's device."""

    def __len__(self) -> int: ...

    def batch(self, indices: torch.Tensor) -> Batch:
        """`indices` is empty when a batch has fewer samples than there are ranks."""

    def contents(self) -> Iterable[torch.Tensor]:
        """Tensors that determine every batch. A resumed run must have the same."""


class TensorSamples:
    """`Samples` for a dataclass whose fields are tensors with a row for each sample."""

    def __len__(self) -> int:
        return len(self.contents()[0])

    def batch(self, indices: torch.Tensor) -> Batch:
        return [each[indices] for each in self.contents()]

    def contents(self) -> list[torch.Tensor]:
        return list(vars(self).values())

    def to(self, device: torch.device) -> Self:
        return type(self)(*(each.to(device) for each in self.contents()))


class Recipe(ABC):
    """Randomness in a step, such as dropout, must come from torch's default generators, which the loop seeds."""

    train: Samples
    test: Samples
    test_batch_size = 128
    # What the samples are, where the options do not make that plain.
    data_description: str | None = None
    # False for a model that breaks the graph by design, as a hash table does.
    compiles_whole = True
    # For samples that are streamed: an epoch takes them so many at a time, in order, and shuffles only among those.
    shuffle_window: int | None = None

    @abstractmethod
    def model(self) -> torch.nn.Module:
        """A new model on the run's device. Both engines must give it the same keys."""

    @abstractmethod
    def optimizers(self, model: torch.nn.Module) -> list[torch.optim.Optimizer]:
        """New optimizers, with each group at its full learning rate."""

    @abstractmethod
    def loss(self, forward: Forward, batch: Batch) -> torch.Tensor:
        """The sum over the samples. Unlike a mean, it adds up over ranks whose shares differ or are empty."""

    @abstractmethod
    def observe(self, forward: Forward, batch: Batch) -> torch.Tensor:
        """What `metrics` needs to know of a test batch, one row a sample."""

    @abstractmethod
    def metrics(self, observations: torch.Tensor) -> dict[str, float]:
        """From the rows of the whole test set, on the CPU and in no particular order."""

    def replicate(self, model: torch.nn.Module) -> Forward:
        """The model in a wrapper that averages its gradients over the ranks."""
        return DistributedDataParallel(model)

    def lr_factor(self, step: int, steps: int) -> float:
        """The share of the full learning rate at `step`, counted from 0."""
        return 1 - step / steps


class Classifier(Recipe):
    """Trained on cross-entropy and judged by its accuracy. A batch is the model's input, and the labels."""

    def __init__(self, engine: Engine) -> None:
        self._criterion = library_of(engine).nn.CrossEntropyLoss(reduction="sum")

    def loss(self, forward: Forward, batch: Batch) -> torch.Tensor:
        inputs, labels = batch
        return self._criterion(forward(inputs), labels)

    def observe(self, forward: Forward, batch: Batch) -> torch.Tensor:
        inputs, labels = batch
        return forward(inputs).argmax(1) == labels

    def metrics(self, observations: torch.Tensor) -> dict[str, float]:
        return {"accuracy": int(observations.sum()) / len(observations)}
