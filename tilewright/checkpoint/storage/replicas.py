"""Only one rank writes an entry that several hold. This checks that their copies are equal."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from tilewright.checkpoint.contents import Address
from tilewright.checkpoint.errors import CheckpointError, refusal
from tilewright.checkpoint.storage.codec import Frozen
from tilewright.checkpoint.storage.crc import crc32
from tilewright.checkpoint.storage.shares import Holdings, Offer, Shard, describe
from tilewright.checkpoint.tables.entries import SHEETS, Keyed, Table
from tilewright.checkpoint.values import Values, as_bytes, slabs

# An entry, and which of its parts a rank holds if it is a table.
Replica = tuple[Address, object]

_REMEDY = (
    "Only one rank's copy would be kept. If they should be equal, seed the ranks alike or broadcast them. To keep "
    "each rank's own, give them keys that no other rank has, shard them (DTensors, sharded tables), or let each rank "
    "save to a path of its own with collective=False"
)


def replica_sums(holdings: Holdings, offers: Sequence[Offer], may_differ: Collection[str]) -> dict[Replica, int]:
    """A checksum of all that this rank has in common with another, except the weights that `may_differ`.

    The replicas of a DTensor are assumed to be equal.
    """
    holders = Counter(replica for offer in offers for replica in _replicas(offer))
    sums: dict[Replica, int] = {}
    by_entry: dict[object, int] = {}
    for address, part in _replicas(holdings.offer):
        entry = holdings.entries[address]
        is_exempt = isinstance(entry, Shard) or (address[0] == "weights" and address[1] in may_differ)
        if holders[address, part] > 1 and not is_exempt:
            if entry not in by_entry:
                by_entry[entry] = _checksum(entry)
            sums[address, part] = by_entry[entry]
    return sums


def refuse_differences(sums_by_rank: Sequence[dict[Replica, int]]) -> None:
    firsts: dict[Replica, tuple[int, int]] = {}
    problems: dict[Address, str] = {}
    for rank, sums in enumerate(sums_by_rank):
        for (address, part), found in sums.items():
            first_rank, expected = firsts.setdefault((address, part), (rank, found))
            if found != expected:
                problems.setdefault(address, f"{describe(address)} differs between ranks {first_rank} and {rank}")
    if problems:
        error = refusal("Nothing was saved", list(problems.values()))
        raise CheckpointError(f"{error}\n{_REMEDY}", error.problems)


def _replicas(offer: Offer) -> list[Replica]:
    return [(address, offer.tables[address].held if address in offer.tables else None) for address in offer.forms]


def _checksum(entry: Values | Frozen | Keyed) -> int:
    if isinstance(entry, Keyed):
        return _table_checksum(entry)
    if isinstance(entry, Frozen):
        return _continued(crc32(json.dumps(entry.tree).encode()), entry.tensors)
    return _continued(0, [entry])


def _table_checksum(table: Keyed) -> int:
    """Sheets are in the order of their keys, so the order in which a rank added keys does not matter."""
    total = crc32(repr(table.facts()).encode()) if isinstance(table, Table) else 0
    for name in filter(table.has, SHEETS):
        total = _continued(crc32(name.encode(), total), table.sheet(name).layer())
    return total


def _continued(total: int, tensors: Iterable[Values]) -> int:
    for values in tensors:
        for box in slabs(values):
            total = crc32(as_bytes(values.read(box)).numpy().data, total)
    return total
