"""Keep the layouts of attention masks, which cost more to build than to use.

A pattern never changes, so it holds its own. A tensor can change unseen, so it is recognised by its indices' values.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.kernels.sparse.attention_layout import build_layout
from tilewright.ops.sparse.formats import pattern_of
from tilewright.ops.sparse.pattern import Pattern

Layout = list[Tensor]

_MOST_REMEMBERED, _MOST_REMEMBERED_BYTES = 32, 2**28
# A pattern may lead several lists of masks.
_MOST_LISTS = 4


class _Remembered(NamedTuple):
    description: tuple[Any, ...]
    indices: list[Tensor]
    layout: Layout


_recent: list[_Remembered] = []
_changing = threading.Lock()


def indices_of(masks: Sequence[Any]) -> list[Tensor]:
    found: list[Tensor] = []
    for mask in masks:
        if isinstance(mask, Pattern):
            found += [mask.crow_indices, mask.col_indices]
        elif mask.layout == torch.sparse_csr:
            found += [mask.crow_indices(), mask.col_indices()]
        else:
            found.append(mask._indices())
    return found


def held_layout(patterns: Sequence[Pattern]) -> Layout | None:
    """The layout that the first pattern holds for this list, if any. Dynamo traces through this."""
    for others, layout in patterns[0]._attention_layouts:
        if len(others) == len(patterns) - 1 and all(others[i] is patterns[i + 1] for i in range(len(others))):
            return layout
    return None


def layout_of(masks: Sequence[Any], count: int) -> Layout:
    """For patterns or sparse tensors that hold `count` matrices in all."""
    sizes = (count, *masks[0].shape[-2:])

    def build() -> Layout:
        return _built(indices_of([pattern_of("attention", "mask", mask) for mask in masks]), sizes)

    if not all(isinstance(mask, Pattern) for mask in masks):
        return _recall((sizes, [tuple(mask.shape) for mask in masks]), indices_of(masks), build)
    if (layout := held_layout(masks)) is None:
        layout = layout_of_indices(indices_of(masks), *sizes)
        _hold(masks, layout)
    return layout


def lay_out(pattern: Pattern) -> None:
    """Give a new pattern of one matrix its layout, and keep nothing that would outlive it."""
    _hold([pattern], _built(indices_of([pattern]), (1, *pattern.shape)))


def _hold(patterns: Sequence[Any], layout: Layout) -> None:
    held = patterns[0]._attention_layouts
    patterns[0]._attention_layouts = ((tuple(patterns[1:]), layout), *held)[:_MOST_LISTS]


def layout_of_indices(indices: Sequence[Tensor], count: int, queries: int, keys: int) -> Layout:
    """For the indices of patterns that hold no layout: compiled code cannot give them one, and copies have none."""
    sizes = count, queries, keys
    return _recall((sizes,), indices, lambda: _built(indices, sizes))


def _built(indices: Sequence[Tensor], sizes: tuple[int, ...]) -> Layout:
    # A later call may have to save it for the backward pass.
    with torch.inference_mode(False):
        return build_layout(list(zip(indices[::2], indices[1::2], strict=True)), *sizes)


def _recall(facts: tuple[Any, ...], indices: Sequence[Tensor], build: Callable[[], Layout]) -> Layout:
    description = facts, [(each.shape, each.dtype, each.device) for each in indices]
    for found in list(_recent):
        if found.description == description and all(map(torch.equal, found.indices, indices)):
            break
    else:
        found = _Remembered(description, [each.clone() for each in indices], build())
    with _changing:
        _recent[:] = [found, *(each for each in _recent if each is not found)][:_MOST_REMEMBERED]
        while len(_recent) > 1 and _remembered_bytes() > _MOST_REMEMBERED_BYTES:
            _recent.pop()
    return found.layout


def _remembered_bytes() -> int:
    return sum(tensor.nbytes for each in _recent for tensor in (*each.indices, *each.layout))
