"""Reads all that a store holds as a state, and replaces all of it by one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from tilewright.tables.directory import COUNT, LAST_USED, Directory, filled
from tilewright.tables.journal import outside_inference_mode
from tilewright.tables.listing import Listing, Slab
from tilewright.tables.store import Store
from tilewright.tables.tiers.cold import ColdTier
from tilewright.tables.tiers.tiered import TieredStore

State = Mapping[str, Tensor]


def state_of(store: Store, only: Collection[str] | None = None) -> dict[str, Tensor]:
    """A copy, with keys ascending. The weight and the moments may be limited to `only` some."""
    listing = Listing.of(store.tiers())

    def read(names: Iterable[str]) -> dict[str, Tensor]:
        return {name: listing.read(name) for name in names if only is None or name in only}

    usage = {"counts": listing.usage[:, COUNT].clone(), "last_used": listing.usage[:, LAST_USED].clone()}
    return {"keys": listing.keys, **read(["weight"]), **usage, **read(store.moments), **facts_of(store)}


def facts_of(store: Store) -> dict[str, Tensor]:
    """The part of the state that is not about keys with a row."""
    scalars = {"seed": torch.tensor(store.seed, device="cpu"), "steps": torch.tensor(store.steps, device="cpu")}
    return scalars | store.admission.state()


def prepare_restore(
    store: Store, state: State, moments: Sequence[str], slabs: Iterable[Slab]
) -> Callable[[bool], None]:
    """Changes nothing. Returns the change, which takes `aside`. The weight and the `moments` come from `slabs`."""
    if isinstance(store, TieredStore):
        cold = outside_inference_mode(_cold_tier, store, state, moments, slabs)
        return lambda _: _restore_cold(store, state, moments, cold)
    return partial(_restore, store, state, moments, slabs)


def _restore(store: Store, state: State, moments: Sequence[str], slabs: Iterable[Slab], aside: bool) -> None:
    """Into the present memory, if the rows fit and not `aside`."""
    device, capacity = store.rows.device, max(len(state["keys"]), store.directory.capacity)
    directory = Directory.of_keys(state["keys"].to(device), _usage(state), capacity)
    reusable = {} if aside or store.is_lent() else {"weight": store.rows, **store.moments}
    targets = {}
    for name, (width, dtype) in store.forms(moments).items():
        shape = (len(directory.keys), width)
        fits = name in reusable and (reusable[name].shape, reusable[name].dtype) == (shape, dtype)
        targets[name] = reusable[name] if fits else filled(shape, 0, dtype, device)
    store.journal.commit(
        store.drop_gradients,
        *(target.zero_ for name, target in targets.items() if target is reusable.get(name)),
        *(partial(slab.write, targets, directory) for slab in slabs),
        partial(store.install, targets["weight"], {name: targets[name] for name in moments}, directory),
        store.restoring_facts(state),
    )


def _cold_tier(store: TieredStore, state: State, moments: Sequence[str], slabs: Iterable[Slab]) -> ColdTier:
    cold = ColdTier.of_keys(store.spill, store.forms(moments), state["keys"].cpu(), _usage(state))
    for slab in slabs:
        slab.write(cold.tensors, cold.directory)
    return cold


def _restore_cold(store: TieredStore, state: State, moments: Sequence[str], cold: ColdTier) -> None:
    """All keys start cold."""
    rows, device = len(store.rows), store.rows.device
    hot = {name: filled((rows, width), 0, dtype, device) for name, (width, dtype) in store.forms(moments).items()}
    store.journal.commit(
        store.drop_gradients,
        partial(store.install, hot.pop("weight"), hot, Directory.empty(store.directory.capacity, device)),
        store.restoring_facts(state),
        partial(store.own, cold),
    )


def _usage(state: State) -> Tensor:
    return torch.stack([state["counts"], state["last_used"]], 1)
