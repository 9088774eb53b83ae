"""Reads a pickle without importing or calling anything that it names.

Every class or function in it becomes an `Inert`, which only notes what the pickle asks of it. Afterwards a table of
builders, the allowlist, turns the notes that describe plain data into that data.
"""

from __future__ import annotations

import pickle
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import IO, Any

import numpy as np
import torch

DEEPEST = 64

_OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg", "torch.tensor": "torch._tensor"}
_CONSTANTS = {
    str(value): value for value in vars(torch).values() if type(value) in (torch.dtype, torch.qscheme, torch.layout)
}


class Inert:
    """An object that was not made. A subclass stands for the class or function `name`, an instance for its result.

    `called` tells a call of that class from a bare `__new__`. `items` and `elements` are what a dict or list gets.
    """

    name = ""
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    state: Any
    items: list[tuple[Any, Any]]
    elements: list[Any]
    called: bool

    def __new__(cls, /, *args: Any, **keywords: Any) -> Inert:
        self = super().__new__(cls)
        self.args, self.keywords, self.state, self.items, self.elements = args, keywords, None, [], []
        self.called = False
        return self

    def __init__(self, /, *args: Any, **keywords: Any) -> None:
        self.called = True

    def __call__(self, *args: Any) -> Inert:
        return stand_in("operator.call")(self, *args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items.append((key, value))

    def append(self, element: Any) -> None:
        self.elements.append(element)

    def __repr__(self) -> str:
        return f"<{self.name}>"


# A builder may hand its argument back, which then stays inert.
Builders = Mapping[str, Callable[[Inert], Any]]


class TooDeepError(ValueError):
    """Plain containers contain themselves, or are nested more than `DEEPEST` deep."""


def is_inert(node: Any) -> bool:
    return isinstance(node, Inert) or (isinstance(node, type) and issubclass(node, Inert))


def unpickle(file: IO[bytes], builders: Builders, persistent: Callable[[Any], Any] | None = None) -> Any:
    """The next pickle of `file`. A damaged one can raise almost anything."""
    return _Building(builders).run(_Unpickler(file, persistent).load())


def stand_in(name: str) -> type[Inert]:
    return type("Inert", (Inert,), {"name": name})


class _Reconstructor(Inert):
    """How protocols 0 and 1 make an object: from its class, a built-in base, and its value as one of those."""

    def __new__(cls, kind: type[Inert], base: Any, value: Any) -> Any:
        made = kind.__new__(kind)
        if isinstance(value, dict):
            made.items = list(value.items())
        elif isinstance(value, list):
            made.elements = value
        elif value is not None:
            made.args = (value,)
        return made


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], persistent: Callable[[Any], Any] | None) -> None:
        # Python 2 wrote text and bytes alike, and this encoding loses neither.
        super().__init__(file, encoding="latin-1")
        self._persistent = persistent
        self._stand_ins: dict[str, type[Inert]] = {"copyreg._reconstructor": _Reconstructor}

    def find_class(self, module: str, name: str, /) -> Any:
        path = f"{_OLD_MODULES.get(module, module)}.{name}".replace("numpy.core.", "numpy._core.")
        if path not in self._stand_ins:
            self._stand_ins[path] = stand_in(path)
        return self._stand_ins[path]

    def persistent_load(self, identifier: Any, /) -> Any:
        if self._persistent is None:
            raise pickle.UnpicklingError("it refers to data outside itself")
        return self._persistent(identifier)


