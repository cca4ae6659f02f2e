"""A quantizer's ranges apart from its kind of observer, and changes that are all or nothing."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from .. import _core
from .._tensors.arrays import Array
from . import pins
from .quantizer import NOTHING_PENDING, STATE, STORED, Quantizer
from .settings import Settings

_LARGEST = np.finfo(np.float32).max


class Ranges(NamedTuple):
    # Laid out as a quantizer's `range`.
    extremes: Array
    # For each group, whether it has seen data.
    seen: Array


def ranges_of(observer: str, state: dict[str, Array]) -> Ranges:
    """Those that evaluation uses, though an optimizer may have put anything in the state."""
    copy = {name: np.array(state[name], order="C") for name in STORED}
    copy["pending"] = np.full_like(copy["range"], NOTHING_PENDING)
    _core.fold(copy["pending"], observer, tuple(copy[name] for name in STATE), None)
    return Ranges(np.fmin(np.fmax(copy["range"], 0), _LARGEST), state["count"] > 0)


def blank_state(settings: Settings, observer: str, groups: int) -> dict[str, Array]:
    shapes = settings.state_shapes(observer, groups)
    state = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    state["pending"].fill(NOTHING_PENDING)
    return state


def state_from(settings: Settings, observer: str, ranges: Ranges) -> dict[str, Array]:
    """That of an observer whose next update goes on from `ranges`."""
    extremes = np.where(ranges.seen, ranges.extremes, 0).astype(np.float64)
    count = _core.starting_count(settings.rule(observer))
    state = blank_state(settings, observer, len(ranges.seen))
    state["range"][:] = np.minimum(extremes, _LARGEST)
    state["count"][:] = count * ranges.seen
    state["history"][0] = np.minimum(count * extremes, _LARGEST)
    # A learned range waits for a value that is not 0.
    state["share"][:] = np.atleast_2d(extremes).any(0) if observer == "learned" else ranges.seen
    return state


def start_from(quantizer: Quantizer, ranges: Ranges) -> None:
    """Replaces all that the observer has seen."""
    quantizer._write_state(state_from(quantizer._settings, quantizer._observer, ranges))


def clear(quantizer: Quantizer) -> None:
    """Forgets all data. The size stays, since a graph that is already built relies on it."""
    groups = quantizer._groups()
    quantizer._write_state(blank_state(quantizer._settings, quantizer._observer, groups))


@contextmanager
def all_or_nothing(quantizers: Iterable[Quantizer]) -> Iterator[None]:
    """Puts the quantizers back as they were if anything is raised, Ctrl-C included."""
    before = [(each, dict(vars(each)), each._read_state(), pins.read(each)) for each in quantizers]
    try:
        yield
    except GeneratorExit:
        # Ctrl-C came just after the block had succeeded, and this is collected at any time since.
        raise
    except BaseException:
        for quantizer, attributes, state, pinned in before:
            pins.write(quantizer, pinned)
            # These two lay out the state.
            quantizer._held = attributes.get("_held", False)
            quantizer._replan(attributes["_settings"])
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
