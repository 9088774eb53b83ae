"""A whole run as one rank sees it: the epochs, the learning rate, the test."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from tilewright.recipes.data import Split, load_dataset
from tilewright.recipes.devices import describe_hardware, make_current, synchronize
from tilewright.recipes.errors import TrainingError
from tilewright.recipes.model import MnistCnn
from tilewright.recipes.ranks import Rank
from tilewright.recipes.settings import Settings
from tilewright.recipes.trainer import Trainer

# Reading a loss stalls a GPU and makes the ranks meet, so losses are read this many at a time.
STEPS_PER_REPORT = 10
TEST_BATCH_SIZE = 128


@dataclass(frozen=True)
class Progress:
    """`loss` is the mean over the steps since the last report."""

    step: int
    steps: int
    epoch: int
    loss: float


@dataclass(frozen=True)
class Result:
    """`losses` has each step's mean over its whole batch. `weight_digests` has a hash of each rank's final weights."""

    accuracy: float
    losses: list[float]
    samples_per_second: float
    seconds: float
    warm_up_seconds: float
    train_samples: int
    test_samples: int
    device: str
    hardware: str
    ranks: int
    weight_digests: list[str]


ProgressListener = Callable[[Progress], None]


def train_rank(settings: Settings, rank: Rank, on_progress: ProgressListener) -> Result:
    device = rank.choose_device(settings.device)
    make_current(device)
    dataset = load_dataset(settings.data)
    train, test = dataset.train.to(device), dataset.test.to(device)
    torch.manual_seed(settings.seed)
    model = MnistCnn(settings.engine, settings.memory_format, dataset.image_size, dataset.classes).to(device)
    with rank.joined(device):
        trainer = Trainer(model, settings, rank.count)
        started = time.perf_counter()
        _warm_up(trainer, train, settings, rank)
        synchronize(device)
        warmed = time.perf_counter()
        losses = _fit(trainer, train, settings, rank, on_progress)
        seconds = time.perf_counter() - warmed
        return Result(
            accuracy=_accuracy(model, test, rank),
            losses=losses,
            samples_per_second=settings.epochs * len(train) / seconds,
            seconds=seconds,
            warm_up_seconds=warmed - started,
            train_samples=len(train),
            test_samples=len(test),
            device=str(device),
            hardware=describe_hardware(device),
            ranks=rank.count,
            weight_digests=rank.gather(trainer.weights_digest()),
        )


def _batches(order: torch.Tensor, batch_size: int) -> tuple[torch.Tensor, ...]:
    return order.split(min(batch_size, len(order)))


def _shuffled_batches(split: Split, settings: Settings) -> Iterator[torch.Tensor]:
    """The same batches on every rank, engine and device."""
    generator = torch.Generator().manual_seed(settings.seed)
    for _ in range(settings.epochs):
        order = torch.randperm(len(split), generator=generator).to(split.labels.device)
        yield from _batches(order, settings.batch_size)


def _warm_up(trainer: Trainer, split: Split, settings: Settings, rank: Rank) -> None:
    """Keeps compilation out of the reported speed. An epoch has two batch sizes: its first and its last."""
    batches = _batches(torch.arange(len(split), device=split.labels.device), settings.batch_size)
    try:
        trainer.warm_up(split.batch(rank.share(batch)) for batch in (batches[0], batches[-1]))
    except RuntimeError as error:
        # torch.compile wraps this error in another, and both classes are private.
        if "InvalidCxxCompiler" not in str(error):
            raise
        raise TrainingError("--compile needs a C++ compiler on a CPU; install g++, or name one in CXX") from None


def _fit(trainer: Trainer, split: Split, settings: Settings, rank: Rank, on_progress: ProgressListener) -> list[float]:
    steps_per_epoch = math.ceil(len(split) / settings.batch_size)
    steps = settings.epochs * steps_per_epoch
    numbered_batches = enumerate(_shuffled_batches(split, settings))
    losses: list[float] = []
    while stretch := list(itertools.islice(numbered_batches, STEPS_PER_REPORT)):
        shares = [
            trainer.step(*split.batch(rank.share(batch)), len(batch), lr=settings.lr * (1 - step / steps))
            for step, batch in stretch
        ]
        totals = rank.sum(torch.stack(shares)).tolist()
        for total, (step, batch) in zip(totals, stretch, strict=True):
            if not math.isfinite(total):
                raise TrainingError(f"the loss became {total} at step {step + 1}; try an --lr below {settings.lr:g}")
            losses.append(total / len(batch))
        epoch = math.ceil(len(losses) / steps_per_epoch)
        on_progress(Progress(len(losses), steps, epoch, sum(losses[-len(stretch) :]) / len(stretch)))
    return losses


@torch.no_grad()
def _accuracy(model: MnistCnn, split: Split, rank: Rank) -> float:
    device = split.labels.device
    correct = torch.zeros(1, dtype=torch.int64, device=device)
    for batch in rank.share(torch.arange(len(split), device=device)).split(TEST_BATCH_SIZE):
        images, labels = split.batch(batch)
        correct += (model(images).argmax(1) == labels).sum()
    return int(rank.sum(correct)) / len(split)
