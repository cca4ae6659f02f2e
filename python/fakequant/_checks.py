"""Checks of plain Python arguments. Each error names the argument."""

import numbers
import operator
from typing import Any

import numpy as np

_FLAGS = (bool, np.bool_)


def wrong_type(name: str, allowed: str, value: object) -> TypeError:
    return TypeError(f"{name} must be {allowed}, got {type(value).__name__}")


def integer(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise wrong_type(name, "an integer", value)
    # operator.index would pin an integer that torch.compile holds as a symbol.
    number: Any = value
    result: int = number if type(number) is int else operator.index(number)
    if not least <= result <= most:
        raise ValueError(f"{name} must be from {least} to {most}, got {result}")
    return result


def flag(name: str, value: object) -> bool:
    if not isinstance(value, _FLAGS):
        raise wrong_type(name, "True or False", value)
    return bool(value)


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise wrong_type(name, "a string", value)
    return value


def real(name: str, value: Any) -> float:
    """Takes Python's and NumPy's numbers, and any framework's tensor of one."""
    if isinstance(value, bool | np.complexfloating) or not hasattr(value, "__float__"):
        raise wrong_type(name, "a real number", value)
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} must be finite, got an integer beyond float64") from None
    except (TypeError, ValueError, RuntimeError) as error:
        raise wrong_type(name, "one real number", value) from error
