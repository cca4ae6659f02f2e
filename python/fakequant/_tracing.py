"""Lets torch.compile trace code that parses text in the native module, with no import of torch."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

R = TypeVar("R")

# The attributes of every such function. fakequant.torch adds the one that its compiler looks for.
MARKS: dict[str, Any] = {}
# Whether a compiler is at work that cannot list a `__dict__`. fakequant.torch may replace it.
is_old_compiler: Callable[[], bool] = bool


def constant(function: Callable[..., R]) -> Callable[..., R]:
    """Caches a pure function of plain values. torch.compile calls it rather than tracing it."""

    @functools.lru_cache(maxsize=1024)
    def attempt(*arguments: object) -> tuple[Any, str | None]:
        try:
            return function(*arguments), None
        except ValueError as error:
            return None, str(error)

    def _fakequant_constant(*arguments: object) -> tuple[Any, str | None]:
        return attempt(*arguments)

    _fakequant_constant.__dict__ = MARKS

    def call(*arguments: object) -> R:
        result: R
        result, error = _fakequant_constant(*arguments)
        if error is not None:
            # Raised in traced code, or the compiler would report it as a fault of its own.
            raise ValueError(error)
        return result

    return call


def fill(instance: object, attributes: Iterable[tuple[str, object]]) -> None:
    """For a frozen dataclass. The compiler of torch 2.11 cannot list a dict from `constant`."""
    for name, value in attributes:
        object.__setattr__(instance, name, value)
