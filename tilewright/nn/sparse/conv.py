"""Convolution layers for voxels. Arguments come in spconv's order, and weights are [Cout, *kernel, Cin] as there."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import torch

from tilewright.common.state_names import ROW_MAJOR
from tilewright.ops import sparse
from tilewright.ops.checks import check_activation, is_integer
from tilewright.ops.sparse import VoxelTensor
from tilewright.ops.sparse.voxels.grid import Sizes, checked_window


class _Convolution(torch.nn.Module):
    takes_voxels = True
    _axes: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: str | None = None,
        *,
        activation: str | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        check_activation(name, activation)
        if not all(is_integer(each) and each >= 1 for each in (in_channels, out_channels)):
            raise ValueError(f"{name}: channels must be positive ints, but got {in_channels!r} and {out_channels!r}")
        if groups != 1:
            raise NotImplementedError(f"{name}: groups must be 1, not {groups}")
        self.in_channels, self.out_channels = in_channels, out_channels
        window = checked_window(name, self._axes, kernel_size, stride, padding, dilation)
        self.kernel_size, self.stride, self.padding, self.dilation = window
        self.indice_key, self.activation = indice_key, activation
        self._check_geometry()
        weight = torch.empty(out_channels, *self.kernel_size, in_channels, device=device, dtype=dtype)
        self.weight = torch.nn.Parameter(weight)
        self.bias: torch.nn.Parameter | None
        self.register_parameter("bias", torch.nn.Parameter(weight.new_empty(out_channels)) if bias else None)
        self._mark_if_pointwise()
        self.reset_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickled layer is known to be ours, with or without its mark."""
        super().__setstate__(state)
        if ROW_MAJOR not in self._buffers:
            self._mark_if_pointwise()

    def reset_parameters(self) -> None:
        """The distributions of torch's and spconv's convolutions."""
        bound = 1 / math.sqrt(self.in_channels * math.prod(self.kernel_size))
        torch.nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            torch.nn.init.uniform_(self.bias, -bound, bound)

    def extra_repr(self) -> str:
        ones = (1,) * self._axes
        usual = {"stride": ones, "padding": (0,) * self._axes, "dilation": ones, "indice_key": None, "activation": None}
        shown = [f"{name}={getattr(self, name)!r}" for name, value in usual.items() if getattr(self, name) != value]
        sizes = f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}"
        return ", ".join([sizes, *shown, *(["bias=False"] if self.bias is None else [])])

    def _check_geometry(self) -> None:
        pass

    def _mark_if_pointwise(self) -> None:
        """Spconv reads such a weight as [Cin, Cout]. The mark is a tensor so that every format carries it."""
        if max(*self.kernel_size, *self.stride) == 1 and min(self.in_channels, self.out_channels) > 1:
            self.register_buffer(ROW_MAJOR, torch.tensor(1, device=self.weight.device))
            self.register_load_state_dict_pre_hook(_refuse_unmarked)


def _refuse_unmarked(layer: _Convolution, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    weight, mark, errors = f"{prefix}weight", prefix + ROW_MAJOR, rest[-1]
    if weight in state and mark not in state:
        errors.append(
            f"{weight} is pointwise, and nothing tells in which order it is stored. If spconv wrote it, load it with "
            f"FlexCheckpoint and the rule `{weight} -> {weight}, column_major`. If Tilewright did, first set "
            f"state[{mark!r}] = torch.tensor(1)"
        )
        # Torch copies the weight even after an error.
        state[weight], state[mark] = layer.weight, getattr(layer, ROW_MAJOR)


class _Submanifold(_Convolution):
    def _check_geometry(self) -> None:
        name = type(self).__name__
        if max(self.stride) > 1:
            raise ValueError(f"{name} keeps its sites, so stride must be 1. Use Conv{self._axes}d for {self.stride}")
        if not all(size % 2 for size in self.kernel_size):
            raise ValueError(f"{name} centres its kernel on a site, so kernel_size must be odd, not {self.kernel_size}")


class SubmConv2d(_Submanifold):
    """`SubmConv3d` on a grid of two axes."""

    _axes = 2

    def forward(self, input: VoxelTensor) -> VoxelTensor:
        return sparse.subm_conv2d(input, self.weight, self.bias, self.dilation, activation=self.activation)


class SubmConv3d(_Submanifold):
    """A convolution at the input's own sites.

    The kernel is always centred and tables are shared by themselves, so `padding` and `indice_key` change nothing.
    """

    _axes = 3

    def forward(self, input: VoxelTensor) -> VoxelTensor:
        return sparse.subm_conv3d(input, self.weight, self.bias, self.dilation, activation=self.activation)


class Conv2d(_Convolution):
    """`Conv3d` on a grid of two axes."""

    _axes = 2

    def forward(self, input: VoxelTensor) -> VoxelTensor:
        terms = self.weight, self.bias, self.stride, self.padding, self.dilation
        return sparse.conv2d(input, *terms, activation=self.activation, indice_key=self.indice_key)


class Conv3d(_Convolution):
    """A convolution whose sites are all places where the kernel meets a site of the input."""

    _axes = 3

    def forward(self, input: VoxelTensor) -> VoxelTensor:
        terms = self.weight, self.bias, self.stride, self.padding, self.dilation
        return sparse.conv3d(input, *terms, activation=self.activation, indice_key=self.indice_key)


class InverseConv3d(_Convolution):
    """Goes back to the sites before the latest strided layer not yet undone, or before the one with `indice_key`."""

    _axes = 3

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        indice_key: str | None = None,
        bias: bool = True,
        *,
        activation: str | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options: dict[str, Any] = {"activation": activation, "device": device, "dtype": dtype}
        super().__init__(in_channels, out_channels, kernel_size, bias=bias, indice_key=indice_key, **options)

    def forward(self, input: VoxelTensor) -> VoxelTensor:
        terms = self.weight, self.bias
        return sparse.inverse_conv3d(input, *terms, activation=self.activation, indice_key=self.indice_key)
