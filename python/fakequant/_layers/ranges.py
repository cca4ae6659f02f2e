"""A quantizer's ranges apart from its kind of observer, and changes that are all or nothing."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from .. import _core
from .._files import Array
from .quantizer import NOTHING_PENDING, STATE, Quantizer, find_quantizers

_LARGEST = np.finfo(np.float32).max


class Ranges(NamedTuple):
    # Laid out as a quantizer's `range`.
    extremes: Array
    # For each group, whether it has seen data.
    seen: Array


def with_state(named_layers: Iterable[tuple[str, Any]]) -> dict[str, Quantizer]:
    """The quantizers that have room for ranges. A shared one goes by its first name."""
    first: dict[int, tuple[str, Quantizer]] = {}
    for name, quantizer in find_quantizers(named_layers).items():
        first.setdefault(id(quantizer), (name, quantizer))
    return {name: each for name, each in first.values() if each._observer != "dynamic"}


def _is_zero(extremes: Array) -> Array:
    return np.asarray(~np.atleast_2d(extremes).any(axis=0))


def ranges_of(quantizer: Quantizer, state: dict[str, Array]) -> Ranges:
    """Those that evaluation uses, though an optimizer may have put anything in the state."""
    copy = {name: np.array(state[name]) for name in STATE}
    nothing = np.full_like(copy["pending"], NOTHING_PENDING)
    _core.fold(nothing, quantizer._observer, tuple(copy.values()), None)
    return Ranges(np.fmin(np.fmax(copy["range"], 0), _LARGEST), state["count"] > 0)


def _blank(quantizer: Quantizer, groups: int) -> dict[str, Array]:
    shapes = quantizer._state_shapes(groups)
    state = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    state["pending"].fill(NOTHING_PENDING)
    return state


def start_from(quantizer: Quantizer, ranges: Ranges) -> None:
    """Replaces all that the observer has seen, so that its next update goes on from `ranges`."""
    seen = ranges.seen
    if quantizer._observer == "learned":
        # As in training, it waits for a value that is not 0.
        seen = seen & ~_is_zero(ranges.extremes)
    extremes = np.where(seen, ranges.extremes, 0).astype(np.float64)
    count, _ = _core.OBSERVERS[quantizer._observer]
    state = _blank(quantizer, len(seen))
    state["range"][:] = np.minimum(extremes, _LARGEST)
    state["count"][:] = count * seen
    state["history"][0] = np.minimum(count * extremes, _LARGEST)
    quantizer._write_state(state)


def clear(quantizer: Quantizer) -> None:
    """Forgets all data. The size stays, since a graph that is already built relies on it."""
    quantizer._write_state(_blank(quantizer, quantizer._groups()))


@contextmanager
def all_or_nothing(quantizers: Iterable[Quantizer]) -> Iterator[None]:
    """Puts the quantizers back as they were if anything is raised, Ctrl-C included."""
    before = [(each, dict(vars(each)), each._read_state()) for each in quantizers]
    try:
        yield
    except GeneratorExit:
        # Ctrl-C came just after the block had succeeded, and this is collected at any time since.
        raise
    except BaseException:
        for quantizer, attributes, state in before:
            for name in vars(quantizer).keys() - attributes.keys():
                del vars(quantizer)[name]
            vars(quantizer).update(attributes)
            if state:
                quantizer._write_state(state)
        raise


@contextmanager
def naming(action: str, layer: str) -> Iterator[None]:
    """Adds the layer's name to a ValueError."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot {action} {layer or 'the layer'}: {error}") from None
