"""The integer arithmetic inside `${...}`."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Mapping

from tilewright.checkpoint.errors import CheckpointError

MAX_DIGITS = 18  # so that every number fits an int64
MAX_FORMULA_LENGTH = 100
VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

_SYMBOL = re.compile(rf"[0-9]+|{VARIABLE.pattern}|//|\S")
_OPERATORS: dict[str, tuple[int, Callable[[int, int], int]]] = {
    "+": (1, operator.add),
    "-": (1, operator.sub),
    "*": (2, operator.mul),
    "//": (2, operator.floordiv),
    "%": (2, operator.mod),
}


def is_number(text: str) -> bool:
    """`str.isdigit` alone would accept '²'."""
    return len(text) <= MAX_DIGITS and text.isascii() and text.isdigit()


def parse_integer(text: str) -> int:
    if not re.fullmatch(r"[+-]?[0-9]+", text):
        raise CheckpointError(f"expected a whole number, got {text!r}")
    if not is_number(text.lstrip("+-")):
        raise CheckpointError(f"a number may have at most {MAX_DIGITS} digits")
    return int(text)


class Formula:
    """Numbers and variables, joined by `+ - * // %` and parentheses."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_FORMULA_LENGTH:
            raise CheckpointError(f"the inside of ${{...}} may have at most {MAX_FORMULA_LENGTH} characters")
        self.text = f"${{{text}}}"
        self._postfix = self._to_postfix(_SYMBOL.findall(text))
        self.variables = {step for step in self._postfix if isinstance(step, str) and step not in _OPERATORS}

    def evaluate(self, numbers: Mapping[str, str]) -> int:
        stack: list[int] = []
        for step in self._postfix:
            if isinstance(step, int):
                stack.append(step)
            elif step in _OPERATORS:
                right = stack.pop()
                if right == 0 and step in ("//", "%"):
                    raise CheckpointError(f"{self.text} divides by zero")
                stack[-1] = _OPERATORS[step][1](stack[-1], right)
            else:
                stack.append(int(numbers[step]))
        if stack[0] < 0:
            raise CheckpointError(f"{self.text} is negative ({stack[0]})")
        if stack[0] >= 10**MAX_DIGITS:
            raise CheckpointError(f"{self.text} has more than {MAX_DIGITS} digits")
        return stack[0]

    def _to_postfix(self, symbols: list[str]) -> list[int | str]:
        malformed = CheckpointError(f"cannot read {self.text}: use names, whole numbers, + - * // % and parentheses")
        steps: list[int | str] = []
        waiting: list[str] = []
        wants_value = True
        for symbol in symbols:
            if wants_value and symbol == "(":
                waiting.append(symbol)
            elif wants_value and (symbol[0] in "0123456789" or VARIABLE.fullmatch(symbol)):
                steps.append(parse_integer(symbol) if symbol.isdigit() else symbol)
                wants_value = False
            elif not wants_value and symbol == ")" and "(" in waiting:
                while (top := waiting.pop()) != "(":
                    steps.append(top)
            elif not wants_value and symbol in _OPERATORS:
                while waiting and waiting[-1] != "(" and _OPERATORS[waiting[-1]][0] >= _OPERATORS[symbol][0]:
                    steps.append(waiting.pop())
                waiting.append(symbol)
                wants_value = True
            else:
                raise malformed
        if wants_value or "(" in waiting:
            raise malformed
        return [*steps, *reversed(waiting)]
