"""Compare the cases with PyTorch in float64 on a real device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from tilewright.cases.case import Case, Size, is_float
from tilewright.cases.maker import Maker
from tilewright.recipes.devices import nan_in_empty_tensors
from tilewright.verify import gpu_checks
from tilewright.verify.accuracy import Accuracy, averaged, measure, measure_typical

# The largest error of one draw of the inputs swings widely, ours and PyTorch's apart, and most in a small result. So a
# case is judged on means over draws, and gets more of them for as long as it uses over half of its allowance.
_SMALL_CASE_DRAWS, _MOST_DRAWS = 4, 16
_CLEAR_PASS = 0.5


@dataclass(frozen=True)
class Outcome:
    """`accuracy` is that of the result or gradient that came closest to failing."""

    case: str
    dtype: torch.dtype
    aspect: str
    accuracy: Accuracy | None = None
    failure: str | None = None


def planned_checks(cases: Sequence[Case], device: torch.device, seed: int = 0) -> list[Callable[[], Outcome]]:
    aspects: dict[str, Callable[..., Accuracy | None]] = {}
    if device.type == "cuda":
        aspects = {"side stream": gpu_checks.on_side_stream, "CUDA graph": gpu_checks.in_cuda_graph}
        if torch.cuda.device_count() > 1:
            aspects["second card"] = gpu_checks.on_second_card
    checks, values = [], partial(compare, seed=seed)
    for case in cases:
        if not case.compile_only:
            checks += [partial(_attempt, "values", values, case, dtype, device) for dtype in case.dtypes]
        if case.size == Size.SMALL:
            chosen = (item for item in aspects.items() if item[0] != "CUDA graph" or not case.reads_values)
            checks += [partial(_attempt, *aspect, case, case.dtypes[0], device) for aspect in chosen]
    return list(checks)


def _attempt(
    aspect: str, check: Callable[..., Accuracy | None], case: Case, dtype: torch.dtype, device: torch.device
) -> Outcome:
    try:
        with case.settings():
            accuracy = check(case, dtype, device)
    except Exception as error:
        # Whatever goes wrong belongs in the report, and the other cases should still run.
        return Outcome(case.name, dtype, aspect, failure=f"{type(error).__name__}: {error}")
    return Outcome(case.name, dtype, aspect, accuracy, accuracy.failure if accuracy else None)


class Draw:
    """Random inputs for a case and PyTorch's results, against which ours can be measured any number of times."""

    def __init__(self, case: Case, dtype: torch.dtype, device: torch.device, number: int) -> None:
        self._case, self._dtype, self._device, self._number = case, dtype, device, number
        self._inputs = case.inputs(self._maker(2 * number))
        self._theirs = self._results(case.theirs, self._inputs)
        self._exact = self._results(case.theirs, [x.double() if is_float(x) else x for x in self._inputs])

    def measure_ours(self) -> list[Accuracy]:
        """Two measures for the result and for each gradient."""
        with nan_in_empty_tensors():
            ours = self._results(self._case.ours, self._inputs)
        results = zip(ours, self._theirs, self._exact, strict=True)
        return [kind(*each) for each in results for kind in (measure, measure_typical)]

    def _maker(self, seed: int) -> Maker:
        return Maker(self._device, self._dtype, generator=torch.Generator().manual_seed(seed))

    def _results(self, function: Callable[..., torch.Tensor], inputs: Sequence[Any]) -> list[torch.Tensor]:
        return self._case.evaluate(function, inputs, self._maker(2 * self._number + 1).like)


def judge(draw: Callable[[int], Draw], fewest_draws: int = 1) -> Accuracy:
    """The measure that comes closest to failing. `draw` gives the draw of that number."""
    measured = []
    for number in range(_MOST_DRAWS):
        measured.append(draw(number).measure_ours())
        worst = max(map(averaged, zip(*measured, strict=True)), key=lambda accuracy: accuracy.share_of_allowed)
        is_clear = worst.share_of_allowed <= _CLEAR_PASS and len(measured) >= fewest_draws
        # No further draws could bring so large a mean back within the allowance.
        is_hopeless = worst.share_of_allowed > _MOST_DRAWS and len(measured) >= _SMALL_CASE_DRAWS
        if is_clear or is_hopeless or worst.mismatch:
            break
    return worst


def compare(case: Case, dtype: torch.dtype, device: torch.device, seed: int = 0) -> Accuracy:
    fewest_draws = _SMALL_CASE_DRAWS if case.size == Size.SMALL else 1
    return judge(lambda number: Draw(case, dtype, device, seed * _MOST_DRAWS + number), fewest_draws)
