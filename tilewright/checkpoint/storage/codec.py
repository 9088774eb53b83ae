"""Python values as a JSON tree and a list of tensors, type for type and without pickle.

None, booleans, ordinary numbers, text and lists are themselves. Anything else is `{tag: body}`.
"""

from __future__ import annotations

import json
import math
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from tilewright.checkpoint.contents import Opaque
from tilewright.checkpoint.errors import CheckpointError, reported
from tilewright.checkpoint.storage.safetensors_file import STORABLE
from tilewright.checkpoint.values import Held, Values, as_bytes, own_copy, same_bits

MAX_DEPTH = 64
_MOST_INLINE_BYTES = 256
_MOST_INLINE_CHARACTERS = 1 << 16
_EXACT_IN_JSON = 2**53
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "Size": torch.Size}
_TAGS = {kind: tag for tag, kind in (_MAPPINGS | _COLLECTIONS).items()}
_PLAIN_NUMPY_KINDS = "biufcSUMm"
_TORCH_DTYPES = {str(value): value for value in vars(torch).values() if type(value) is torch.dtype}


@dataclass(frozen=True, eq=False)
class Frozen(Opaque):
    """An Opaque that is already encoded. `tree` refers to `tensors` by position."""

    tree: Any
    tensors: Sequence[Values]

    @classmethod
    def of(cls, tree: Any, tensors: Sequence[Values], what: str) -> Frozen:
        def read(verify: bool) -> Any:
            with reported(f"Cannot decode {what}"):
                return _decode(tree, lambda index: own_copy(tensors[index].read(verify=verify)))

        return cls(read, tree, tensors)


def freeze(value: Any, what: str, *, snapshot: bool) -> Frozen:
    """Captures `value` as it is now, or refuses it. Without `snapshot` its tensors are shared, not copied."""
    encoder = _Encoder(what, snapshot)
    tree = encoder.encode(value)
    return Frozen.of(tree, [Held(tensor) for tensor in encoder.tensors], what)


def same_value(first: Any, second: Any) -> bool:
    """Whether types are equal, and numbers equal bit for bit. The order of a dict counts only in an OrderedDict."""
    if type(first) is not type(second):
        return False
    if type(first) in (dict, Counter):
        return first.keys() == second.keys() and all(same_value(item, second[key]) for key, item in first.items())
    if type(first) in (list, tuple):
        return len(first) == len(second) and all(map(same_value, first, second))
    one, other = _Encoder("a value", False), _Encoder("a value", False)
    if json.dumps(one.encode(first)) != json.dumps(other.encode(second)):
        return False
    return all(map(same_bits, one.tensors, other.tensors))


