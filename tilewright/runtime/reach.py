"""The tensors that a kernel reaches through addresses which it loads from another tensor."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

_REACH = "tilewright_reach"


def set_reach(addresses: Tensor, tensors: Sequence[Tensor]) -> None:
    """Keeps them alive, and shows them to checked mode and to the audit."""
    setattr(addresses, _REACH, tensors)


def reach_of(addresses: Tensor) -> Sequence[Tensor]:
    return getattr(addresses, _REACH, ())
