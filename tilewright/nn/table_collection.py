"""Many embedding tables, looked up together."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tilewright.nn.features import Call, as_call, can_share, is_fetched_together, is_sharded
from tilewright.nn.hash_embedding import HashLookup
from tilewright.runtime.torch_private import disable_dynamo
from tilewright.tables.gradients import Claim
from tilewright.tables.journal import run_together
from tilewright.tables.lookup import locate_together
from tilewright.tables.read_node import read_together
from tilewright.tables.reading import Feature
from tilewright.tables.replay import is_recomputing
from tilewright.tables.sharded.fetching import Prefetcher, fetch, with_fetched

# Outside the modules, so that copies and pickles of those leave out messages that are under way.
_prefetchers: weakref.WeakKeyDictionary[Module, dict[Any, Prefetcher]] = weakref.WeakKeyDictionary()


class TableCollection(torch.nn.ModuleDict):
    """A `ModuleDict` of embeddings and bags, whose lookups, backward pass and step share their launches and messages.

    It is called with a dict that has, for any of its names, that table's arguments: ids, `(ids, offsets)` or
    `(ids, offsets, weights)`. It returns a dict of the tables' results. One table may have several names.
    """

    def forward(self, features: Mapping[str, Tensor | tuple[Any, ...]]) -> dict[str, Tensor]:
        calls = self._calls(features)
        if not torch.compiler.is_compiling():
            return self._look_up(calls)
        if torch.compiler.is_exporting() or not any(_leaves_graph(call.table) for call in calls):
            return {call.name: call.table(*call.arguments) for call in calls}
        return self._look_up_outside_graph(calls)

    @disable_dynamo
    def prefetch(self, features: Mapping[str, Tensor | tuple[Any, ...]]) -> None:
        """Names the batch that follows the next call, so that sharded tables fetch its rows while that call's compute.

        This is local, and changes no result. It has no effect unless every rank names a batch, and then uses it.
        """
        sharded = [call for call in self._calls(features) if is_fetched_together(call.table)]
        for place, calls in _by_place(sharded).items():
            self._prefetcher(place).announce([call.request() for call in calls])

    def _calls(self, features: Mapping[str, Any]) -> list[Call]:
        if not isinstance(features, Mapping):
            raise TypeError(f"A TableCollection takes a dict of features, not a {type(features).__name__}")
        return [as_call(name, self._modules, given) for name, given in features.items()]

    def _look_up(self, calls: list[Call]) -> dict[str, Tensor]:
        results: dict[str, Tensor] = {}
        plain, hashed, sharded = list[Call](), list[Call](), list[Call]()
        shares = can_share()
        for call in calls:
            if is_fetched_together(call.table):
                sharded.append(call)
            elif not (shares and call.is_regular()) or is_sharded(call.table):
                results[call.name] = call.alone()
            else:
                (hashed if isinstance(call.table, HashLookup) else plain).append(call)
        ready = [(call, call.plain_feature()) for call in plain]
        for place, together in _by_place(sharded).items():
            requests = [call.request() for call in together]
            fetched = fetch(requests, self._prefetcher(place))
            for call, request, (rows, values) in zip(together, requests, fetched, strict=True):
                if shares and call.is_regular():
                    ready.append((call, call.feature(rows, values, values.detach())))
                else:
                    results[call.name] = with_fetched(request, rows, values, call.alone)
        results |= run_together([call.table.store.journal for call in hashed], _locate_and_read, hashed, ready)
        return {call.name: results[call.name] for call in calls}

    _look_up_outside_graph = disable_dynamo(_look_up)

    def _prefetcher(self, place: Any) -> Prefetcher:
        return _prefetchers.setdefault(self, {}).setdefault(place, Prefetcher())


def _leaves_graph(table: Any) -> bool:
    """Whether a compiled graph would break at this table's own call."""
    return table.leaves_graph() if isinstance(table, HashLookup) else False


def _by_place(calls: Iterable[Call]) -> dict[Any, list[Call]]:
    """Hash tables that can be searched together."""
    groups: dict[Any, list[Call]] = {}
    for call in calls:
        groups.setdefault((call.table.store.rows.device, call.table.shard_group), []).append(call)
    return groups


def _locate_and_read(hashed: list[Call], others: list[tuple[Call, Feature]]) -> dict[str, Tensor]:
    groups: dict[Any, list[Feature]] = {}
    for call, feature in others:
        groups.setdefault((call.mode, call.is_sparse, feature.rows.dtype, feature.rows.device), []).append(feature)
    results, is_first_run = dict[str, Tensor](), not is_recomputing()
    for (device, _), together in _by_place(hashed).items():
        requests = [call.request() for call in together]
        for call, request, (rows, has_unknown) in zip(together, requests, locate_together(requests), strict=True):
            table, store = call.table, call.table.store
            claim = Claim.on(store, is_first_run and table.training)
            feature = call.feature(rows, store.weight, store.rows, claim, has_unknown)
            if table.hot_keys is None:
                groups.setdefault((call.mode, True, store.rows.dtype, device), []).append(feature)
            else:
                # With a node of its own, a result that is dropped no longer holds its rows.
                results |= read_together([feature], call.mode, True)
                table.hold(request.keys, results[call.name])
    for (mode, is_sparse, *_), features in groups.items():
        results |= read_together(features, mode, is_sparse)
    return results
