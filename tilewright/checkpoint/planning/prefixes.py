"""Takes the names of wrappers, such as DDP's `module.`, out of a checkpoint's keys."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import takewhile

from tilewright.checkpoint.wrappers import WRAPPER_NAMES

_MOST_NESTED = 16


@dataclass
class _Node:
    """The keys that share a prefix: those that end here by their last segment, and the others by their next."""

    leaves: dict[str, str] = field(default_factory=dict)
    children: dict[str, _Node] = field(default_factory=dict)

    @classmethod
    def of(cls, keys: Iterable[str], tables: Collection[str]) -> _Node:
        root = cls()
        for key in keys:
            # A table's key is the path of its module, so it may end in a wrapper's name.
            *path, last = (f"{key}." if key and key in tables else key).split(".")
            node = root
            for name in path:
                node = node.children.get(name) or node.children.setdefault(name, cls())
            node.leaves[last] = key
        return root


def without_wrappers(
    keys: Collection[str], model_keys: Collection[str], tables: Collection[str], only_matches: bool
) -> dict[str, str]:
    """The new name of each key that has one. `tables` are those keys of either side that are hash tables.

    A wrapper holds nothing but what it wraps, so its name leads all the keys of a module. Where the model has a child
    of that name too, the name stays unless more keys fit without it. With `only_matches`, that holds for any name.
    """
    if all(WRAPPER_NAMES.isdisjoint(key.split(".")) for key in keys if key not in model_keys):
        return {}

    def read(stored: _Node, own: _Node, prefix: str) -> tuple[int, dict[str, str]]:
        """How many keys fit, and what they all are called."""
        best = as_it_is(stored, own, prefix)
        for _ in range(_MOST_NESTED):
            if stored.leaves or len(stored.children) != 1 or (name := next(iter(stored.children))) not in WRAPPER_NAMES:
                break
            stored = stored.children[name]
            inner = as_it_is(stored, own, prefix)
            if inner[0] > best[0] or (inner[0] == best[0] and name not in own.children and not only_matches):
                best = inner
        return best

    def as_it_is(stored: _Node, own: _Node, prefix: str) -> tuple[int, dict[str, str]]:
        fitting = len(stored.leaves.keys() & own.leaves.keys())
        names = {key: prefix + last for last, key in stored.leaves.items()}
        for name, child in stored.children.items():
            if name in own.children:
                count, within = read(child, own.children[name], f"{prefix}{name}.")
                fitting += count
                names.update(within)
            else:
                names.update(_spelled_out(child, f"{prefix}{name}."))
        return fitting, names

    _, names = read(_Node.of(keys, tables), _Node.of(model_keys, tables), "")
    names = {key: name.removesuffix(".") if key in tables else name for key, name in names.items()}
    return {key: name for key, name in names.items() if name != key}


def wrapped_prefixes(names: Mapping[str, str]) -> tuple[str, ...]:
    """The prefixes of the modules that lose a wrapper's name under the renaming `names`."""
    prefixes = set()
    for key, name in names.items():
        pairs = zip(key.split("."), name.split(".")[:-1], strict=False)
        prefixes.add("".join(f"{old}." for old, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)))
    return tuple(prefixes)


def _spelled_out(node: _Node, prefix: str) -> dict[str, str]:
    names, pending = {}, [(node, prefix)]
    while pending:
        node, prefix = pending.pop()
        names.update({key: prefix + last for last, key in node.leaves.items()})
        pending += [(child, f"{prefix}{name}.") for name, child in node.children.items()]
    return names
