"""The bytes of a file, cut into sequences."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import torch

from tilewright.recipes.errors import DataError
from tilewright.recipes.transformer.generated import generated_text

_TEST_SHARE = 0.1


@dataclass(frozen=True)
class Sequences:
    """A row of `text` is uint8, and has one byte more than the context."""

    text: torch.Tensor

    def __len__(self) -> int:
        return len(self.text)

    def batch(self, indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Bytes, and the byte after each."""
        rows = self.text[indices].long()
        return rows[:, :-1].contiguous(), rows[:, 1:].contiguous()

    def contents(self) -> tuple[torch.Tensor]:
        return (self.text.contiguous(),)


def load_split(path: Path | None, context: int, device: torch.device) -> tuple[Sequences, Sequences, str]:
    """Sequences to train on, those from the end of the text to test on, and the data in words."""
    text, source = (generated_text(), "generated stories") if path is None else (_read(path), str(path))
    if len(text) <= 2 * context:
        raise DataError(
            f"the text is too short: {len(text):,} bytes in {source}, and a sequence to train on and one to test on "
            f"take {2 * context + 1:,}; give more text or a smaller --context"
        )
    rows = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(device).unfold(0, context + 1, context)
    held_out = max(1, int(len(rows) * _TEST_SHARE))
    description = f"{source}: {len(text):,} bytes"
    if path is not None and (unused := (len(text) - 1) % context):
        description += f"; left out at the end, as too few for a sequence: {unused:,}"
    return Sequences(rows[:-held_out]), Sequences(rows[-held_out:]), description


def _read(path: Path) -> bytes:
    try:
        text = Path(os.path.expanduser(path)).read_bytes()
    except IsADirectoryError:
        raise DataError(f"{path} is a folder; name a text file in it") from None
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror or error}") from None
    if not text:
        raise DataError(f"{path} is empty")
    return text
