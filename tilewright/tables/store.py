"""All that a table holds, and each way in which it changes."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from tilewright.common.state_names import state_shape
from tilewright.kernels.tiling.sizes import accumulator_dtype
from tilewright.runtime.torch_private import zero_all
from tilewright.tables.admission import Admission
from tilewright.tables.changes import ChangeLog
from tilewright.tables.directory import RESERVED_ROWS, UNKNOWN_ROW, Directory, filled, lengthened
from tilewright.tables.journal import Journal, Step, outside_inference_mode
from tilewright.tables.listing import RowForm, Tier, forms_of
from tilewright.tables.protection import plain_alias, protect_weight, unprotected
from tilewright.tables.replay import RecentLookups
from tilewright.tables.state import BLOOM, WAITING

T = TypeVar("T")


class Draft(NamedTuple):
    """What a change writes to and then installs: the store's own tensors, or copies that no reader has yet."""

    rows: Tensor
    moments: dict[str, Tensor]
    directory: Directory


class Store:
    """Call its methods within `change`, or within `journal.run` if they make no tensor that it keeps.

    `rows` is the memory of `weight`, without its protection. Growth replaces it, so an old one stays readable.
    `removals` counts the times that keys lost their rows. A change that is made `aside` writes to nothing that a
    running lookup may read.
    """

    # With no `__dict__`, code that saves and puts back the attributes of a model cannot undo half of a change.
    __slots__ = (
        *("journal", "recent", "changes", "seed", "steps", "removals", "has_new_gradient", "weight", "rows"),
        *("directory", "moments", "admission", "optimizers", "_new_admission", "_process", "_loans", "__weakref__"),
    )

    def __init__(self, weight: Tensor, seed: int, new_admission: Callable[[torch.device], Admission]) -> None:
        self.journal, self.recent, self.changes = Journal(), RecentLookups(), ChangeLog()
        self.seed, self.steps, self.removals = seed, 0, 0
        self.has_new_gradient = False
        self.weight, self.rows = weight, plain_alias(weight)
        self.directory = Directory.empty(len(weight) - RESERVED_ROWS, weight.device)
        self.moments: dict[str, Tensor] = {}
        self.admission, self._new_admission = new_admission(weight.device), new_admission
        # The optimizers that have used the moments, the latest last.
        self.optimizers: list[weakref.ref[torch.optim.Optimizer]] = []
        self._process = os.getpid()
        self._loans: list[tuple[int, weakref.ref[Tensor]]] = []
        protect_weight(weight, weakref.ref(self))

    def __getstate__(self) -> dict[str, Any]:
        """Pickling reads the tensors later, while other threads may go on."""

        def state() -> dict[str, Any]:
            fields = self._pickled()
            if (process := get_spawning_popen()) is not None:
                # A process that is being spawned opens the memory of the copies later, so they must last.
                weakref.finalize(process, dict(fields).clear)
            return fields

        return self.change(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._assign(**state, changes=ChangeLog())
        if self.rows.is_inference():
            outside_inference_mode(self._copy_tensors)
        self.weight.data = self.rows
        protect_weight(self.weight, weakref.ref(self))

    def change(self, work: Callable[..., T], *arguments: Any) -> T:
        return self.journal.run(outside_inference_mode, work, *arguments)

    def follow(self, weight: Tensor) -> None:
        """Takes over a weight that torch has cast, moved or given memory."""
        rows, directory, admission, moments = plain_alias(weight), self.directory, self.admission, self.moments
        is_same = (rows.data_ptr(), rows.dtype) == (self.rows.data_ptr(), self.rows.dtype)
        if self.rows.is_meta and not rows.is_meta:
            directory, admission = Directory.empty(directory.capacity, rows.device), self._new_admission(rows.device)
            moments = {}
            rows.zero_()
        elif rows.device != self.rows.device:
            directory, admission = directory.copied_to(rows.device), admission.copied_to(rows.device)
            moments = {name: tensor.to(rows.device) for name, tensor in moments.items()}
            self.recent.clear()
        self.journal.commit(
            *([] if is_same else [self.changes.forget]),
            *self._following(rows),
            partial(protect_weight, weight, weakref.ref(self)),
            partial(self._assign, weight=weight, admission=admission),
            partial(self.install, rows, moments, directory),
            partial(clear_reserved_rows, [self]),
        )

    def write_weight(self, write: Callable[[], T]) -> T:
        """Runs a write of torch's, such as a step of SGD."""

        def write_and_follow() -> T:
            result = write()
            if self.weight.data_ptr() != self.rows.data_ptr():
                self.follow(self.weight)
            return result

        return self.change(write_and_follow)

    def lend(self) -> tuple[Tensor, dict[str, Tensor]]:
        """The rows and the moments, not copied. Other threads leave the keys' rows in them alone while they exist."""
        rows, moments = self.rows.detach(), {name: tensor.detach() for name, tensor in self.moments.items()}
        loans = [(threading.get_ident(), weakref.ref(each)) for each in (rows, *moments.values())]
        self._loans = [loan for loan in self._loans if loan[1]() is not None] + loans
        return rows, moments

    def key_count(self) -> int:
        return len(self.directory)

    def tiers(self, *, lent: bool = False) -> list[Tier]:
        """Where the keys are. Unless they are `lent`, the rows hold only within this `run`."""
        rows, moments = self.lend() if lent else (self.rows, self.moments)
        return [Tier(self.directory, {"weight": rows, **moments})]

    def scratch(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Memory on the CPU for as much as a copy of the table. It needs no `run`."""
        return torch.empty(shape, dtype=dtype, device="cpu")

    def insert(self, keys: Tensor, values: Tensor, aside: bool) -> None:
        """Sets the rows of distinct keys, whether or not they have any."""
        places = self.directory.find(keys)
        is_new = places == UNKNOWN_ROW
        new_keys = keys[is_new]
        directory = self.directory.copied_to(keys.device) if aside and len(new_keys) else self.directory
        overwrites = len(new_keys) < len(keys)
        draft, new_places = self.with_room(len(new_keys), directory, copy=overwrites and (aside or self.is_lent()))
        places[is_new] = new_places

        def insert() -> None:
            draft.rows.index_copy_(0, places, values)
            draft.directory.enter(new_keys, new_places, 0, self.steps)
            self.install(*draft)
            self.admission.discard(keys)
            self.changes.note(keys)

        self.journal.commit(insert)

    def remove(self, rows: Sequence[Tensor], aside: bool) -> None:
        """Takes their keys from some rows of each tier."""
        self.journal.commit(self._removal(rows[0], aside))

    def drop_gradients(self) -> None:
        """Row numbers are about to change hands. Even a gradient that was applied could be accumulated into."""
        self.removals += 1
        with unprotected():
            self.weight.grad = None
        self.recent.clear()

    def has_pending_gradient(self) -> bool:
        grad = self.weight.grad
        return self.has_new_gradient and grad is not None and (not grad.is_sparse or grad._nnz() > 0)

    def take_back_loans(self) -> None:
        """Before a step writes to the rows."""
        if self._loans and self.is_lent():
            self.journal.commit(partial(self.install, *self._draft(self.directory, copy=True)))

    def moments_for_step(self, names: Sequence[str]) -> list[Tensor]:
        """An optimizer's state, in the place of any other kind. It is zero for a new key."""
        self.take_back_loans()
        moments, dtype = [self.moments.get(name) for name in names], accumulator_dtype(self.rows.dtype)
        if len(names) != len(self.moments) or any(each is None or each.dtype != dtype for each in moments):
            self.moments = self._moments_named(names)
        return [self.moments[name] for name in names]

    def clear_moments(self) -> None:
        if self.moments:
            self.changes.forget()
        self.moments = {}

    def end_step(self, skipped: bool) -> None:
        """Keys do not age in a step that a loss scaler skipped."""
        self.steps += not skipped
        self.has_new_gradient = False
        self.recent.clear()

    def forms(self, moments: Iterable[str]) -> dict[str, RowForm]:
        """Of the weight, and of these moments as a step needs them."""
        dtype, shape = accumulator_dtype(self.rows.dtype), self.rows.shape
        return forms_of({"weight": self.rows}) | {name: RowForm(state_shape(name, shape)[1], dtype) for name in moments}

    def restoring_facts(self, state: Mapping[str, Tensor]) -> Step:
        """The step of a load that replaces all but the keys with a row."""
        admission = self._new_admission(device := self.rows.device)
        admission.restore({name: state[name].to(device) for name in (*WAITING, *BLOOM) if name in state})
        facts = {"seed": int(state["seed"]), "steps": int(state["steps"]), "has_new_gradient": False}
        return partial(self._assign, **facts, admission=admission, optimizers=[], changes=ChangeLog())

    def _removal(self, rows: Tensor, aside: bool) -> Step:
        draft = self._draft(self.directory.without(rows), copy=aside or self.is_lent())

        def remove() -> None:
            self.drop_gradients()
            self.changes.note(draft.directory.keys[rows])
            for tensor in (draft.rows, *draft.moments.values()):
                tensor.index_fill_(0, rows, 0)
            self.install(*draft)

        return remove

    def _moments_named(self, names: Sequence[str]) -> dict[str, Tensor]:
        dtype, shape, device = accumulator_dtype(self.rows.dtype), self.rows.shape, self.rows.device
        moments = {
            name: self.moments[name].to(dtype)
            if name in self.moments
            else filled(state_shape(name, shape), 0, dtype, device)
            for name in names
        }
        if self.changes.marks and [*map(id, moments.values())] != [*map(id, self.moments.values())]:
            self.changes.forget()
        return moments

    def _following(self, rows: Tensor) -> list[Step]:
        """What else must change when `rows` become the weight."""
        return []

    def _pickled(self) -> dict[str, Any]:
        rows, moments = self.lend()
        fields = {name: getattr(self, name) for name in Store.__slots__ if name not in ("changes", "__weakref__")}
        copies = {name: getattr(self, name).copied_to(rows.device) for name in ("directory", "admission")}
        own = {"optimizers": [], "_loans": [], "_process": os.getpid()}
        return fields | copies | own | {"rows": rows, "moments": moments}

    def _assign(self, **fields: Any) -> None:
        for name, value in fields.items():
            setattr(self, name, value)

    def _copy_tensors(self) -> None:
        device = self.rows.device
        self.rows, self.moments, self.directory = self._draft(self.directory.copied_to(device), copy=True)
        self.admission = self.admission.copied_to(device)

    def is_lent(self) -> bool:
        lent = (loan() for thread, loan in self._loans if thread != threading.get_ident())
        own = (self.rows, *self.moments.values())
        return any(each is not None and each.data_ptr() == tensor.data_ptr() for each in lent for tensor in own)

    def with_room(self, count: int, directory: Directory, *, copy: bool) -> tuple[Draft, Tensor]:
        """A draft in which rows are reserved for new keys, and the numbers of those rows."""
        if count:
            self._refuse_shared_rows()
        directory, places = directory.grown(directory.capacity_for(count)).reserve(count)
        return self._draft(directory, copy=copy), places

    def _refuse_shared_rows(self) -> None:
        if self._process != os.getpid() and self.rows.is_cpu and self.rows.is_shared():
            raise RuntimeError(
                "This HashEmbedding shares its rows with other processes, which would give them to other keys. Make "
                "the table in this process or deep-copy it, and train on several with tw.nn.data_parallel"
            )

    def _draft(self, directory: Directory, *, copy: bool) -> Draft:
        """All is allocated before anything is replaced, so running out of memory loses nothing."""
        count = directory.keys.shape[0]
        if count == self.rows.shape[0] and not copy:
            return Draft(self.rows, self.moments, directory)
        moments = {name: lengthened(tensor, count) for name, tensor in self.moments.items()}
        return Draft(lengthened(self.rows, count), moments, directory)

    def install(self, rows: Tensor, moments: dict[str, Tensor], directory: Directory) -> None:
        # Freeing a tensor lets other threads run, and a compiled lookup must not get one of each.
        replaced = self.rows, self.moments, self.directory
        if rows is not self.rows:
            with unprotected():
                self.weight.data = rows
            fit_gradient(self.weight.grad, rows)
        self.rows, self.moments, self.directory = rows, moments, directory
        del replaced


def clear_reserved_rows(stores: Iterable[Store]) -> None:
    """A dense gradient, the mark of another rank's overflow, or `to_empty` may have filled them."""
    zero_all([store.rows[:RESERVED_ROWS] for store in stores])


def fit_gradient(grad: Tensor | None, rows: Tensor) -> None:
    """Lengthens a gradient from before the table grew. In place, so that a `zero_grad` meanwhile is not undone."""
    if grad is not None and grad.shape != rows.shape:
        if grad.is_sparse:
            grad.sparse_resize_(rows.shape, 1, 1)
        else:
            grad.data = lengthened(grad, len(rows))
