"""Tables of embeddings."""

from __future__ import annotations

import torch

from tilewright.nn.deferring import as_twin, is_foreign
from tilewright.ops.embedding import embedding
from tilewright.ops.embedding_bag import embedding_bag
from tilewright.runtime.pages import in_huge_pages


class Embedding(torch.nn.Embedding):
    def reset_parameters(self) -> None:
        in_huge_pages(self.weight.detach())
        super().reset_parameters()

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if is_foreign(self, input, of_ids=True):
            return as_twin(self, torch.nn.Embedding, input)
        return embedding(
            input, self.weight, self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        )


class EmbeddingBag(torch.nn.EmbeddingBag):
    """Like `torch.nn.EmbeddingBag`. `mode="max"` works with `sparse=True` too."""

    def reset_parameters(self) -> None:
        in_huge_pages(self.weight.detach())
        super().reset_parameters()

    def forward(
        self, input: torch.Tensor, offsets: torch.Tensor | None = None, per_sample_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        if is_foreign(self, input, of_ids=True):
            return as_twin(self, torch.nn.EmbeddingBag, input, offsets, per_sample_weights)
        return embedding_bag(
            input,
            self.weight,
            offsets,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.mode,
            self.sparse,
            per_sample_weights,
            self.include_last_offset,
            self.padding_idx,
        )
