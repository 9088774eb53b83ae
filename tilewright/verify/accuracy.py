"""The rule that every operator is held to."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch

# float64 has nothing more exact to be compared with.
_FLOAT64_AGREEMENT = 1e-12
_PIECE = 2**15


@dataclass(frozen=True)
class Accuracy:
    """Errors against float64. Ours may be twice PyTorch's, plus one last place of the values."""

    ours: float = 0.0
    theirs: float = 0.0
    allowed: float = 0.0
    mismatch: str | None = None
    kind: str = "error"

    @property
    def share_of_allowed(self) -> float:
        return torch.inf if self.mismatch else self.ours / self.allowed if self.ours else 0.0

    @property
    def failure(self) -> str | None:
        if self.mismatch or self.ours <= self.allowed:
            return self.mismatch
        return f"our {self.kind} is {self.ours:.3g}, and PyTorch's {self.theirs:.3g}"


def measure(ours: torch.Tensor, theirs: torch.Tensor, exact: torch.Tensor) -> Accuracy:
    """The largest errors, and a last place of the largest value."""
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return Accuracy(mismatch=f"got {list(ours.shape)} of {ours.dtype}, not {list(theirs.shape)} of {theirs.dtype}")
    if not ours.numel():
        return Accuracy()
    pieces = _pieces(ours, theirs, exact)
    misplaced, our_error, their_error, largest = torch.stack([_maxima(*each) for each in pieces]).amax(0).tolist()
    if misplaced:
        return Accuracy(mismatch="NaN or infinity in the wrong places")
    return Accuracy(our_error, their_error, _allowed(their_error, largest, ours.dtype))


def measure_typical(ours: torch.Tensor, theirs: torch.Tensor, exact: torch.Tensor) -> Accuracy:
    """Root mean squares, which show a loss in every element that stays under the largest value's last place."""
    if not ours.numel() or ours.shape != theirs.shape:
        return Accuracy()
    squares = torch.stack([_sums_of_squares(*each) for each in _pieces(ours, theirs, exact)]).sum(0)
    our_error, their_error, size = (squares / ours.numel()).sqrt().tolist()
    return Accuracy(our_error, their_error, _allowed(their_error, size, ours.dtype), kind="root-mean-square error")


def averaged(draws: Sequence[Accuracy]) -> Accuracy:
    """Of one result over several draws of the inputs. A mismatch in any of them stands."""
    if mismatched := [draw for draw in draws if draw.mismatch]:
        return mismatched[0]
    ours, theirs, allowed = (fmean(getattr(draw, name) for draw in draws) for name in ("ours", "theirs", "allowed"))
    return Accuracy(ours, theirs, allowed, kind=draws[0].kind)


def _allowed(their_error: float, size: float, dtype: torch.dtype) -> float:
    info = torch.finfo(dtype)
    return 2 * their_error + (_FLOAT64_AGREEMENT if dtype == torch.float64 else info.eps) * max(size, info.tiny)


def _pieces(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Each step makes a float64 copy, and a large one would miss the caches and fault in new pages."""
    return zip(*(each.detach().reshape(-1).split(_PIECE) for each in tensors), strict=True)


def _sums_of_squares(ours: torch.Tensor, theirs: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """Of both errors and of the values. `measure` judges what is not finite."""
    terms = torch.stack([ours.double() - exact, theirs.double() - exact, exact])
    return terms.nan_to_num_(0, 0, 0).square_().sum(1)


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
