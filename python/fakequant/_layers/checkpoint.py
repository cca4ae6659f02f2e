"""A quantizer's entries in a checkpoint, and every migration of them.

Version 1 is `range`, `count` and `history`. Version 2 adds `share` and the header. Version 3 is
only for a pinned quantizer: it adds the pins, and their scheme's characters end the header.
Version 4 is only for a rotated one: the rotation comes before any such characters.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from .. import _core
from .._scheme import Scheme, as_scheme
from .._tensors.arrays import Array
from .._tensors.scales import Scales
from . import pins
from .quantizer import PINNED, STORED, Quantizer
from .ranges import blank_state, ranges_of, state_from
from .rotation import Rotation
from .settings import Settings

VERSION = 4
# Under this name PyTorch's tools expect an entry that is no parameter or buffer.
HEADER = "_extra_state"
PINS = tuple(PINNED + name for name in Scales._fields)
ENTRIES = (*STORED, *PINS, HEADER)
# A header holds an index into these, so new ones go last.
_OBSERVERS = ("dynamic", *_core.OBSERVERS)
# What version 1 evaluated a learned range of 0 or less with.
_LEAST_IN_VERSION_1 = 2.0**-23


class _Header(NamedTuple):
    """Stored as floats, which survive the tools that average or cast a whole checkpoint."""

    version: int
    observer: int
    symmetric: int
    enabled: int
    frozen: int
    held: int


class Migrated(NamedTuple):
    """What a quantizer is to become."""

    settings: Settings
    enabled: bool
    frozen: bool
    held: bool
    # In its own layout, with `pending`. Empty if it keeps none, or the checkpoint has none.
    state: dict[str, Array]
    # Those that the checkpoint names but has not brought yet have no elements.
    pins: Scales
    rotation: Rotation | None


def header(quantizer: Quantizer, foreign: str | None = None) -> Array:
    """With `foreign`, for state that another library's observer of that kind has written."""
    layout = _OBSERVERS.index(foreign or quantizer._observer), quantizer._settings.scheme.symmetric
    switches = quantizer._enabled, quantizer._frozen, quantizer._held and not foreign
    scheme = quantizer._plan.evaluation_scheme.encode() if quantizer._pins else b""
    rotation = quantizer._rotation or ()
    fields = _Header(4 if rotation else 3 if scheme else 2, *layout, *switches)
    return np.array([*fields, *rotation, *scheme], np.float32)


def saved(quantizer: Quantizer) -> dict[str, Array]:
    state = quantizer._read_state()
    return {name: state[name] for name in STORED if name in state} | {HEADER: header(quantizer)}


def read_header(values: Array) -> tuple[_Header, Scheme | None, Rotation | None]:
    """With the scheme of any pins."""
    numbers = [round(each) for each in np.ravel(values).tolist() if abs(each) < 2**24]
    if numbers and numbers[0] > VERSION:
        raise ValueError(
            f"its state has version {numbers[0]}, and this fakequant reads up to version "
            f"{VERSION}. A newer checkpoint needs a newer fakequant."
        )
    size = len(_Header._fields)
    with suppress(ValueError, TypeError):
        found, rest, rotation = _Header(*numbers[:size]), numbers[size:], None
        if found.version == 4:
            rotation, rest = Rotation(*rest[:2]).check(), rest[2:]
        if 0 <= found.observer < len(_OBSERVERS) and (
            rotation or bool(rest) == (found.version == 3)
        ):
            return found, as_scheme(bytes(rest).decode()) if rest else None, rotation
    raise ValueError(f"its {HEADER} is damaged, or needs a newer fakequant: {values}")


def _migrated_pins(
    quantizer: Quantizer, entries: Mapping[str, Array], settings: Settings, scheme: Scheme | None
) -> Scales:
    """`scheme` is the header's. A checkpoint in shards may bring that or any pin by itself."""
    found = {name.removeprefix(PINNED): entries[name] for name in PINS if name in entries}
    if scheme is None and (HEADER in entries or not found):
        return Scales() if HEADER in entries else pins.read(quantizer)
    if not quantizer._knows_role or quantizer._plan.role != "weight":
        raise ValueError("the checkpoint has pinned scales, which only a prepared weight takes")
    plan = settings.replan(quantizer._plan, quantizer._for_paddle, held=False)
    ours = as_scheme(plan.evaluation_scheme)
    if scheme not in (None, ours):
        raise ValueError(f"it has the scheme '{ours}', and the checkpoint is pinned for '{scheme}'")
    known = pins.read(quantizer).given() | found
    scales = Scales(**{name: known.get(name, np.zeros(0, "f")) for name in pins.fields(ours)})
    if found.keys() == scales.given().keys():
        pins.check(ours, scales)
    return scales


def _check(state: dict[str, Array], symmetric: bool, observer: str) -> None:
    groups = (state["count"].size,)
    extremes = groups if symmetric else (2, *groups)
    rows = max(len(np.atleast_1d(state["history"])), 1)
    shapes = {"range": extremes, "count": groups, "history": (rows, *extremes), "share": groups}
    for name, values in state.items():
        if values.shape != shapes[name]:
            raise ValueError(
                f"its {name} must have shape {shapes[name]}, got {values.shape}: the checkpoint "
                "is of another scheme"
            )
        # An optimizer may have put anything in a learned range, and the observer allows for it.
        is_free = name == "range" and observer == "learned"
        if not is_free and not (np.isfinite(values) & (values >= 0)).all():
            raise ValueError(f"its {name} is negative or not finite")


