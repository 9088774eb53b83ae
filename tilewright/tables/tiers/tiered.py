"""A store that keeps a bounded number of rows on its device, and the others in a cold tier."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.tables.admission import Admission
from tilewright.tables.directory import UNKNOWN_ROW
from tilewright.tables.journal import Step, outside_inference_mode
from tilewright.tables.listing import Tier, forms_of
from tilewright.tables.moves import ascending_distinct, copy_rows, put_rows, zero_rows
from tilewright.tables.protection import unprotected
from tilewright.tables.store import Store
from tilewright.tables.tiers.cold import ColdTier
from tilewright.tables.tiers.holds import Holds
from tilewright.tables.tiers.residency import rows_to_demote
from tilewright.tables.tiers.spill import Spill


@dataclass(frozen=True)
class _PackedTier:
    """A cold tier on its way into a copy of the table, which gets files of its own."""

    keys: Tensor
    usage: Tensor
    places: Tensor
    tensors: Mapping[str, Tensor]

    def __deepcopy__(self, memo: dict[int, Any]) -> _PackedTier:
        return self

    def unpacked(self, spill: Spill) -> ColdTier:
        return ColdTier.copy_of(spill, self.keys.cpu(), self.usage.cpu(), self.places.cpu(), self.tensors)


class TieredStore(Store):
    """`rows`, `moments` and `directory` are the hot tier. The cold one has the same tensors, of the same dtypes.

    A move between them changes nothing that a user can see, so each is a change of its own.
    """

    __slots__ = ("_cold", "_cold_loans", "_holds", "hot_keys", "spill")
    _cold: ColdTier
    _cold_loans: list[tuple[int, weakref.ref[Tensor]]]

    def __init__(
        self,
        weight: Tensor,
        seed: int,
        new_admission: Callable[[torch.device], Admission],
        hot_keys: int,
        spill: Spill,
        capacity: int,
    ) -> None:
        """`capacity` is that of the whole table."""
        super().__init__(weight, seed, new_admission)
        self.hot_keys, self.spill, self._holds = hot_keys, spill, Holds()
        cold_capacity = capacity if capacity > hot_keys and not self.rows.is_meta else 0
        self.own(ColdTier.empty(spill, forms_of({"weight": self.rows}), cold_capacity))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_process": os.getpid()})
        self.own(outside_inference_mode(state["_cold"].unpacked, self.spill))
        if self.rows.is_cpu and self.rows.is_shared():
            outside_inference_mode(self._copy_tensors)
            with unprotected():
                self.weight.data = self.rows

    def make_resident(self, keys: Tensor, padding_key: int | None, admits: bool) -> None:
        """Brings the known keys to the hot tier. If the lookup `admits`, leaves a free row for each of the others."""
        outside_inference_mode(self._make_resident, keys, padding_key, admits)

    def hold(self, keys: Tensor, result: Tensor) -> None:
        """Keeps the rows of `keys` in place until the backward pass of `result`, or until its graph is dropped."""
        if result.grad_fn is not None:
            self._holds.add(keys, result)

    def key_count(self) -> int:
        return len(self.directory) + self._cold.length

    def tiers(self, *, lent: bool = False) -> list[Tier]:
        cold = self._cold_tier().tier
        if lent:
            cold = cold._replace(tensors={name: _alias(tensor) for name, tensor in cold.tensors.items()})
            loans = [(threading.get_ident(), weakref.ref(each)) for each in cold.tensors.values()]
            self._cold_loans = [loan for loan in self._cold_loans if loan[1]() is not None] + loans
        return [*super().tiers(lent=lent), cold]

    def scratch(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self.spill.column(shape, dtype).tensor

    def insert(self, keys: Tensor, values: Tensor, aside: bool) -> None:
        """Keys stay in their tiers, and new ones start cold."""
        places = self.directory.find(keys)
        hot, others = (places != UNKNOWN_ROW).nonzero().view(-1), (places == UNKNOWN_ROW).nonzero().view(-1)
        self._refuse_shared_rows()
        self.take_back_loans()
        cold_keys = keys[others].cpu()
        cold, rows, new = self._writable_cold_tier().with_rows_for(cold_keys)
        (cold, new_places), values = cold.with_places_for(len(new)), values.contiguous()
        usage = new.new_tensor([0, self.steps]).repeat(len(new), 1)
        zeros = {name: cold.tensors[name].new_zeros(1, each.shape[1]) for name, each in self.moments.items()}
        cold.write(new_places, zeros, torch.zeros_like(new))
        cold.write(new_places, {"weight": values}, others.cpu()[new])
        known = torch.ones_like(rows, dtype=torch.bool).index_fill_(0, new, False)

        def insert() -> None:
            copy_rows(values, hot, self.rows, places[hot])
            cold.overwrite("weight", rows[known], values, others.cpu()[known])
            cold.directory.link(cold_keys[new], rows[new])
            cold.settle(rows[new], new_places, usage)
            self._cold = cold
            self.admission.discard(keys)
            self.changes.note(keys)

        self.journal.commit(insert)

    def remove(self, rows: Sequence[Tensor], aside: bool) -> None:
        cold = self._cold_tier().without(rows[1])
        removal = self._removal(rows[0], aside=False)
        note = partial(self.changes.note, cold.directory.keys[rows[1]])
        self.journal.commit(removal, note, partial(cold.retire, rows[1]), partial(self._assign, _cold=cold))

    def moments_for_step(self, names: Sequence[str]) -> list[Tensor]:
        forms = self.forms(names)
        if forms != forms_of(self._cold.tensors):
            cold, moments = self._cold_tier().reformed(forms), self._moments_named(names)
            self.journal.commit(partial(self._assign, moments=moments, _cold=cold))
        return super().moments_for_step(names)

    def clear_moments(self) -> None:
        cold = self._cold_tier().reformed(self.forms(()))
        self.journal.commit(super().clear_moments, partial(self._assign, _cold=cold))

    def own(self, cold: ColdTier) -> None:
        """Installs a tier whose memory nobody else has."""
        self._cold, self._cold_loans = cold, []

    def _following(self, rows: Tensor) -> list[Step]:
        if rows.is_meta or self.rows.is_meta:
            moments = self.moments if rows.is_meta else {}
            return [partial(self.own, ColdTier.empty(self.spill, forms_of({"weight": rows, **moments})))]
        try:
            cold = self._cold_tier().reformed(forms_of({"weight": rows, **self.moments}))
        except BaseException:
            # Torch has cast the weight already, and the two tiers must not differ.
            with unprotected():
                self.weight.data = self.rows
                if (grad := self.weight.grad) is not None:
                    self.weight.grad = grad.to(self.rows)
            raise
        return [partial(self._assign, _cold=cold)]

    def _pickled(self) -> dict[str, Any]:
        tensors, state = self.tiers(lent=True)[1].tensors, super()._pickled()
        # A spawned process would share the memory of the hot rows, which change hands all the time.
        hot = {"rows": self.rows.clone(), "moments": {name: each.clone() for name, each in self.moments.items()}}
        cold = _PackedTier(*self._cold.in_use(), tensors)
        return state | hot | {"hot_keys": self.hot_keys, "spill": self.spill, "_holds": self._holds, "_cold": cold}

    def _make_resident(self, keys: Tensor, padding_key: int | None, admits: bool) -> None:
        self._refuse_shared_rows()
        rows = self.directory.find(keys, padding_key).view(-1)
        missing = keys.reshape(-1).index_select(0, (rows == UNKNOWN_ROW).nonzero().view(-1)).cpu()
        if not len(missing):
            return
        missing, cold = ascending_distinct(missing), self._cold_tier()
        cold_rows = ascending_distinct(cold.directory.find(missing))
        cold_rows = cold_rows[int(cold_rows[0] == UNKNOWN_ROW) :]
        known = cold.directory.keys.index_select(0, cold_rows)
        self._make_room(len(missing if admits else known), rows)
        if len(known):
            # Making room may have copied the cold tier, which renumbers it.
            self._promote(known, cold_rows if self._cold.guard is cold.guard else self._cold.directory.find(known))

    def _make_room(self, count: int, batch_rows: Tensor) -> None:
        if (capacity := min(self.directory.capacity_for(count), self.hot_keys)) > self.directory.capacity:
            self.journal.commit(partial(self.install, *self._draft(self.directory.grown(capacity), copy=False)))
        if count > len(self.directory.free):
            held = self._holds.rows(self.directory, self.weight.grad)
            self._demote(rows_to_demote(self.directory, self.steps, count, batch_rows, held))

    def _demote(self, rows: Tensor) -> None:
        self.take_back_loans()
        keys, usage = (each.index_select(0, rows).cpu() for each in (self.directory.keys, self.directory.usage))
        cold, cold_rows, new = self._writable_cold_tier().with_rows_for(keys)
        (cold, places), directory = cold.with_places_for(len(keys)), self.directory.without(rows)
        cold.write(places, {"weight": self.rows, **self.moments}, rows)

        def demote() -> None:
            cold.directory.link(keys[new], cold_rows[new])
            cold.settle(cold_rows, places, usage)
            for moment in self.moments.values():
                zero_rows(moment, rows)
            self.directory, self._cold = directory, cold

        self.journal.commit(demote)

    def _promote(self, keys: Tensor, cold_rows: Tensor) -> None:
        cold, device = replace(self._cold, length=self._cold.length - len(keys)), self.rows.device
        keys, usage = keys.to(device), cold.directory.usage.index_select(0, cold_rows).to(device)
        (directory, rows), places = self.directory.reserve(len(keys)), cold.places.index_select(0, cold_rows)

        def promote() -> None:
            for name, target in {"weight": self.rows, **self.moments}.items():
                copy_rows(cold.columns[name].tensor, places, target, rows)
            put_rows(directory.usage, rows, usage)
            directory.link(keys, rows)
            cold.retire(cold_rows)
            self.directory, self._cold = directory, cold

        self.journal.commit(promote)

    def _cold_tier(self) -> ColdTier:
        """A forked process first takes files of its own."""
        if (guard := self._cold.guard).is_inherited:
            guard.check_unwritten()
            copy = outside_inference_mode(self._cold.copied)
            guard.check_unwritten()
            self.journal.commit(partial(self.own, copy))
        return self._cold

    def _writable_cold_tier(self) -> ColdTier:
        cold = self._cold_tier()
        if any(thread != threading.get_ident() and loan() is not None for thread, loan in self._cold_loans):
            self.journal.commit(partial(self.own, cold.copied()))
        return self._cold


def _alias(tensor: Tensor) -> Tensor:
    """With a storage of its own: to hand a tensor to another process, torch replaces the memory of its storage."""
    return torch.from_numpy(tensor.view(torch.uint8).numpy()).view(tensor.dtype)
