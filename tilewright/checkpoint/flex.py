"""The public face of the package."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch

from tilewright.checkpoint import background, interrupts
from tilewright.checkpoint.arguments import (
    Device,
    Optimizers,
    Request,
    Rules,
    named_devices,
    optimizer_list,
    stateful_objects,
)
from tilewright.checkpoint.capture import Capture
from tilewright.checkpoint.contents import Contents
from tilewright.checkpoint.errors import CheckpointError, refusal
from tilewright.checkpoint.exporting.export import Export
from tilewright.checkpoint.exporting.original import Original
from tilewright.checkpoint.foreign.hints import Hints, ParamNames
from tilewright.checkpoint.live import LiveModel, Model, devices_of
from tilewright.checkpoint.loading import Load
from tilewright.checkpoint.opening import holds_checkpoint, open_contents
from tilewright.checkpoint.planning.load_plan import plan_load
from tilewright.checkpoint.planning.plan import Plan, Report
from tilewright.checkpoint.ranks import Ranks
from tilewright.checkpoint.rules.patterns import Patterns
from tilewright.checkpoint.selection import Selection
from tilewright.checkpoint.storage.writing import write_checkpoint
from tilewright.checkpoint.tables.folders import check_folder_for_checkpoint
from tilewright.checkpoint.tables.serving import contents_for_serving
from tilewright.checkpoint.tables.tracking import Tracker


class FlexCheckpoint:
    """The checkpoint at `path`, which need not exist yet.

    While a process group is open, every rank of `group` (by default, all) must make each call, and must see the same
    files. With `collective=False` this process acts alone. `weights_key`, `optimizer_key` and `param_names` help to
    read other people's files, and may also be given to `load` and `plan`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        group: Any = None,
        collective: bool = True,
        weights_key: str | None = None,
        optimizer_key: str | None = None,
        param_names: ParamNames | None = None,
    ) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise CheckpointError(f"A checkpoint needs a path, not {path!r}")
        # Absolute, so that a background save is not led astray by a change of the working folder.
        self.path = Path(path).expanduser().absolute()
        self._group, self._collective = group, collective
        self._hints = Hints(weights_key, optimizer_key, param_names)

    def __repr__(self) -> str:
        return f"FlexCheckpoint({str(self.path)!r})"

    def __fspath__(self) -> str:
        return str(self.path)

    def exists(self) -> bool:
        """Whether there is something to load. A damaged checkpoint counts, and a first save cut short does not."""
        return holds_checkpoint(self.path)

    def save(
        self,
        model: Model,
        optimizer: Optimizers = None,
        *,
        state: Mapping[str, Any] | None = None,
        rng: bool = False,
        extra: Any = None,
        only: Patterns = None,
        skip: Patterns = None,
        blocking: bool = True,
        incremental: bool = False,
    ) -> Future[None] | None:
        """Replace the checkpoint, atomically. With `blocking=False`, copy everything first and return a future.

        With `incremental`, hash tables add only what differs from the checkpoint that is there. A folder that holds an
        export for serving is refused.
        """
        ranks = self._ranks(model)
        tracker = Tracker(self.path, incremental, ranks.count)

        def capture() -> tuple[Contents, set[str]]:
            background.wait()
            check_folder_for_checkpoint(self.path)
            live = LiveModel(model)
            capturing = Capture(live, Selection(only, skip), snapshot=not blocking, tracker=tracker)
            contents = capturing.contents(optimizer_list(optimizer), stateful_objects(state), rng, extra)
            return contents, live.rank_local_keys() if ranks.count > 1 else set()

        with interrupts.held():
            contents, may_differ = ranks.agree(capture)
            if blocking:
                write_checkpoint(self.path, contents, ranks, incremental, may_differ, tracker)
                return None
            aside = ranks.aside()
            return background.start(
                self.path, lambda: write_checkpoint(self.path, contents, aside, incremental, may_differ, tracker)
            )

    def load(
        self,
        model: Model,
        optimizer: Optimizers = None,
        *,
        state: Mapping[str, Any] | None = None,
        rules: Rules = None,
        only: Patterns = None,
        skip: Patterns = None,
        reset_state: Patterns = None,
        strict: bool = True,
        cast: bool = False,
        device: Device = None,
        rng: bool | None = None,
        verify: bool = True,
        weights_key: str | None = None,
        optimizer_key: str | None = None,
        param_names: ParamNames | None = None,
    ) -> Report:
        """Load in place, or raise and change nothing.

        `device` gives memory to tensors on `meta`. Saved RNG state is restored unless `rng=False`; `rng=True` insists
        on it. `verify=False` skips the checksums.
        """
        ranks = self._ranks(model, device)

        def prepare() -> Load:
            request = Request(
                model, rules, Selection(only, skip), strict, cast, optimizer, state, reset_state, device, rng
            )
            contents = self._open(Hints(weights_key, optimizer_key, param_names), verify, model)
            if verify and contents.index_faults:
                raise refusal(f"{self.path} was not loaded", contents.index_faults)
            return Load(str(self.path), contents, request, ranks)

        with interrupts.held():
            return ranks.agree(prepare).run()

    def plan(
        self,
        model: Model,
        optimizer: Optimizers = None,
        *,
        state: Mapping[str, Any] | None = None,
        rules: Rules = None,
        only: Patterns = None,
        skip: Patterns = None,
        reset_state: Patterns = None,
        strict: bool = True,
        cast: bool = False,
        device: Device = None,
        rng: bool | None = None,
        weights_key: str | None = None,
        optimizer_key: str | None = None,
        param_names: ParamNames | None = None,
    ) -> Plan:
        """What `load` would do, from headers alone. Mismatches are not raised, but listed in the plan's `problems`.

        One rank may call this alone.
        """
        request = Request(model, rules, Selection(only, skip), strict, cast, optimizer, state, reset_state, device, rng)
        contents = self._open(Hints(weights_key, optimizer_key, param_names), model=model)
        return plan_load(contents, request, self._ranks(model)).weights.plan

    def extra(self) -> Any:
        """What was saved as `extra`, or an empty dict. One rank may call this alone."""
        saved = self._open(Hints()).extra
        return {} if saved is None else saved.read(True)

    def export(
        self,
        model: Model,
        *,
        like: str | os.PathLike[str],
        rules: Rules = None,
        only: Patterns = None,
        skip: Patterns = None,
        strict: bool = True,
        dtype: torch.dtype | None = None,
    ) -> Path:
        """Write `model` in the layout of `like`, which loads into it by `rules`, and return the file.

        A path that ends in `.safetensors` becomes that file. Any other becomes a Hugging Face folder. Floating
        weights take the dtypes that they have in `like`, or else `dtype` if it is given.
        """
        ranks = self._ranks(model)

        def prepare() -> Export:
            background.wait()
            source = like if isinstance(like, FlexCheckpoint) else FlexCheckpoint(like)
            request = Request(model, rules, Selection(only, skip), strict, cast=True)
            return Export(self.path, Original(source.path, source._open(Hints(), model=model)), request, dtype)

        with interrupts.held():
            export = ranks.agree(prepare)
            # A rank that left in the middle of these collectives would leave the others waiting.
            ranks.agree(lambda: export.weights.gather(ranks), interruptible=False)
            # A Ctrl-C that has waited meanwhile strikes here, before anything is written.
            ranks.agree(lambda: None)
            return ranks.gather(lambda: export.write() if ranks.index == 0 else self.path)[0]

    def export_tables(
        self,
        model: torch.nn.Module,
        *,
        dtype: torch.dtype | None = None,
        only: Patterns = None,
        skip: Patterns = None,
        incremental: bool = False,
    ) -> None:
        """Write only the keys and rows of the model's hash tables, for `tw.nn.MappedEmbedding` to serve.

        With `dtype=torch.int8`, each row has a scale of its own. With `incremental`, only what differs from the export
        that is there is added. A folder that holds a checkpoint is refused.
        """
        ranks = self._ranks(model)
        tracker = Tracker(self.path, incremental, ranks.count)

        def capture() -> Contents:
            background.wait()
            return contents_for_serving(LiveModel(model), Selection(only, skip), dtype, tracker)

        with interrupts.held():
            write_checkpoint(self.path, ranks.agree(capture), ranks, incremental, tracker=tracker)

    def _ranks(self, model: Model, device: Device = None) -> Ranks:
        if not self._collective:
            return Ranks()
        return Ranks.of(self._group, itertools.chain(devices_of(model), named_devices(device)))

    def _open(self, hints: Hints, verify: bool = True, model: Model | None = None) -> Contents:
        given = {name: value for name, value in vars(hints).items() if value is not None}
        # A dict of tensors has no table modules, so it takes a table's state dict as separate tensors.
        find_tables = not isinstance(model, Mapping)
        return open_contents(self.path, dataclasses.replace(self._hints, **given), verify, find_tables)
