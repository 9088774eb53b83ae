"""A DLRM, built from either engine's parts."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

import tilewright as tw
from tilewright.recipes.recipe import library_of
from tilewright.recipes.recsys.click_log.settings import ClickLogSettings, widths_of
from tilewright.recipes.recsys.vocabulary import Vocabulary
from tilewright.recipes.settings import Engine

_INIT_STD = 0.05


class Dlrm(torch.nn.Module):
    """The bottom MLP makes a vector of the amounts, and each table one of an id. The top MLP scores their products.

    From one seed, both engines start from the same weights. Torch's needs the `known` keys of each table.
    """

    pairs: Tensor

    def __init__(
        self,
        settings: ClickLogSettings,
        amounts: int,
        table_names: Sequence[str],
        known: Sequence[Tensor] | None,
        device: torch.device,
    ) -> None:
        super().__init__()
        engine, dim, vectors = settings.engine, settings.dim, 1 + len(table_names)
        tables = {name: tw.nn.HashEmbedding(dim, init_std=_INIT_STD, device=device) for name in table_names}
        self.tables = tw.nn.TableCollection(tables) if known is None else _Vocabularies(tables, known, device)
        rows, columns = torch.tril_indices(vectors, vectors, -1, device=device)
        self.register_buffer("pairs", rows * vectors + columns, persistent=False)
        top_widths = [dim + len(rows), *widths_of(settings.top_mlp)]
        self.bottom = _mlp(engine, [max(amounts, 1), *widths_of(settings.bottom_mlp), dim]).to(device)
        self.top = _mlp(engine, top_widths).append(library_of(engine).nn.Linear(top_widths[-1], 1)).to(device)
        self._bmm = torch.bmm if engine == Engine.TORCH else tw.ops.bmm

    def forward(self, amounts: Tensor, keys: Tensor) -> Tensor:
        """Each sample's logit. `keys` has a column for each table."""
        # Without amounts the bottom MLP learns one vector, whose products give each id an effect of its own.
        dense = self.bottom(amounts if amounts.shape[1] else amounts.new_ones(len(amounts), 1))
        rows = self.tables(dict(zip(self.tables, keys.T.contiguous().unbind(), strict=True)))
        vectors = torch.stack([dense, *rows.values()], 1)
        products = self._bmm(vectors, vectors.mT).flatten(1).index_select(1, self.pairs)
        return self.top(torch.cat([dense, products], 1)).squeeze(1)


class _Vocabularies(torch.nn.ModuleDict):
    """The twin of a `TableCollection`."""

    def __init__(
        self, tables: Mapping[str, tw.nn.HashEmbedding], known: Sequence[Tensor], device: torch.device
    ) -> None:
        named_keys = zip(tables, known, strict=True)
        super().__init__({name: Vocabulary(tables[name], keys.to(device)) for name, keys in named_keys})

    def forward(self, features: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: self[name](keys) for name, keys in features.items()}


def _mlp(engine: Engine, widths: Sequence[int]) -> torch.nn.Sequential:
    return torch.nn.Sequential(*(_linear_relu(engine, *sizes) for sizes in itertools.pairwise(widths)))


def _linear_relu(engine: Engine, inputs: int, outputs: int) -> torch.nn.Module:
    if engine == Engine.TORCH:
        return torch.nn.Sequential(torch.nn.Linear(inputs, outputs), torch.nn.ReLU(inplace=True))
    return torch.nn.Sequential(tw.nn.Linear(inputs, outputs, activation="relu"))
