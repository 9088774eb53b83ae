"""The rule that every operator is held to."""

from __future__ import annotations

from dataclasses import dataclass

import torch

# float64 has nothing more exact to be compared with.
_FLOAT64_AGREEMENT = 1e-12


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
    rounded = exact.to(ours.dtype)
    finite = rounded.isfinite()
    if not torch.where(finite, ours.isfinite(), (ours == rounded) | (ours.isnan() & rounded.isnan())).all():
        return Accuracy(mismatch="NaN or infinity in the wrong places")
    if not finite.any():
        return Accuracy()

    def largest(values: torch.Tensor) -> float:
        return torch.where(finite, values, 0).abs().nan_to_num(0, 0).max().item()

    info = torch.finfo(ours.dtype)
    last_place = (_FLOAT64_AGREEMENT if ours.dtype == torch.float64 else info.eps) * max(largest(exact), info.tiny)
    their_error = largest(theirs.double() - exact)
    return Accuracy(largest(ours.double() - exact), their_error, 2 * their_error + last_place)
