"""Checks of arguments, with errors that name them."""

import math
import numbers
from collections.abc import Sequence

INT32_MAX = 2**31 - 1
FLOAT32_MAX = 3.4e38


def integer(name: str, value: object, low: int, high: int = INT32_MAX) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    _check_range(name, int(value), low, high)
    return int(value)


def number(name: str, value: object, low: float = -FLOAT32_MAX, high: float = FLOAT32_MAX) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    # An integer may be too large for a float.
    exact = int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(exact, float) and not math.isfinite(exact):
        raise ValueError(f"{name} must be finite, not {value}")
    _check_range(name, exact, low, high)
    return float(value)


def choice(name: str, value: object, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return value


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if value < low:
        raise ValueError(f"{name} must be at least {low}, not {value}")
    if value > high:
        raise ValueError(f"{name} must be at most {high}, not {value}")
