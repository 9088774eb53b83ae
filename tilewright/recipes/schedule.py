"""What happens at each step of a run. It follows from the settings alone, so a run can be taken up anywhere."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator

import torch

from tilewright.recipes.settings import Settings


class Schedule:
    """Steps are counted from 0. Samples are shuffled within each `window` of them, a multiple of the batch size."""

    def __init__(self, settings: Settings, samples: int, device: torch.device, window: int | None = None) -> None:
        self._settings = settings
        self._samples = samples
        self._device = device
        self._window = window or samples
        self._batch_size = min(settings.batch_size, samples)
        self.steps_per_epoch = -(-samples // self._batch_size)
        self.steps = settings.epochs * self.steps_per_epoch

    def batches(self, first_step: int) -> Iterator[tuple[int, torch.Tensor]]:
        """Each step and its samples' indices. They are the same on every rank, engine and device."""
        generator = torch.Generator().manual_seed(self._settings.seed)
        step = 0
        for start in (each for _ in range(self._settings.epochs) for each in range(0, self._samples, self._window)):
            # Drawn for past windows too, which brings the generator to where it was.
            order = start + torch.randperm(min(self._window, self._samples - start), generator=generator)
            next_step = step + -(-len(order) // self._batch_size)
            if next_step > first_step:
                numbered = enumerate(order.to(self._device).split(self._batch_size), step)
                yield from (each for each in numbered if each[0] >= first_step)
            step = next_step

    def batch_of_each_size(self) -> tuple[torch.Tensor, torch.Tensor]:
        """An epoch has two batch sizes: its first and its last."""
        first = torch.arange(self._batch_size, device=self._device)
        return first, first[: self._samples % self._batch_size or self._batch_size]

    def seed_step(self, step: int, rank: int) -> None:
        """Saved generators would not do: they cannot be shared out among another number of ranks."""
        seed = int.from_bytes(hashlib.sha256(f"{self._settings.seed} {step} {rank}".encode()).digest()[:8])
        torch.default_generator.manual_seed(seed)
        if self._device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def saves_after(self, steps_done: int) -> bool:
        interval = self._settings.checkpoint_every or self.steps_per_epoch
        return self._settings.checkpoint is not None and (steps_done % interval == 0 or steps_done == self.steps)
