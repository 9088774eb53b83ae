"""Compare the cases with PyTorch in float64 on a real device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from tilewright.recipes.devices import nan_in_empty_tensors
from tilewright.verify import gpu_checks
from tilewright.verify.accuracy import Accuracy, measure
from tilewright.verify.case import Case, Maker, Size, evaluate, is_float


@dataclass(frozen=True)
class Outcome:
    """`accuracy` is that of the result or gradient that came closest to failing."""

    case: str
    dtype: torch.dtype
    aspect: str
    accuracy: Accuracy | None = None
    failure: str | None = None


def planned_checks(cases: Sequence[Case], device: torch.device) -> list[Callable[[], Outcome]]:
    aspects: dict[str, Callable[..., Accuracy | None]] = {}
    if device.type == "cuda":
        aspects = {"side stream": gpu_checks.on_side_stream, "CUDA graph": gpu_checks.in_cuda_graph}
        if torch.cuda.device_count() > 1:
            aspects["second card"] = gpu_checks.on_second_card
    checks = []
    for case in cases:
        if not case.compile_only:
            checks += [partial(_attempt, "values", compare, case, dtype, device) for dtype in case.dtypes]
        if case.size == Size.SMALL:
            chosen = (item for item in aspects.items() if item[0] != "CUDA graph" or not case.reads_values)
            checks += [partial(_attempt, *aspect, case, case.dtypes[0], device) for aspect in chosen]
    return list(checks)


def _attempt(
    aspect: str, check: Callable[..., Accuracy | None], case: Case, dtype: torch.dtype, device: torch.device
) -> Outcome:
    try:
        with case.precision_settings():
            accuracy = check(case, dtype, device)
    except Exception as error:
        # Whatever goes wrong belongs in the report, and the other cases should still run.
        return Outcome(case.name, dtype, aspect, failure=f"{type(error).__name__}: {error}")
    return Outcome(case.name, dtype, aspect, accuracy, accuracy.failure if accuracy else None)


class Comparison:
    """PyTorch's results for a case, against which ours can be measured any number of times."""

    def __init__(self, case: Case, dtype: torch.dtype, device: torch.device) -> None:
        self._case, self._dtype, self._device = case, dtype, device
        self._inputs = case.inputs(Maker(device, dtype))
        self._theirs = self._results(case.theirs, self._inputs)
        self._exact = self._results(case.theirs, [x.double() if is_float(x) else x for x in self._inputs])

    def _results(self, function: Callable[..., torch.Tensor], inputs: Sequence[Any]) -> list[torch.Tensor]:
        make = Maker(self._device, self._dtype, generator=torch.Generator().manual_seed(1))
        return evaluate(function, inputs, self._case.derivatives, make.like)

    def measure_ours(self) -> Accuracy:
        with nan_in_empty_tensors():
            ours = self._results(self._case.ours, self._inputs)
        accuracies = [measure(*each) for each in zip(ours, self._theirs, self._exact, strict=True)]
        return max(accuracies, key=lambda accuracy: accuracy.share_of_allowed)


def compare(case: Case, dtype: torch.dtype, device: torch.device) -> Accuracy:
    return Comparison(case, dtype, device).measure_ours()
