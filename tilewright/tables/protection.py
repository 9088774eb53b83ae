"""Tensors that refuse to be treated by position, since their rows belong to keys.

An initialiser, or an average of two models, would otherwise run without an error and mean nothing: a table's weight
has its rows in any order and none for later keys, and its state dict is a copy.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from tilewright.runtime.torch_private import DisableTorchFunctionSubclass, disable_dynamo
from tilewright.tables.journal import run_together

_NOT_BY_POSITION = (
    "The weight of a HashEmbedding cannot be written by position: its rows belong to keys, in any order, and later "
    "keys have none yet. To initialise it, give it init_std= and leave it out of the initialiser. To set rows, use "
    "insert(). To average models, use tw.optim.update_average in place of AveragedModel or another EMA"
)
_NOT_BLENDED = (
    "Two weights or state dicts of a HashEmbedding cannot be combined by position: their rows belong to keys, and a "
    "state dict is a copy that does not write to its table. To average models, use tw.optim.update_average in place "
    "of AveragedModel or another EMA. To copy one, use load_state_dict"
)
# Operations go by their bare names: `add` also stands for `add_`, `__iadd__` and `_foreach_add_`.
_BLENDS = {"add", "sub", "lerp", "copy", "addcmul", "addcdiv"}
_KEEP_ROWS = {*_BLENDS, "mul", "div", "truediv", "clone", "detach", "data", "to", "cpu", "cuda", "float", "double"}
_WRITERS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__", "broadcast", "all_reduce"}
_NO_WRITERS = {"requires_grad_", "share_memory_", "detach_"}
_GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]

unprotected = DisableTorchFunctionSubclass


class Role(Enum):
    STORAGE = "a table's memory"
    ENTRY = "an entry of a state dict, which callers may take for the table's memory"
    COPY = "a copy of either, which the caller made"


class KeyedTensor(Tensor):
    """Those with one `origin` have their rows in one order.

    The origin is the keys of a state dict, or else a weak reference to the table's store.
    """

    origin: Any
    role: Role

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with unprotected():
            if not torch.compiler.is_compiling():
                return _call(function, args, kwargs or {})
            # A graph would forget which tensors are the table's memory, so writes and aliases stay outside it.
            if _is_write(function.__name__) or function.__name__ == "detach" or function == _GET_DATA:
                return _call_outside_graph(function, args, kwargs or {})
            return function(*args, **(kwargs or {}))

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())

    def __format__(self, format_spec: str) -> str:
        return format(self._plain(), format_spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Files hold plain tensors, which load without this package."""
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        values = plain_alias(self).clone()
        if isinstance(self, Parameter):
            return Parameter(values, self.requires_grad)
        return _marked(values, self.origin, Role.COPY)

    def _plain(self) -> Tensor:
        plain = Parameter(plain_alias(self), self.requires_grad) if isinstance(self, Parameter) else plain_alias(self)
        vars(plain).update({name: value for name, value in vars(self).items() if name not in ("origin", "role")})
        return plain


class TableWeight(KeyedTensor, Parameter):
    """A table's parameter."""


def protect_weight(weight: Any, store: Callable[[], Any]) -> None:
    """In place, so that optimizers keep it. The store's `write_weight` runs the writes that are allowed."""
    weight.origin, weight.role = store, Role.STORAGE
    weight.__class__ = TableWeight


def protected_state(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    keys = state["keys"]
    return {name: _marked(each.detach(), keys, Role.ENTRY) if each.ndim else each for name, each in state.items()}


def plain_alias(tensor: Tensor) -> Tensor:
    with unprotected():
        return tensor.data


def _call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "").partition(".")[0]
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(function.__self__, "__name__", "")
        if attribute == "grad" and name != "__get__" and (store := _store_of(args[0])) is not None:
            # Freeing a gradient lets other threads run, which must not find it half freed.
            return store.journal.run(function, *args)
        if attribute not in ("data", "T", "mT"):
            return function(*args)
        if name == "__set__":
            return _set_data(function, *args)
        name = attribute
    operands = [*args, *kwargs.values()]
    is_write, operation = _is_write(name), _bare(name)
    if is_write or kwargs.get("out") is not None:
        targets = operands[0] if is_write else kwargs["out"]
        if storages := [each for each in _keyed(targets) if each.role is Role.STORAGE]:
            if not (is_write and operation in ("add", "sub") and _adds_gradients(*operands[:2])):
                raise RuntimeError(_NOT_BY_POSITION)
            pairs = zip(_listed(operands[0]), _listed(operands[1] if len(operands) > 1 else None), strict=False)
            return _noting(list(pairs), lambda: _written(storages, lambda: function(*args, **kwargs)))
    origin = _blended_origin(operands, operation, is_write) if operation in _BLENDS else None
    result = function(*args, **kwargs)
    if not is_write and (source := next(_keyed(operands), None)) is not None:
        for each in _listed(result):
            _mark_result(each, source, operation, source.origin if origin is None else origin)
    return result


