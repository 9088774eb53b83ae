"""Embeddings that serve an exported hash table from its files."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tilewright import ops
from tilewright.checkpoint.tables.serving import Served, open_served
from tilewright.nn.hash_embedding import check_bag_mode
from tilewright.runtime.torch_private import disable_dynamo
from tilewright.tables.table import as_keys


class MappedEmbedding(torch.nn.Module):
    """Serves the table `name` of a folder that `FlexCheckpoint.export_tables` wrote, as it would be in `eval()`.

    The rows are mapped, so processes share them and only those in use need memory. The result is on the keys' device.
    With `verify`, opening and refreshing read all the files once, to compare their checksums.
    """

    _like: Tensor

    def __init__(self, path: str | os.PathLike[str], name: str | None = None, *, verify: bool = True) -> None:
        super().__init__()
        self.path, self.verify = Path(path).expanduser().absolute(), verify
        self._table = open_served(self.path, name, verify)
        self.name, self.embedding_dim = self._table.name, self._table.width
        # It has no elements, and only follows the casts of the model.
        self.register_buffer("_like", torch.empty(0, dtype=self._table.dtype), persistent=False)

    def __len__(self) -> int:
        return len(self._table.rows.keys)

    def __bool__(self) -> bool:
        # Torch and users ask `if module:`, and an empty table is still a module.
        return True

    def __getstate__(self) -> dict[str, Any]:
        """A copy maps the folder anew."""
        return {name: value for name, value in super().__getstate__().items() if name != "_table"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.refresh()

    def refresh(self) -> None:
        """Take up the latest export. Other threads may go on looking up, and a failure changes nothing."""
        table = open_served(self.path, self.name, self.verify)
        if table.width != self.embedding_dim:
            raise ValueError(f"The table in {self.path} now has the width {table.width}, not {self.embedding_dim}")
        self._table = table

    def keys(self) -> Tensor:
        """The keys that have a row, ascending."""
        return self._table.rows.keys.clone()

    @disable_dynamo
    def forward(self, input: Tensor) -> Tensor:
        return self._rows_of(self._table, as_keys(input)).view(*input.shape, self.embedding_dim)

    def _rows_of(self, table: Served, keys: Tensor) -> Tensor:
        return table.read(keys.flatten().contiguous().cpu(), self._like.dtype).to(keys.device)

    def extra_repr(self) -> str:
        return f"{str(self.path)!r}, {self.name!r}, dim={self.embedding_dim}, keys={len(self)}"


class MappedEmbeddingBag(MappedEmbedding):
    """`HashEmbeddingBag` over the rows of a `MappedEmbedding`. `mode` is by default that of the exported bag."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        name: str | None = None,
        *,
        mode: str | None = None,
        include_last_offset: bool | None = None,
        verify: bool = True,
    ) -> None:
        if mode is not None:
            check_bag_mode(mode)
        super().__init__(path, name, verify=verify)
        self.mode = mode or self._table.mode
        self.include_last_offset = (
            self._table.include_last_offset if include_last_offset is None else include_last_offset
        )

    @disable_dynamo
    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        table, keys = self._table, as_keys(input)
        # Row 0 stands for padding, and each key has a row of its own after it.
        rows = self._rows_of(table, torch.cat([keys.new_zeros(1), keys.flatten()]))
        numbers = torch.arange(1, len(rows), device=keys.device).view(keys.shape)
        return ops.embedding_bag(
            numbers if table.padding_key is None else numbers.masked_fill_(keys == table.padding_key, 0),
            rows,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=None if table.padding_key is None else 0,
        )
