"""A whole run of any recipe, as one rank sees it: the steps, the checkpoints, the test."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator

import torch

from tilewright.recipes.catalogue import RECIPES
from tilewright.recipes.checkpoints import RunCheckpoint, digest_of
from tilewright.recipes.devices import describe_hardware, make_current, synchronize
from tilewright.recipes.errors import TrainingError
from tilewright.recipes.events import Listener, Loaded, Progress, Result, Resumed
from tilewright.recipes.precision import in_dtype
from tilewright.recipes.ranks import Rank
from tilewright.recipes.recipe import Batch, Recipe
from tilewright.recipes.schedule import Schedule
from tilewright.recipes.settings import Dtype, Settings
from tilewright.recipes.trainer import Trainer
from tilewright.tables.sharded.collectives import gather_rows
from tilewright.tables.table import tables_by_weight

# Reading a loss stalls a GPU and makes the ranks meet, so losses are read this many at a time.
STEPS_PER_REPORT = 10


def train_rank(settings: Settings, rank: Rank, listener: Listener) -> Result:
    device = rank.choose_device(settings.device)
    make_current(device)
    try:
        recipe = RECIPES[settings.recipe_name](settings, device)
        if settings.data and recipe.data_description:
            listener(Loaded(recipe.data_description))
        with rank.joined(device):
            return _Run(settings, recipe, rank, device, listener).complete()
    except (MemoryError, RuntimeError) as error:
        # Torch's allocator for the CPU has no error class of its own.
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
            raise
        advice = "try a smaller model or data set, a smaller --batch-size, or --accumulate"
        raise TrainingError(f"out of memory; {advice}. {error}".rstrip()) from None


class _Run:
    def __init__(
        self, settings: Settings, recipe: Recipe, rank: Rank, device: torch.device, listener: Listener
    ) -> None:
        self._settings = settings
        self._recipe = recipe
        self._rank = rank
        self._device = device
        self._listener = listener
        self._schedule = Schedule(settings, len(recipe.train), device, recipe.shuffle_window)
        self._checkpoint = RunCheckpoint(settings.checkpoint, settings, recipe.train) if settings.checkpoint else None
        torch.manual_seed(settings.seed)
        self._model = recipe.model()
        self._forward = in_dtype(self._model, settings, device)
        self._scaler = torch.amp.GradScaler(device.type, enabled=settings.dtype == Dtype.FLOAT16)
        self._losses: list[float] = []
        self._samples_trained = 0
        self._seconds = self._warm_up_seconds = self._checkpoint_seconds = 0.0

    def complete(self) -> Result:
        checkpoint, steps = self._checkpoint, self._schedule.steps
        saved_steps = checkpoint.saved_steps if checkpoint else 0
        trains = saved_steps < steps and not self._settings.eval_only
        if checkpoint and trains:
            checkpoint.check_writable()
        if self._settings.resume:
            self._listener(Resumed(saved_steps, steps))
        trainer = self._warm_trainer() if trains else None
        if checkpoint and saved_steps:
            self._losses = checkpoint.load(self._model, trainer)
        loaded_steps = len(self._losses)
        if trainer:
            self._fit(trainer)
        return Result(
            metrics=self._test(),
            losses=self._losses,
            samples_per_second=self._samples_trained / self._seconds if self._samples_trained else None,
            seconds=self._seconds,
            warm_up_seconds=self._warm_up_seconds,
            train_samples=len(self._recipe.train),
            test_samples=len(self._recipe.test),
            device=str(self._device),
            hardware=describe_hardware(self._device),
            ranks=self._rank.count,
            weight_digests=self._rank.gather(digest_of(self._weights())),
            loaded_steps=loaded_steps,
            checkpoint_seconds=self._checkpoint_seconds,
            data_description=self._recipe.data_description,
        )

    def _weights(self) -> Iterator[torch.Tensor]:
        """A table's are its keys and their rows. Its storage depends on the order in which it met them."""
        tables = tables_by_weight()
        for parameter in self._model.parameters():
            if (table := tables.get(id(parameter))) is None:
                yield parameter
                continue
            keys, rows = table.export()
            if table.shard_group is not None:
                (keys, rows), _ = gather_rows([keys, rows], table.shard_group)
            order = keys.argsort()
            yield from (keys[order], rows[order])

    def _warm_trainer(self) -> Trainer:
        """Keeps compilation out of the reported speed."""
        trainer = Trainer(
            self._recipe, self._forward, compiled=self._settings.compile, ranks=self._rank.count, scaler=self._scaler
        )
        started = time.perf_counter()
        try:
            trainer.warm_up(map(self._parts_of, self._schedule.batch_of_each_size()))
        except RuntimeError as error:
            # torch.compile wraps this error in another, and both classes are private.
            if "InvalidCxxCompiler" not in str(error):
                raise
            raise TrainingError("--compile needs a C++ compiler on a CPU; install g++, or name one in CXX") from None
        synchronize(self._device)
        self._warm_up_seconds = time.perf_counter() - started
        return trainer

    def _parts_of(self, batch: torch.Tensor) -> list[Batch]:
        """Every rank gets as many, some of them perhaps empty, in case the model's forward is collective."""
        parts = batch.tensor_split(min(self._settings.accumulate, len(batch)))
        return [self._recipe.train.batch(self._rank.share(part)) for part in parts]

    def _fit(self, trainer: Trainer) -> None:
        recipe, schedule, rank = self._recipe, self._schedule, self._rank
        started = time.perf_counter()
        unread: list[tuple[torch.Tensor, int]] = []
        for step, batch in schedule.batches(first_step=len(self._losses)):
            schedule.seed_step(step, rank.index)
            loss = trainer.step(self._parts_of(batch), len(batch), recipe.lr_factor(step, schedule.steps))
            unread.append((loss, len(batch)))
            self._samples_trained += len(batch)
            done = step + 1
            if done % STEPS_PER_REPORT == 0 or done == schedule.steps or schedule.saves_after(done):
                # In this order, a run whose loss has diverged is never saved, and a step that is reported is safe.
                mean_loss = self._read_losses(unread)
                unread.clear()
                if schedule.saves_after(done):
                    self._save(trainer)
                self._listener(Progress(done, schedule.steps, step // schedule.steps_per_epoch + 1, mean_loss))
        self._seconds = time.perf_counter() - started - self._checkpoint_seconds

    def _read_losses(self, unread: list[tuple[torch.Tensor, int]]) -> float:
        """Takes each step's summed loss on this rank and the size of its batch. Returns the mean over the steps."""
        shares, sizes = zip(*unread, strict=True)
        for total, size in zip(self._rank.sum(torch.stack(shares)).tolist(), sizes, strict=True):
            if not math.isfinite(total):
                step, lr = len(self._losses) + 1, self._settings.lr
                raise TrainingError(f"the loss became {total} at step {step}; try an --lr below {lr:g}")
            self._losses.append(total / size)
        return sum(self._losses[-len(unread) :]) / len(unread)

    def _save(self, trainer: Trainer) -> None:
        assert self._checkpoint is not None
        started = time.perf_counter()
        self._checkpoint.save(self._model, trainer, self._losses)
        self._checkpoint_seconds += time.perf_counter() - started

    @torch.no_grad()
    def _test(self) -> dict[str, float]:
        recipe, rank = self._recipe, self._rank
        self._forward.eval()
        # Every rank makes as many calls as the others, in case the model's forward is collective.
        batches = torch.arange(len(recipe.test), device=self._device).split(recipe.test_batch_size * rank.count)
        observed = [recipe.observe(self._forward, recipe.test.batch(rank.share(batch))) for batch in batches]
        return recipe.metrics(torch.cat(rank.gather(torch.cat(observed).cpu())))