def _from_version_1(state: dict[str, Array], observer: str) -> dict[str, Array]:
    seen = state["count"] > 0
    if observer != "learned":
        return state | {"share": seen.astype(np.float32)}
    start = np.fmin(np.fmax(state["range"], 0), np.finfo(np.float32).max)
    np.atleast_2d(start)[0, seen & ~np.atleast_2d(start).any(0)] = _LEAST_IN_VERSION_1
    return state | {"history": start[None], "share": seen.astype(np.float32)}


def is_version_1(keys: Collection[str]) -> bool:
    """Of a whole model's checkpoint. Without any range, it cannot be told from a float model's."""
    later = "quantizer.share", f"quantizer.{HEADER}"
    has_ranges = any(key.endswith("quantizer.history") for key in keys)
    return has_ranges and not any(key.endswith(later) for key in keys)


def turned_off(quantizer: Quantizer) -> dict[str, Array]:
    """The entries that a late quantizer gets from version 1, whose model did not round there."""
    fields, *_ = read_header(header(quantizer))
    off = fields._replace(version=2, enabled=False)
    return saved(quantizer) | {HEADER: np.array(off, np.float32)}


def for_each_group(quantizer: Quantizer, values: Array) -> Array:
    """In version 1, the groups of a transposed convolution shared their `out` ranges."""
    plan = getattr(quantizer, "_plan", None)
    groups = plan.transposed_groups if plan and quantizer._settings.scheme.block is None else None
    is_shared = groups and values.ndim and groups * values.shape[-1] == quantizer._groups()
    return np.tile(values, groups or 1) if is_shared else values


def _migrated_state(
    quantizer: Quantizer, state: dict[str, Array], settings: Settings, source: str, observer: str
) -> dict[str, Array]:
    """`source` is the observer that wrote the state, and `observer` the one that gets it."""
    _check(state, settings.scheme.symmetric, source)
    if "share" not in state:
        state = _from_version_1(state, source)
    known = 0 if quantizer._observer == "dynamic" else quantizer._groups()
    if known:
        state = {name: for_each_group(quantizer, values) for name, values in state.items()}
    groups = len(state["count"])
    if not groups:
        # The size stays, since a graph that is already built relies on it.
        return blank_state(settings, observer, known)
    if known not in (0, groups):
        raise ValueError(f"it has {known} ranges, and the checkpoint has {groups}")
    blank = blank_state(settings, observer, groups)
    if source == observer and state["history"].shape == blank["history"].shape:
        return blank | state
    return state_from(settings, observer, ranges_of(source, state))


def migrated(
    quantizer: Quantizer, entries: Mapping[str, Array], symmetric: bool | None = None
) -> Migrated:
    """Takes those of ENTRIES that a checkpoint of any version has, and changes nothing.

    `symmetric` is for a file that names its schemes. Version 1 leaves the switches as they are.

    Raises:
        ValueError: They are damaged, or do not fit.
    """
    state = {name: np.array(entries[name], np.float32) for name in STORED if name in entries}
    switches = quantizer._enabled, quantizer._frozen, quantizer._held and not state
    source, pinned_for, rotation = None, None, quantizer._rotation
    if HEADER in entries:
        found, pinned_for, rotation = read_header(entries[HEADER])
        source, symmetric = _OBSERVERS[found.observer], bool(found.symmetric)
        switches = bool(found.enabled), bool(found.frozen), bool(found.held)
    elif symmetric is None and "range" in state:
        symmetric = state["range"].ndim == 1
    settings = quantizer._settings
    settings = settings if symmetric is None else settings.with_symmetry(symmetric)
    observer = quantizer._observer_if(switches[2])
    pinned = _migrated_pins(quantizer, entries, settings, pinned_for)
    if observer == "dynamic" or not state:
        return Migrated(settings, *switches, {}, pinned, rotation)
    if not {"range", "count", "history"} <= state.keys():
        # A checkpoint in shards is loaded a part at a time.
        own = saved(quantizer)
        if quantizer._observer == "dynamic":
            raise ValueError(f"the checkpoint has only its {' and '.join(state)}")
        state = {name: own[name] for name in STORED} | state
    if source in (None, "dynamic"):
        source = observer
    state = _migrated_state(quantizer, state, settings, source or "", observer)
    return Migrated(settings, *switches, state, pinned, rotation)


def restore(quantizer: Quantizer, new: Migrated) -> None:
    if new.settings != quantizer._settings:
        quantizer._outdate()
        quantizer._replan(new.settings)
    quantizer._switch(new.enabled, new.frozen, new.held)
    if new.state:
        quantizer._write_state(new.state)
    pins.write(quantizer, new.pins)
    quantizer._rotate(new.rotation)


def migrate_pickled(quantizer: Quantizer) -> None:
    """For a model that was saved whole. Its tensors may have no values yet."""
    if quantizer._observer != "dynamic" and not hasattr(quantizer, "share"):
        quantizer.register_buffer("share", quantizer.count.new_ones(quantizer.count.shape))  # type: ignore[attr-defined]
