"""The voxel tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.ops.library import between_graphs
from tilewright.ops.sparse.voxels.grid import Grid
from tilewright.ops.sparse.voxels.history import History, joined, moved
from tilewright.ops.sparse.voxels.sites import Sites
from tilewright.runtime.torch_private import register_pytree_node


# DistributedDataParallel looks for tensors in the fields of a dataclass, and FSDP passes them back by name.
@dataclass(init=False, repr=False, eq=False)
class VoxelTensor:
    """A row of `features` for each occupied site of a batch of 2D or 3D grids.

    A row of `coords` is (batch, z, y, x) or (batch, y, x). The coordinates are copied, and must be distinct and in
    range. `sites` and `history` are internal: they carry neighbour tables from one layer to the next.
    """

    features: Tensor
    sites: Sites
    history: History

    def __init__(
        self,
        features: Tensor,
        coords: Tensor | None = None,
        spatial_shape: Sequence[int] | None = None,
        batch_size: int | None = None,
        *,
        sites: Sites | None = None,
        history: History = (),
    ) -> None:
        self.features = features
        self.sites = _checked_sites(coords, spatial_shape, batch_size) if sites is None else sites
        self.history = history
        _check_features("VoxelTensor", self)

    @property
    def coords(self) -> Tensor:
        """A copy: to move sites, make a new tensor."""
        return self.sites.coords()

    @property
    def spatial_shape(self) -> tuple[int, ...]:
        return self.sites.grid.shape

    @property
    def batch_size(self) -> int:
        return self.sites.grid.batch_size

    @property
    def dtype(self) -> torch.dtype:
        return self.features.dtype

    @property
    def device(self) -> torch.device:
        return self.features.device

    def __repr__(self) -> str:
        return (
            f"VoxelTensor(sites={len(self.sites)}, channels={self.features.shape[1]}, "
            f"spatial_shape={self.spatial_shape}, batch_size={self.batch_size}, "
            f"dtype={self.dtype}, device={self.device})"
        )

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """A dense layer that is given voxels ends up here."""
            advice = ". Use the layers of tw.nn.sparse, or x.replace_feature(layer(x.features))"
            raise AttributeError(f"A VoxelTensor has no attribute {name!r}{advice if hasattr(Tensor, name) else ''}")

    def replace_feature(self, features: Tensor) -> VoxelTensor:
        """Other features, with any number of channels, at the same sites."""
        return VoxelTensor(features, sites=self.sites, history=self.history)

    def to(self, *args: Any, **kwargs: Any) -> VoxelTensor:
        """As `Tensor.to`. A dtype applies to the features."""
        features = self.features.to(*args, **kwargs)
        if features.device == self.device:
            return self.replace_feature(features)
        return VoxelTensor(features, sites=self.sites.to(features.device), history=moved(self.history, features.device))

    def dense(self) -> Tensor:
        """(batch, channels, *spatial_shape), with zeros at absent sites."""
        volume, channels, keys = math.prod(self.spatial_shape), self.features.shape[1], self.sites.keys
        out = self.features.new_zeros((self.batch_size, channels, volume))
        out[keys // volume, :, keys % volume] = self.features
        return out.view(self.batch_size, channels, *self.spatial_shape)

    def to_sparse_coo(self) -> Tensor:
        """A coalesced (batch, *spatial_shape, channels), whose last dimension is dense."""
        order, size = self.sites.keys.argsort(), (self.batch_size, *self.spatial_shape, self.features.shape[1])
        indices = self.coords[order].T.long().contiguous()
        return torch.sparse_coo_tensor(indices, self.features[order], size, is_coalesced=True, check_invariants=False)

    @classmethod
    def from_sparse_coo(cls, tensor: Tensor) -> VoxelTensor:
        """From (batch, *spatial_shape, channels). The channels may be dense or sparse. Repeated entries are summed."""
        if not isinstance(tensor, Tensor) or tensor.layout != torch.sparse_coo:
            found = tensor.layout if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(f"from_sparse_coo: expected a sparse COO tensor, not {found}")
        if tensor.dim() not in (4, 5) or tensor.dense_dim() > 1:
            raise ValueError(
                "from_sparse_coo: expected (batch, [z,] y, x, channels) in which only the channels may be dense, "
                f"but got the size {list(tensor.shape)} with {tensor.dense_dim()} dense dimensions"
            )
        tensor = tensor.coalesce()
        coords, features = tensor.indices().T, tensor.values()
        if not tensor.dense_dim():
            channels, starts = coords[:, -1], torch.ones_like(features, dtype=torch.bool)
            starts[1:] = (coords[1:, :-1] != coords[:-1, :-1]).any(1)
            coords = coords[starts, :-1]
            zeros = features.new_zeros((len(coords), tensor.shape[-1]))
            features = zeros.index_put((starts.cumsum(0) - 1, channels), features)
        return cls(features, coords, tensor.shape[1:-1], tensor.shape[0])

    def cat(self, *others: VoxelTensor) -> VoxelTensor:
        """Join the channels of tensors that have the same sites, in any order."""
        for other in others:
            _check_same_grid("cat", self, other)
            if other.sites is not self.sites:
                _check_same_sites(self.sites, other.sites)
        features = torch.cat([features_at(each, self.sites) for each in (self, *others)], 1)
        return VoxelTensor(features, sites=self.sites, history=joined(*[each.history for each in (self, *others)]))

    def __add__(self, other: VoxelTensor) -> VoxelTensor:
        """At the sites that either has."""
        if not isinstance(other, VoxelTensor):
            return NotImplemented
        _check_same_grid("add", self, other)
        if self.features.shape[1] != other.features.shape[1]:
            raise RuntimeError(f"add: the channels differ: {self.features.shape[1]} and {other.features.shape[1]}")
        sites = self.sites if self.sites is other.sites else _union(self.sites, other.sites)
        features = features_at(self, sites) + features_at(other, sites)
        return VoxelTensor(features, sites=sites, history=joined(self.history, other.history))

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (torch.cat, torch.concat, torch.concatenate):
            return _cat(*args, **(kwargs or {}))
        return args[0] + args[1] if func is torch.add and not kwargs else NotImplemented


def check_voxels(function: str, x: Any, dims: int | None = None) -> None:
    if not isinstance(x, VoxelTensor):
        raise TypeError(f"{function}: expected a VoxelTensor, not {type(x).__name__}")
    if dims is not None and len(x.spatial_shape) != dims:
        raise RuntimeError(f"{function}: expected a {dims}D grid, but the spatial_shape is {list(x.spatial_shape)}")
    # They may have been assigned since the tensor was made.
    _check_features(function, x)


def features_at(x: VoxelTensor, sites: Sites) -> Tensor:
    """At other sites of the same grid, with zeros where `x` has none."""
    rows = None if x.sites is sites else _rows_unless_equal(x.sites, sites)
    return x.features if rows is None else F.pad(x.features, (0, 0, 1, 0)).index_select(0, rows + 1)


def _check_features(function: str, x: VoxelTensor) -> None:
    features, keys = x.features, x.sites.keys
    if not isinstance(features, Tensor) or features.layout != torch.strided:
        found = features.layout if isinstance(features, Tensor) else type(features).__name__
        raise TypeError(f"{function}: features must be a dense tensor, not {found}")
    if features.dim() != 2 or features.shape[0] != keys.shape[0]:
        raise ValueError(
            f"{function}: features must have the size [{keys.shape[0]}, channels], a row for each site, "
            f"but got {list(features.shape)}"
        )
    if features.device != keys.device:
        raise RuntimeError(f"{function}: features are on {features.device}, but coords are on {keys.device}")


def _check_same_grid(function: str, first: VoxelTensor, second: VoxelTensor) -> None:
    check_voxels(function, first)
    check_voxels(function, second)
    if first.sites.grid != second.sites.grid or first.device != second.device:
        raise RuntimeError(f"{function}: the batch_size, spatial_shape and device must be equal: {first}, {second}")


def _cat(tensors: Sequence[VoxelTensor], dim: int = 0, *, axis: int | None = None) -> VoxelTensor:
    if (dim := dim if axis is None else axis) != 1:
        raise ValueError(f"cat: voxel tensors are joined along their channels, with dim=1, not dim={dim}")
    return VoxelTensor.cat(*tensors)


@between_graphs
def _checked_sites(coords: Any, spatial_shape: Any, batch_size: Any) -> Sites:
    return Sites.from_coords(coords, Grid.checked("VoxelTensor", batch_size, spatial_shape))


@between_graphs
def _check_same_sites(first: Sites, second: Sites) -> None:
    if len(first) != len(second) or first.union(second) is not first:
        raise RuntimeError(
            f"cat: the tensors must have the same sites, but their {len(first)} and {len(second)} differ"
        )


@between_graphs
def _rows_unless_equal(sites: Sites, wanted: Sites) -> Tensor | None:
    return None if sites.equals(wanted) else sites.rows_of(wanted.keys)


_union = between_graphs(Sites.union)


def _unflatten(leaves: Any, context: tuple[Sites, History]) -> VoxelTensor:
    """Without checks, since a tree map may put anything in a leaf."""
    x = object.__new__(VoxelTensor)
    (x.features,), (x.sites, x.history) = leaves, context
    return x


register_pytree_node(VoxelTensor, lambda x: ([x.features], (x.sites, x.history)), _unflatten)