class _Building:
    def __init__(self, builders: Builders) -> None:
        self._builders = builders
        # The source is kept beside its result, so that its id is not used again.
        self._built: dict[int, tuple[Any, Any]] = {}
        self._unknown: list[Inert] = []

    def run(self, root: Any) -> Any:
        result = self._build(root, 0)
        # Unknown objects are looked into last, as they often refer to what encloses them.
        while self._unknown:
            self._build_parts(self._unknown.pop(), 0)
        return result

    def _build(self, node: Any, depth: int) -> Any:
        if isinstance(node, type) and issubclass(node, Inert):
            return _CONSTANTS.get(node.name, node)
        if not isinstance(node, Inert | dict | list | tuple | set | frozenset):
            return node
        if depth > DEEPEST:
            raise TooDeepError
        if id(node) not in self._built:
            self._built[id(node)] = (node, self._made(node, depth + 1))
        return self._built[id(node)][1]

    def _made(self, node: Any, depth: int) -> Any:
        if isinstance(node, dict):
            return dict(self._pairs(node.items(), depth))
        if not isinstance(node, Inert):
            return type(node)([self._build(child, depth) for child in node])
        if builder := self._builders.get(node.name):
            self._build_parts(node, depth)
            return builder(node)
        self._unknown.append(node)
        return node

    def _build_parts(self, node: Inert, depth: int) -> None:
        node.args = tuple(self._build(child, depth) for child in node.args)
        node.keywords = dict(self._pairs(node.keywords.items(), depth))
        node.state = self._build(node.state, depth)
        node.items = self._pairs(node.items, depth)
        node.elements = [self._build(child, depth) for child in node.elements]

    def _pairs(self, pairs: Iterable[tuple[Any, Any]], depth: int) -> list[tuple[Any, Any]]:
        return [(self._build(key, depth), self._build(value, depth)) for key, value in pairs]


def _ordered_dict(node: Inert) -> OrderedDict[Any, Any]:
    result: Any = OrderedDict(*node.args)
    result.update(node.items)
    if isinstance(node.state, dict) and "_metadata" in node.state:
        result._metadata = node.state["_metadata"]
    return result


def _bytes(data: Any = b"", encoding: str = "latin-1") -> bytes:
    """Protocols before 3 write bytes as text, one character for each."""
    return data.encode("latin-1") if isinstance(data, str) else bytes(memoryview(data))


def _numpy_dtype(node: Inert) -> Any:
    match node.args, node.state:
        case (str(code), *_), (_, "<" | ">" | "|" | "=" as order, None, None, None, *_) if code[:1] in tuple("biufcSU"):
            return np.dtype(code).newbyteorder(order)
    return node


def _numpy_array(node: Inert) -> Any:
    match node.args, node.state:
        case (kind, *_), (_, shape, np.dtype() as dtype, is_fortran, data) if kind.name == "numpy.ndarray":
            return np.frombuffer(_bytes(data), dtype).reshape(shape, order="F" if is_fortran else "C")
        case (data, np.dtype() as dtype, shape, "C" | "F" as order), None:
            return np.frombuffer(_bytes(data), dtype).reshape(shape, order=order)
        case (np.dtype() as dtype, data), None if dtype.itemsize:
            return np.frombuffer(_bytes(data), dtype)[0]
    return node


PLAIN_DATA: Builders = {
    "collections.OrderedDict": _ordered_dict,
    "collections.Counter": lambda node: Counter(*node.args),
    "builtins.set": lambda node: set(*node.args),
    "builtins.frozenset": lambda node: frozenset(*node.args),
    "builtins.complex": lambda node: complex(*node.args),
    "builtins.bytes": lambda node: _bytes(*node.args),
    "builtins.bytearray": lambda node: bytearray(_bytes(*node.args)),
    "_codecs.encode": lambda node: _bytes(*node.args),
    "torch.Size": lambda node: torch.Size(*node.args),
    "torch.device": lambda node: torch.device(*node.args),
    "torch.serialization._get_layout": lambda node: _CONSTANTS[node.args[0]],
    "numpy.dtype": _numpy_dtype,
    "numpy._core.multiarray.scalar": _numpy_array,
    "numpy._core.multiarray._reconstruct": _numpy_array,
    "numpy._core.numeric._frombuffer": _numpy_array,
}
