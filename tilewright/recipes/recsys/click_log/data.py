"""A log's training and test samples, of which only a window is in memory."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch

from tilewright.recipes.errors import DataError
from tilewright.recipes.recipe import Batch
from tilewright.recipes.recsys.click_log.layout import find_layout
from tilewright.recipes.recsys.click_log.lines import Line, row_lines
from tilewright.recipes.recsys.click_log.parsing import Clicks, Parser
from tilewright.recipes.recsys.click_log.preview import Preview
from tilewright.recipes.recsys.click_log.settings import ClickLogSettings
from tilewright.recipes.table import SkippedLines, naming_file, open_table

# So many rows are parsed at a time. Their fields then stay in the processor's cache.
_CHUNK_ROWS = 4096
_ROWS_FOR_A_TEST_ROW, _MOST_TEST_ROWS = 10, 1_000_000


class ClickLog:
    """Making one reads the whole file once, so that a bad line stops a run before it trains."""

    def __init__(self, settings: ClickLogSettings) -> None:
        self.path = Path(os.path.expanduser(str(settings.data)))
        if self.path.is_fifo() or self.path.is_char_device():
            raise DataError(f"{self.path}: a click log is read several times, so it cannot come from a pipe")
        skipped, digest = SkippedLines(), hashlib.sha256()
        self.rows = self.clicks = 0
        with open_table(self.path) as table:
            self.layout = find_layout(Preview(table), settings)
        self._parser = Parser(self.layout)
        for chunk in self.parsed(row_lines(self.path, self.layout.preview, skipped)):
            self.rows += len(chunk)
            self.clicks += int(np.count_nonzero(chunk.labels.numpy()))
            for each in chunk.contents():
                digest.update(each.numpy().tobytes())
        self.digest = torch.tensor(list(digest.digest()))
        summary = f"{settings.data}: a click log of {self.rows:,} rows, {self.clicks / self.rows:.1%} clicked"
        self.description = "; ".join([summary, str(self.layout), *skipped.remarks()])

    def lines(self) -> Iterator[Line]:
        return row_lines(self.path, self.layout.preview, SkippedLines())

    def parsed(self, lines: Iterator[Line]) -> Iterator[Clicks]:
        with naming_file(self.path):
            while chunk := list(itertools.islice(lines, _CHUNK_ROWS)):
                yield self._parser.parse(chunk)


class StreamedSamples:
    """The `held_out` rows of a log, or the others. A batch must lie within one `window` of these samples.

    Windows are cheap to take in order. Going back reads the file from its start.
    """

    def __init__(self, log: ClickLog, held_out: np.ndarray, is_test: bool, window: int, device: torch.device) -> None:
        self._log, self._held_out, self._is_test, self._window, self._device = log, held_out, is_test, window, device
        self._buffer, self._buffer_start = Clicks.empty(0, log.layout).to(device), 0
        self._unread = self._lines()

    def __len__(self) -> int:
        return len(self._held_out) if self._is_test else self._log.rows - len(self._held_out)

    def batch(self, indices: torch.Tensor) -> Batch:
        if len(indices) and not 0 <= (index := int(indices[0])) - self._buffer_start < len(self._buffer):
            self._load_window(index - index % self._window)
        return self._buffer.batch(indices - self._buffer_start)

    def contents(self) -> Iterable[torch.Tensor]:
        return [self._log.digest]

    def chunks(self) -> Iterator[Clicks]:
        """All samples in order, on the CPU."""
        return self._log.parsed(self._lines())

    def distinct_keys(self) -> list[torch.Tensor]:
        """For each categorical column."""
        found: list[list[torch.Tensor]] = [[] for _ in self._log.layout.categorical]
        for chunk in self.chunks():
            for parts, keys in zip(found, chunk.keys.unbind(1), strict=True):
                parts.append(keys.unique())
                # Merging only once the new keys match the old in number keeps both time and memory in proportion.
                if sum(map(len, parts)) >= 2 * len(parts[0]):
                    parts[:] = [torch.cat(parts).unique()]
        return [torch.cat(parts).unique() for parts in found]

    def _lines(self) -> Iterator[Line]:
        def is_wanted(start: int) -> list[bool]:
            stop = min(start + _CHUNK_ROWS, self._log.rows)
            first, last = self._held_out.searchsorted([start, stop])
            return (np.isin(np.arange(start, stop), self._held_out[first:last]) == self._is_test).tolist()

        choices = itertools.chain.from_iterable(map(is_wanted, range(0, self._log.rows, _CHUNK_ROWS)))
        return itertools.compress(self._log.lines(), choices)

    def _load_window(self, start: int) -> None:
        position = self._buffer_start + len(self._buffer)
        if start < position:
            self._unread, position = self._lines(), 0
        rows, filled = min(self._window, len(self) - start), 0
        # Frees the old window before the new one is filled.
        self._buffer = Clicks.empty(rows, self._log.layout)
        for chunk in self._log.parsed(itertools.islice(self._unread, start - position, start - position + rows)):
            for whole, part in zip(self._buffer.contents(), chunk.contents(), strict=True):
                whole[filled : filled + len(chunk)] = part
            filled += len(chunk)
        if filled < rows:
            raise DataError(f"{self._log.path}: it has become shorter since the run began")
        self._buffer, self._buffer_start = self._buffer.to(self._device), start


def split(log: ClickLog, settings: ClickLogSettings, device: torch.device) -> tuple[StreamedSamples, StreamedSamples]:
    """The training and the test set. The test has a random row from each stretch of the file, and is one window."""
    stretch = max(_ROWS_FOR_A_TEST_ROW, -(-log.rows // _MOST_TEST_ROWS))
    count = log.rows // stretch
    held_out = np.arange(count) * stretch + np.random.default_rng(settings.seed).integers(stretch, size=count)
    test = StreamedSamples(log, held_out, True, count, device)
    if not _has_both_labels(test):
        raise DataError(
            f"{log.path}: AUC needs a row with a click and one without among the {count:,} test rows; "
            f"{log.clicks:,} of all {log.rows:,} rows have a click in {log.layout.preview.title(log.layout.label)}"
        )
    return StreamedSamples(log, held_out, False, settings.shuffle_window(), device), test


def _has_both_labels(samples: StreamedSamples) -> bool:
    seen: set[float] = set()
    for chunk in samples.chunks():
        seen.update(chunk.labels.tolist())
        if len(seen) == 2:
            return True
    return False
