"""The tensors of a torch.save file, described from its pickle and read only when they are wanted."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewright.checkpoint.boxes import Box
from tilewright.checkpoint.contents import Opaque
from tilewright.checkpoint.errors import reported
from tilewright.checkpoint.foreign.pickles import PLAIN_DATA, Builders, Inert
from tilewright.checkpoint.storage.safetensors_file import are_sizes
from tilewright.checkpoint.values import Piece, Values
from tilewright.runtime.torch_private import quantized_tensor


@dataclass(frozen=True, eq=False)
class Storage:
    """Bytes that several tensors may share."""

    nbytes: int
    read: Callable[[], memoryview]
    checks: Sequence[Callable[[], None]] = ()
    is_big_endian: bool = False


class Strided(Values):
    """A view of a storage. `bits` tells whether it is lazily conjugated or negated."""

    def __init__(
        self,
        storage: Storage,
        dtype: torch.dtype,
        offset: int,
        shape: Sequence[int],
        strides: Sequence[int],
        bits: dict[str, bool] | None = None,
    ) -> None:
        super().__init__(shape, dtype)
        self.storage, self.offset, self.strides = storage, offset, tuple(strides)
        self._is_conj, self._is_neg = (bool(bits and bits.get(name)) for name in ("conj", "neg"))
        if not all(are_sizes(numbers) for numbers in ([offset], list(shape), list(strides))):
            raise ValueError("a tensor has a negative size or stride")
        last = offset + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        if self.nbytes and (last + 1) * dtype.itemsize > storage.nbytes:
            raise ValueError(f"a tensor of shape {list(shape)} reaches beyond its storage")

    @property
    def view(self) -> tuple[Any, ...]:
        """Equal for tied tensors."""
        return self.storage, self.dtype, self.offset, self.shape, self.strides, self._is_conj, self._is_neg

    def pieces(self, box: Box) -> Iterator[Piece]:
        yield Piece(box, functools.partial(self._part, box), self.storage.checks)

    def _part(self, box: Box) -> Tensor:
        data, width = torch.frombuffer(self.storage.read(), dtype=torch.uint8), self.dtype.itemsize
        start = self.offset + sum(map(operator.mul, box.start, self.strides))
        if data.data_ptr() % width == 0 and not self.storage.is_big_endian:
            part = data[: len(data) // width * width].view(self.dtype).as_strided(box.size, self.strides, start)
        else:
            strides = [stride * width for stride in self.strides]
            elements = data.as_strided((*box.size, width), (*strides, 1), start * width)
            numbers = elements.clone(memory_format=torch.contiguous_format).view(-1, self.dtype.to_real().itemsize)
            numbers = numbers.flip(1) if self.storage.is_big_endian else numbers
            part = numbers.view(-1).view(self.dtype).view(box.size)
        part = part.conj() if self._is_conj else part
        return part.neg() if self._is_neg else part


@dataclass(frozen=True, eq=False)
class SpecialTensor(Opaque):
    """A sparse, quantized or nested tensor, which can only be read whole."""


def _dense(node: Inert) -> Strided:
    whole, offset, shape, strides = node.args[:4]
    return Strided(whole.storage, whole.dtype, whole.offset + offset, shape, strides, *node.args[6:])


def _dense_of_untyped_storage(node: Inert) -> Strided:
    whole, offset, shape, strides, _, _, dtype, *bits = node.args
    return Strided(whole.storage, dtype, offset, shape, strides, *bits)


def _of_oldest_style(node: Inert) -> Any:
    """The first releases of torch made an empty tensor or parameter, and then gave it its state."""
    match node.args, node.state:
        case _, (Strided() as whole, int(offset), shape, strides):
            return Strided(whole.storage, whole.dtype, whole.offset + offset, shape, strides)
        case (_, (Strided() as data, *_)) | ((Strided() as data, *_), _):
            return data
    return node


def _from_other_device(node: Inert) -> Any:
    """Torch saves a copy on the CPU of a tensor that has no storage, as on XLA."""
    data, dtype = node.args[:2]
    return data if isinstance(data, Values) and data.dtype == dtype else node


def _with_attributes(node: Inert) -> Any:
    """A tensor of a subclass, or with attributes, gives its values. One that only wraps other tensors has none."""
    function, kind, args, _ = node.args
    made = function(*args)
    return TENSORS[made.name](made) if made.name in TENSORS else kind()


def _special(make: Callable[..., Tensor]) -> Callable[[Inert], SpecialTensor]:
    def read(args: Any, verify: bool) -> Tensor:
        with reported("A sparse, quantized or nested tensor is malformed"):
            return make(*_read_all(args, verify))

    return lambda node: SpecialTensor(functools.partial(read, node.args))


def _read_all(node: Any, verify: bool) -> Any:
    if type(node) is tuple:
        return tuple(_read_all(child, verify) for child in node)
    if not isinstance(node, Strided):
        return node
    if node.dtype not in _QUANTIZED:
        return node.read(verify=verify).clone()
    integers = Strided(node.storage, _QUANTIZED[node.dtype], node.offset, node.shape, node.strides)
    return integers.read(verify=verify).clone(), node.dtype


def _sparse(layout: torch.layout, parts: tuple[Any, ...]) -> Tensor:
    if layout != torch.sparse_coo:
        return torch.sparse_compressed_tensor(*parts, layout=layout, device="cpu", check_invariants=True)
    is_coalesced = parts[3] if len(parts) > 3 else None
    return torch.sparse_coo_tensor(*parts[:3], device="cpu", check_invariants=True, is_coalesced=is_coalesced)


def _quantized(
    stored: tuple[Tensor, torch.dtype], offset: int, shape: Any, strides: Any, scheme: Any, *_: Any
) -> Tensor:
    integers, dtype = stored
    return quantized_tensor(integers.untyped_storage(), dtype, offset, shape, strides, scheme)


def _nested(buffer: Tensor, shapes: Tensor, strides: Tensor, offsets: Tensor) -> Tensor:
    views = zip(shapes.tolist(), strides.tolist(), offsets.tolist(), strict=True)
    return torch.nested.nested_tensor([buffer.as_strided(*view) for view in views])


_QUANTIZED = {torch.qint8: torch.int8, torch.qint32: torch.int32} | dict.fromkeys(
    (torch.quint8, torch.quint4x2, torch.quint2x4), torch.uint8
)
TENSORS: Builders = {
    **PLAIN_DATA,
    **{f"torch.{kind}Tensor": _of_oldest_style for kind in "Half Float Double Byte Char Short Int Long".split()},
    "torch._utils._rebuild_tensor": _dense,
    "torch._utils._rebuild_tensor_v2": _dense,
    "torch._utils._rebuild_tensor_v3": _dense_of_untyped_storage,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _from_other_device,
    "torch._utils._rebuild_parameter": lambda node: node.args[0],
    "torch._utils._rebuild_parameter_with_state": lambda node: node.args[0],
    "torch.nn.parameter.Parameter": _of_oldest_style,
    "torch._tensor._rebuild_from_type_v2": _with_attributes,
    "torch._utils._rebuild_sparse_tensor": _special(_sparse),
    "torch._utils._rebuild_qtensor": _special(_quantized),
    "torch._utils._rebuild_nested_tensor": _special(_nested),
}
