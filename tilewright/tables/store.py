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
from tilewright.tables.directory import COUNT, LAST_USED, RESERVED_ROWS, UNKNOWN_ROW, Directory, filled, lengthened
from tilewright.tables.journal import Journal, outside_inference_mode
from tilewright.tables.protection import plain_alias, protect_weight, unprotected
from tilewright.tables.replay import RecentLookups
from tilewright.tables.state import BLOOM, WAITING

T = TypeVar("T")


class Slab(NamedTuple):
    """Some rows of the weight or a moment. `read` gives keys and their rows, as often as it is called."""

    name: str
    read: Callable[[], tuple[Tensor, Tensor]]

    @classmethod
    def of(cls, name: str, state: Mapping[str, Tensor]) -> Slab:
        return cls(name, lambda: (state["keys"], state[name]))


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
        *("journal", "recent", "seed", "steps", "removals", "has_new_gradient", "weight", "rows", "directory"),
        *("moments", "admission", "optimizers", "_new_admission", "_process", "_loans", "__weakref__"),
    )

    def __init__(self, weight: Tensor, seed: int, new_admission: Callable[[torch.device], Admission]) -> None:
        self.journal, self.recent = Journal(), RecentLookups()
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
            rows, moments = self.lend()
            copies = {name: getattr(self, name).copied_to(rows.device) for name in ("directory", "admission")}
            own = {"optimizers": [], "_loans": [], "_process": os.getpid()}
            if (process := get_spawning_popen()) is not None:
                # A process that is being spawned opens the memory of the copies later, so they must last.
                weakref.finalize(process, copies.clear)
            fields = {name: getattr(self, name) for name in self.__slots__ if name != "__weakref__"}
            return fields | copies | own | {"rows": rows, "moments": moments}

        return self.change(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._assign(**state)
        if self.rows.is_inference():
            outside_inference_mode(self._copy_tensors)
        self.weight.data = self.rows
        protect_weight(self.weight, weakref.ref(self))

    def change(self, work: Callable[..., T], *arguments: Any) -> T:
        return self.journal.run(outside_inference_mode, work, *arguments)

    def follow(self, weight: Tensor) -> None:
        """Takes over a weight that torch has cast, moved or given memory."""
        rows, directory, admission, moments = plain_alias(weight), self.directory, self.admission, self.moments
        if self.rows.is_meta and not rows.is_meta:
            directory, admission = Directory.empty(directory.capacity, rows.device), self._new_admission(rows.device)
            moments = {}
            rows.zero_()
        elif rows.device != self.rows.device:
            directory, admission = directory.copied_to(rows.device), admission.copied_to(rows.device)
            moments = {name: tensor.to(rows.device) for name, tensor in moments.items()}
            self.recent.clear()
        self.journal.commit(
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

    def insert(self, keys: Tensor, values: Tensor, aside: bool) -> None:
        """Sets the rows of distinct keys, whether or not they have any."""
        places = self.directory.find(keys)
        is_new = places == UNKNOWN_ROW
        new_keys = keys[is_new]
        directory = self.directory.copied_to(keys.device) if aside and len(new_keys) else self.directory
        overwrites = len(new_keys) < len(keys)
        draft, new_places = self.with_room(len(new_keys), directory, copy=overwrites and (aside or self._is_lent()))
        places[is_new] = new_places

        def insert() -> None:
            draft.rows.index_copy_(0, places, values)
            draft.directory.enter(new_keys, new_places, 0, self.steps)
            self.install(*draft)
            self.admission.discard(keys)

        self.journal.commit(insert)

    def remove(self, rows: Tensor, aside: bool) -> None:
        draft = self._draft(self.directory.without(rows), copy=aside or self._is_lent())

        def remove() -> None:
            self.drop_gradients()
            for tensor in (draft.rows, *draft.moments.values()):
                tensor.index_fill_(0, rows, 0)
            self.install(*draft)

        self.journal.commit(remove)

    def drop_gradients(self) -> None:
        """Row numbers are about to change hands. Even a gradient that was applied could be accumulated into."""
        self.removals += 1
        self.weight.grad = None
        self.recent.clear()

    def has_pending_gradient(self) -> bool:
        grad = self.weight.grad
        return self.has_new_gradient and grad is not None and (not grad.is_sparse or grad._nnz() > 0)

    def take_back_loans(self) -> None:
        """Before a step writes to the rows."""
        if self._is_lent():
            self.journal.commit(partial(self.install, *self._draft(self.directory, copy=True)))

    def moments_for_step(self, names: Sequence[str]) -> list[Tensor]:
        """An optimizer's state, in the place of any other kind. It is zero for a new key."""
        self.take_back_loans()
        dtype, shape, device = accumulator_dtype(self.rows.dtype), self.rows.shape, self.rows.device
        self.moments = {
            name: self.moments[name].to(dtype)
            if name in self.moments
            else filled(state_shape(name, shape), 0, dtype, device)
            for name in names
        }
        return list(self.moments.values())

    def clear_moments(self) -> None:
        self.moments = {}

    def end_step(self, skipped: bool) -> None:
        """Keys do not age in a step that a loss scaler skipped."""
        self.steps += not skipped
        self.has_new_gradient = False
        self.recent.clear()

    def state(self, only: str | None = None) -> dict[str, Tensor]:
        """A copy of everything, with keys ascending. With `only`, other large tensors may be left out."""
        rows, usage = self.directory.rows_by_key(), self.directory.usage
        by_row = {"keys": self.directory.keys, "weight": self.rows, "counts": usage[:, COUNT]}
        by_row |= {"last_used": usage[:, LAST_USED], **self.moments}
        scalars = {"seed": torch.tensor(self.seed, device="cpu"), "steps": torch.tensor(self.steps, device="cpu")}
        by_key = {name: tensor[rows] for name, tensor in by_row.items() if only in (None, name)}
        return by_key | scalars | self.admission.state()

    def restore(self, state: Mapping[str, Tensor], moments: Sequence[str], slabs: Iterable[Slab], aside: bool) -> None:
        """Replaces everything. The rows come from `slabs`, into the present memory if they fit and not `aside`."""
        device, count = self.rows.device, len(state["keys"])
        directory, places = Directory.empty(max(count, self.directory.capacity), device).reserve(count)
        directory.enter(state["keys"].to(device), places, state["counts"].to(device), state["last_used"].to(device))
        admission = self._new_admission(device)
        admission.restore({name: state[name].to(device) for name in (*WAITING, *BLOOM) if name in state})
        reusable = {} if aside or self._is_lent() else {"weight": self.rows, **self.moments}
        targets = {}
        for name in ("weight", *moments):
            dtype = self.rows.dtype if name == "weight" else accumulator_dtype(self.rows.dtype)
            shape = state_shape(name, (len(directory.keys), self.rows.shape[1]))
            fits = name in reusable and (reusable[name].shape, reusable[name].dtype) == (shape, dtype)
            targets[name] = reusable[name] if fits else filled(shape, 0, dtype, device)

        def write(slab: Slab) -> None:
            target, (keys, values) = targets[slab.name], slab.read()
            first = int(directory.find((keys := keys.to(device))[:1]).sum())
            # The keys got their rows in order, and a slab is mostly a run of them.
            if first >= RESERVED_ROWS and torch.equal(directory.keys[first : RESERVED_ROWS + count][: len(keys)], keys):
                target[first : first + len(keys)] = values
            else:
                target.index_copy_(0, directory.find(keys), values.to(device, target.dtype))

        facts = {"seed": int(state["seed"]), "steps": int(state["steps"]), "has_new_gradient": False}
        self.journal.commit(
            self.drop_gradients,
            *(target.zero_ for name, target in targets.items() if target is reusable.get(name)),
            *(partial(write, slab) for slab in slabs),
            partial(self.install, targets["weight"], {name: targets[name] for name in moments}, directory),
            partial(self._assign, **facts, admission=admission, optimizers=[]),
        )

    def _assign(self, **fields: Any) -> None:
        for name, value in fields.items():
            setattr(self, name, value)

    def _copy_tensors(self) -> None:
        device = self.rows.device
        self.rows, self.moments, self.directory = self._draft(self.directory.copied_to(device), copy=True)
        self.admission = self.admission.copied_to(device)

    def _is_lent(self) -> bool:
        lent = (loan() for thread, loan in self._loans if thread != threading.get_ident())
        own = (self.rows, *self.moments.values())
        return any(each is not None and each.data_ptr() == tensor.data_ptr() for each in lent for tensor in own)

    def with_room(self, count: int, directory: Directory, *, copy: bool) -> tuple[Draft, Tensor]:
        """A draft in which rows are reserved for new keys, and the numbers of those rows."""
        if self._process != os.getpid() and count and self.rows.is_cpu and self.rows.is_shared():
            raise RuntimeError(
                "This HashEmbedding shares its rows with other processes, which would give them to other keys. Make "
                "the table in this process or deep-copy it, and train on several with tw.nn.data_parallel"
            )
        directory, places = directory.grown(directory.capacity_for(count)).reserve(count)
        return self._draft(directory, copy=copy), places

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