class _Encoder:
    def __init__(self, what: str, snapshot: bool) -> None:
        self.tensors: list[Tensor] = []
        self._what, self._snapshot = what, snapshot
        self._path: list[Any] = []
        self._open: set[int] = set()

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind is bool:
            return value
        if kind is int:
            return value if abs(value) < _EXACT_IN_JSON else {"int": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"float": struct.pack(">d", value).hex()}
        if kind is complex:
            return {"complex": [self.encode(value.real), self.encode(value.imag)]}
        if kind is str:
            return self._text(value)
        if kind is bytes:
            return {"bytes": self._bytes(value)}
        if kind is list or kind in _TAGS:
            return self._container(value)
        if kind is torch.dtype or kind is torch.device:
            return {kind.__name__: str(value)}
        if kind is Tensor or kind is Parameter:
            return {kind.__name__: [self._tensor(value), value.requires_grad]}
        if kind is np.ndarray or (isinstance(value, np.generic) and kind is value.dtype.type):
            return self._numpy(value)
        raise self._refusal(f"is a {kind.__module__}.{kind.__qualname__}, which would not be read back as it is")

    def _refusal(self, reason: str) -> CheckpointError:
        where = self._what + "".join(f"[{step!r}]" for step in self._path)
        return CheckpointError(
            f"{where} {reason.replace(' builtins.', ' ')}. Without pickle a checkpoint holds numbers, text, bytes, "
            "dense tensors, numpy arrays, and plain lists, tuples, sets and dicts of them"
        )

    def _child(self, step: Any, value: Any) -> Any:
        self._path.append(step)
        tree = self.encode(value)
        self._path.pop()
        return tree

    def _key(self, key: Any) -> Any:
        before = len(self.tensors)
        tree = self._child(key, key)
        if len(self.tensors) > before and _holds_tensor(key):
            raise self._refusal("has a tensor as a key, and tensors are hashed by identity")
        return tree

    def _container(self, value: Any) -> Any:
        if id(value) in self._open:
            raise self._refusal("contains itself")
        if len(self._open) >= MAX_DEPTH:
            raise self._refusal(f"is nested more than {MAX_DEPTH} deep")
        self._open.add(id(value))
        if isinstance(value, dict):
            body = [[self._key(key), self._child(key, item)] for key, item in value.items()]
        elif isinstance(value, set | frozenset):
            # The order of a set differs between processes.
            body = [self._key(item) for item in sorted(value, key=_set_order)]
        else:
            body = [self._child(index, item) for index, item in enumerate(value)]
        tree: Any = body if type(value) is list else {_TAGS[type(value)]: body}
        for name, attribute in getattr(value, "__dict__", {}).items():
            if name != "_metadata":
                raise self._refusal(f"has the attribute {name!r}")
            tree = {"with_metadata": [tree, self._child(name, attribute)]}
        self._open.remove(id(value))
        return tree

    def _text(self, text: str) -> Any:
        # JSON would join two lone surrogates into one character.
        if len(text) <= _MOST_INLINE_CHARACTERS and is_unicode(text):
            return text
        return {"str": self._bytes(text.encode("utf-8", "surrogatepass"))}

    def _bytes(self, data: bytes) -> str | int:
        if len(data) <= _MOST_INLINE_BYTES:
            return data.hex()
        self.tensors.append(torch.frombuffer(bytearray(data), dtype=torch.uint8))
        return len(self.tensors) - 1

    def _tensor(self, tensor: Tensor) -> int:
        if tensor.layout != torch.strided or tensor.is_nested:
            raise self._refusal("is a sparse or nested tensor")
        if tensor.is_meta:
            raise self._refusal("is a tensor on the meta device, which has no values")
        if tensor.dtype not in STORABLE.values():
            raise self._refusal(f"is a tensor of {tensor.dtype}, which safetensors cannot store")
        self.tensors.append(own_copy(tensor) if self._snapshot else tensor)
        return len(self.tensors) - 1

    def _numpy(self, value: Any) -> Any:
        dtype = value.dtype
        if dtype.kind not in _PLAIN_NUMPY_KINDS or dtype.metadata:
            raise self._refusal(f"is a numpy value of dtype {dtype}")
        if type(value) is np.str_:
            return {"numpy_str": self._text(value[:])}
        if type(value) is np.bytes_:
            return {"numpy_bytes": self._bytes(value[:])}
        # `long` and `longlong` are two types with one size.
        code = dtype.str if np.dtype(dtype.str).type is dtype.type else dtype.str[0] + dtype.char
        shape = list(value.shape) if type(value) is np.ndarray else None
        return {"numpy": [code, shape, self._bytes(value.tobytes())]}


def is_unicode(text: str) -> bool:
    """False if `text` has a lone surrogate."""
    return text.isascii() or text.encode("utf-8", "replace").decode() == text


def _holds_tensor(key: Any) -> bool:
    return any(map(_holds_tensor, key)) if isinstance(key, tuple | frozenset) else isinstance(key, Tensor)


def _set_order(item: Any) -> str:
    try:
        return json.dumps(_Encoder("", False).encode(item))
    except (CheckpointError, RecursionError):
        return ""  # Refused again where its path is known.


def _decode(tree: Any, tensor_at: Callable[[int], Tensor]) -> Any:
    def raw(body: str | int) -> bytes:
        return bytes.fromhex(body) if isinstance(body, str) else as_bytes(tensor_at(body)).numpy().tobytes()

    def decode(node: Any) -> Any:
        if type(node) is list:
            return [decode(item) for item in node]
        if type(node) is not dict:
            return node
        [(tag, body)] = node.items()
        if tag in _MAPPINGS:
            return _MAPPINGS[tag]({decode(key): decode(item) for key, item in body})
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag]([decode(item) for item in body])
        match tag, body:
            case "with_metadata", [{"OrderedDict": _} | {"Counter": _} as mapping, metadata]:
                result = decode(mapping)
                result._metadata = decode(metadata)
                return result
            case "int", str():
                return int(body, 16)
            case "float", str():
                return struct.unpack(">d", bytes.fromhex(body))[0]
            case "complex", [real, imaginary]:
                return complex(decode(real), decode(imaginary))
            case "str", _:
                return raw(body).decode("utf-8", "surrogatepass")
            case "bytes", _:
                return raw(body)
            case "dtype", str():
                return _TORCH_DTYPES[body]
            case "device", str():
                return torch.device(body)
            case "Tensor", [index, bool(requires_grad)]:
                return tensor_at(index).requires_grad_(requires_grad)
            case "Parameter", [index, bool(requires_grad)]:
                return Parameter(tensor_at(index), requires_grad)
            case "numpy_str", _:
                return np.str_(decode(body))
            case "numpy_bytes", _:
                return np.bytes_(raw(body))
            case "numpy", [str(code), shape, data] if np.dtype(code).kind in _PLAIN_NUMPY_KINDS:
                array = np.ndarray(shape or (), code, bytearray(raw(data)))
                return array[()] if shape is None else array.copy()
        raise ValueError(f"unknown or malformed tag {tag!r}")

    return decode(tree)