def _mark_result(result: Any, source: KeyedTensor, operation: str, origin: Any) -> None:
    if type(result) is Tensor and result.layout == torch.strided:
        role = source.role if result.untyped_storage() is source.untyped_storage() else Role.COPY
        keeps_rows = operation in _KEEP_ROWS and result.shape == source.shape and not result.requires_grad
        if keeps_rows or role is Role.STORAGE:
            _marked(result, origin, role)
    elif operation == "numpy" and source.role is Role.STORAGE:
        result.flags.writeable = False


@disable_dynamo
def _call_outside_graph(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with unprotected():
        return _call(function, args, kwargs)


def _set_data(setter: Any, target: KeyedTensor, value: Tensor) -> None:
    """`weight.data -= gradient` and `weight.data = weight.data.to(...)` end here, and leave each key its row."""
    if target.role is not Role.STORAGE:
        _blended_origin([target, value], "copy", in_place=True)
        return setter(target, value)
    is_own = isinstance(value, KeyedTensor) and value.origin is target.origin and value.shape == target.shape
    is_converted = (value.dtype, value.device) != (target.dtype, target.device)
    if not (is_own and (is_converted or value.data_ptr() == target.data_ptr())):
        raise RuntimeError(_NOT_BY_POSITION)
    return _written([target], lambda: setter(target, value))


def _adds_gradients(targets: Any, addends: Any = None) -> bool:
    """As plain SGD does."""
    pairs = zip(_listed(targets), _listed(addends), strict=False)
    return all(
        isinstance(addend, Tensor) and (addend.is_sparse or addend is target.grad)
        for target, addend in pairs
        if isinstance(target, KeyedTensor)
    )


def _written(storages: list[KeyedTensor], write: Callable[[], Any]) -> Any:
    store = storages[0].origin() if len(storages) == 1 else None
    return write() if store is None else store.write_weight(write)


def _store_of(tensor: Any) -> Any:
    return tensor.origin() if isinstance(tensor, KeyedTensor) and tensor.role is Role.STORAGE else None


def journals_of(tensors: Iterable[Tensor]) -> list[Any]:
    """Of those that are the weights of tables."""
    return [store.journal for store in map(_store_of, tensors) if store is not None]


def _noting(gradients: list[Any], write: Callable[[], Any]) -> Any:
    """Takes pairs of a tensor and the gradient that is added to it. A table must tell its next save of those rows."""
    noted = [(store, grad) for target, grad in gradients if (store := _store_of(target)) is not None]

    def note_and_write() -> Any:
        for store, grad in noted:
            if isinstance(grad, Tensor) and grad.shape == store.rows.shape:
                store.changes.note_gradient(store.directory, grad)
            else:
                store.changes.forget()
        return write()

    return run_together([store.journal for store, _ in noted], note_and_write)


def _blended_origin(operands: list[Any], operation: str, in_place: bool) -> object:
    """A difference, or a blend of state dicts with equal keys, is allowed, and gets an origin of its own."""
    origin = None
    # A `_foreach_` operation takes lists, and combines their entries position by position.
    for together in zip(*(_listed(each) for each in operands if next(_keyed(each), None) is not None), strict=False):
        for first, other in itertools.pairwise(_keyed(together)):
            if first.ndim == other.ndim and first.shape[:1] != other.shape[:1]:
                raise RuntimeError(_NOT_BLENDED)
            if first.origin is not other.origin:
                are_states = isinstance(first.origin, Tensor) and isinstance(other.origin, Tensor)
                has_equal_keys = are_states and torch.equal(first.origin.cpu(), other.origin.cpu())
                if in_place and has_equal_keys and first.role is Role.COPY:
                    first.origin = first.origin.detach()
                elif not in_place and (has_equal_keys or operation == "sub"):
                    origin = first.origin.detach() if has_equal_keys else object()
                else:
                    raise RuntimeError(_NOT_BLENDED)
    return origin


def _is_write(name: str) -> bool:
    return name in _WRITERS or (name.endswith("_") and not name.endswith("__") and name not in _NO_WRITERS)


def _bare(name: str) -> str:
    bare = name.removeprefix("_foreach_").strip("_")
    is_operator_variant = name.startswith(("__i", "__r")) and bare[1:] in ("add", "sub", "mul", "truediv")
    return bare[1:] if is_operator_variant else bare


def _marked(tensor: Any, origin: Any, role: Role) -> KeyedTensor:
    tensor.origin, tensor.role = origin, role
    tensor.__class__ = KeyedTensor
    return tensor


def _listed(value: Any) -> list[Any] | tuple[Any, ...]:
    return value if isinstance(value, list | tuple) else [value]


def _keyed(value: Any) -> Iterator[KeyedTensor]:
    if isinstance(value, KeyedTensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _keyed(each)
