"""Builders of attention masks. They take memory for a mask's entries, and never for all of its positions."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.ops.checks import is_integer
from tilewright.ops.sparse import pattern_indices
from tilewright.ops.sparse.attention_layouts import lay_out
from tilewright.ops.sparse.formats import pattern_of
from tilewright.ops.sparse.pattern import Pattern, rows_of, trusted_pattern

Device = torch.device | str | int | None


class AttentionMask(Pattern):
    """A pattern of (queries, keys) that is ready for `attention`. `|` and `&` combine it with other masks."""

    def __or__(self, other: Pattern | Tensor) -> AttentionMask:
        return _from_positions(self._positions_with(other).unique(), self.shape)

    def __and__(self, other: Pattern | Tensor) -> AttentionMask:
        found, counts = self._positions_with(other).unique(return_counts=True)
        return _from_positions(found[counts == 2], self.shape)

    __ror__, __rand__ = __or__, __and__

    def to(self, device: torch.device | str | int) -> AttentionMask:
        crow = self.crow_indices.to(device)
        return self if crow is self.crow_indices else _mask(crow, self.col_indices.to(device), self.shape)

    def _positions_with(self, other: Pattern | Tensor) -> Tensor:
        other = pattern_of("AttentionMask", "the other mask", other)
        if other.shape != self.shape or other.device != self.device:
            raise RuntimeError(f"Masks must have one shape and device to be combined, but got {self} and {other}")
        return torch.cat([pattern_indices.positions(rows_of(each)) for each in (self, other)])


def causal_mask(length: int, *, key_length: int | None = None, offset: int = 0, device: Device = None) -> AttentionMask:
    """A query sees the keys up to its own position. Query `i` is at position `i + offset` among the keys."""
    positions, keys = _query_positions("causal_mask", length, key_length, offset, device)
    return _from_ranges(torch.zeros_like(positions), positions + 1, keys)


def sliding_window_mask(
    length: int,
    window: int,
    *,
    causal: bool = False,
    key_length: int | None = None,
    offset: int = 0,
    device: Device = None,
) -> AttentionMask:
    """A query sees the keys less than `window` from its position. If `causal`, that is itself and `window - 1` more."""
    positions, keys = _query_positions("sliding_window_mask", length, key_length, offset, device)
    window = min(_integer("sliding_window_mask", "window", window, 1), len(positions) + keys + abs(offset))
    return _from_ranges(positions - window + 1, positions + (1 if causal else window), keys)


def global_token_mask(
    length: int,
    tokens: int | Sequence[int] | Tensor,
    *,
    causal: bool = False,
    key_length: int | None = None,
    offset: int = 0,
    device: Device = None,
) -> AttentionMask:
    """Every query sees the tokens at these positions, and they see every key. A number means that many first tokens."""
    positions, keys = _query_positions("global_token_mask", length, key_length, offset, device)
    tokens = _global_positions(tokens, keys).to(positions.device)
    rows, columns = torch.arange(length, device=tokens.device), torch.arange(keys, device=tokens.device)
    is_global = torch.isin(positions, tokens)
    pairs = torch.cat([torch.cartesian_prod(rows[~is_global], tokens), torch.cartesian_prod(rows[is_global], columns)])
    row, column = (pairs[pairs[:, 1] <= pairs[:, 0] + offset] if causal else pairs).T
    return _from_positions((row * keys + column).sort().values, (len(rows), keys))


def _global_positions(tokens: Any, keys: int) -> Tensor:
    if not isinstance(tokens, Sequence) and not getattr(tokens, "ndim", 0):
        count = _integer("global_token_mask", "tokens", tokens, 0)
        if count > keys:
            raise ValueError(f"global_token_mask: {count} global tokens do not fit in {keys} keys")
        return torch.arange(count)
    found = torch.as_tensor(tokens)
    if found.dim() != 1 or (len(found) and (found.is_floating_point() or found.dtype == torch.bool)):
        raise TypeError("global_token_mask: tokens must be a count, or integer positions in one dimension")
    found = found.long().unique()
    if len(outside := found[(found < 0) | (found >= keys)]):
        raise IndexError(f"global_token_mask: the position {int(outside[0])} is outside {keys} keys")
    return found


def _integer(function: str, name: str, value: Any, least: int | None = None) -> int:
    if not is_integer(value):
        raise TypeError(f"{function}: {name} must be an int, not {type(value).__name__}")
    if least is not None and value < least:
        raise ValueError(f"{function}: {name} must be at least {least}, not {value}")
    return operator.index(value)


def _query_positions(
    function: str, length: int, key_length: int | None, offset: int, device: Device
) -> tuple[Tensor, int]:
    """Each query's position among the keys, and the number of keys."""
    length = _integer(function, "length", length, 0)
    keys = length if key_length is None else _integer(function, "key_length", key_length, 0)
    return torch.arange(length, device=device) + _integer(function, "offset", offset), keys


def _from_ranges(starts: Tensor, stops: Tensor, keys: int) -> AttentionMask:
    starts = starts.clamp(0, keys)
    counts = stops.clamp(0, keys) - starts
    crow = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    shifts = (starts - crow[:-1]).repeat_interleave(counts)
    return _mask(crow, shifts.add_(torch.arange(len(shifts), device=crow.device)), (len(starts), keys))


def _from_positions(positions: Tensor, shape: tuple[int, ...]) -> AttentionMask:
    """They are sorted and distinct, and count along the rows."""
    return _mask(*pattern_indices.from_positions(positions, shape, torch.int64))


def _mask(crow: Tensor, col: Tensor, shape: tuple[int, ...]) -> AttentionMask:
    mask = object.__new__(AttentionMask)
    vars(mask).update(vars(trusted_pattern(crow, col, shape)))
    # Now, because compiled code could not keep it.
    lay_out(mask)
    return mask
