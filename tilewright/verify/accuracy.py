"""The rule that every operator is held to."""

from __future__ import annotations

from dataclasses import dataclass

import torch

# float64 has nothing more exact to be compared with.
_FLOAT64_AGREEMENT = 1e-12
_PIECE = 2**15


@dataclass(frozen=True)
class Accuracy:
    """Largest errors against float64. Ours may be twice PyTorch's, plus one last place of the largest value."""

    ours: float = 0.0
    theirs: float = 0.0
    allowed: float = 0.0
    mismatch: str | None = None

    @property
    def share_of_allowed(self) -> float:
        return torch.inf if self.mismatch else self.ours / self.allowed if self.ours else 0.0

    @property
    def failure(self) -> str | None:
        if self.mismatch or self.ours <= self.allowed:
            return self.mismatch
        return f"our error is {self.ours:.3g}, and PyTorch's {self.theirs:.3g}"


def measure(ours: torch.Tensor, theirs: torch.Tensor, exact: torch.Tensor) -> Accuracy:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return Accuracy(mismatch=f"got {list(ours.shape)} of {ours.dtype}, not {list(theirs.shape)} of {theirs.dtype}")
    if not ours.numel():
        return Accuracy()
    # In pieces, because each step makes a float64 copy, and a large one would miss the caches and fault in new pages.
    pieces = zip(*(each.detach().reshape(-1).split(_PIECE) for each in (ours, theirs, exact)), strict=True)
    misplaced, our_error, their_error, largest = torch.stack([_maxima(*each) for each in pieces]).amax(0).tolist()
    if misplaced:
        return Accuracy(mismatch="NaN or infinity in the wrong places")
    info = torch.finfo(ours.dtype)
    last_place = (_FLOAT64_AGREEMENT if ours.dtype == torch.float64 else info.eps) * max(largest, info.tiny)
    return Accuracy(our_error, their_error, 2 * their_error + last_place)


def _maxima(ours: torch.Tensor, theirs: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """Whether a NaN or infinity is misplaced, both errors, and the size of the values, wherever those are finite."""
    rounded = exact.to(ours.dtype)
    sizes = [each.abs() for each in (ours.double() - exact, theirs.double() - exact, exact)]
    found = torch.stack([each.amax() for each in (*sizes, rounded.abs())])
    if found.isfinite().all():
        return torch.cat([found.new_zeros(1), found[:3]])
    finite = rounded.isfinite()
    in_place = torch.where(finite, ours.isfinite(), (ours == rounded) | (ours.isnan() & rounded.isnan()))
    return torch.stack([~in_place.all(), *(torch.where(finite, each, 0).nan_to_num(0, 0).amax() for each in sizes)])
