"""A hash table's twin on stock PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from tilewright.nn import HashEmbedding
from tilewright.runtime.torch_private import disable_dynamo


class Vocabulary(torch.nn.Module):
    """Torch's embedding over a fixed set of keys, with the rows that `table` gives them. Other keys read zeros."""

    keys: Tensor

    def __init__(self, table: HashEmbedding, keys: Tensor) -> None:
        super().__init__()
        self.register_buffer("keys", keys.unique())
        with torch.no_grad():
            rows = torch.nn.functional.pad(table(self.keys), (0, 0, 1, 0))
        self.embedding = torch.nn.Embedding.from_pretrained(rows, freeze=False, padding_idx=0, sparse=True)

    # A compiled graph cannot give a sparse gradient.
    @disable_dynamo
    def forward(self, keys: Tensor) -> Tensor:
        places = torch.searchsorted(self.keys, keys).clamp(max=len(self.keys) - 1)
        return self.embedding(torch.where(self.keys[places] == keys, places + 1, 0))
