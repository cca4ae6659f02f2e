"""Finds values that are quantized to given codes and scales.

Dequantized codes need not be such values: a scale that is computed from them can differ in its last
bit, or by a power of two. But it depends only on its group's extremes, and moving those by a last
bit or two nearly always brings it back.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._scheme import Scheme
from .._tensors.adapters import Scales
from .._tensors.arrays import Array
from .._tensors.functional import Quantized, dequantize, quantize

_MOVES = (0, 1, -1, 2, -2)


def scales_of(q: Quantized) -> dict[str, Any]:
    return {name: getattr(q, name) for name in Scales._fields if getattr(q, name) is not None}


def same_codes(first: Quantized, second: Quantized) -> bool:
    """Both hold NumPy arrays."""
    return first.scheme == second.scheme and all(
        np.array_equal(getattr(first, name), getattr(second, name), equal_nan=True)
        for name in ("codes", *scales_of(first))
    )


def _tile(shape: tuple[int, ...], scheme: Scheme) -> list[int]:
    """A group's length on each axis."""
    block, axis = scheme.block, scheme.axis
    if isinstance(block, tuple):
        lengths = [*[1] * (len(shape) - 2), *block]
    else:
        lengths = [-1 if block is None else 1] * len(shape)
        if block is not None or axis is not None:
            lengths[-1 if axis is None else int(axis)] = block or 1
    return [whole if n < 0 else min(n, whole) for n, whole in zip(lengths, shape, strict=True)]


def extremes_of(x: Array, scheme: Scheme) -> Array:
    """A row for each group: its least and greatest value, widened to include 0."""
    low = high = np.where(np.isfinite(x), x, np.zeros_like(x))
    for axis, length in enumerate(_tile(x.shape, scheme)):
        if length > 1:
            starts = np.arange(0, x.shape[axis], length)
            low, high = np.fmin.reduceat(low, starts, axis), np.fmax.reduceat(high, starts, axis)
    return np.stack([np.fmin(low, 0).ravel(), np.fmax(high, 0).ravel()], 1).astype(x.dtype)


def _has_code(x: Array, q: Quantized) -> Array:
    return np.asarray(quantize(x, q.scheme, **scales_of(q)).codes == q.codes)


def _with_extremes(x: Array, q: Quantized, old: Array, new: Array) -> Array:
    tile = _tile(x.shape, q.scheme)
    places = [np.arange(whole) // n for n, whole in zip(tile, x.shape, strict=True)]

    def spread(groups: Array) -> Array:
        groups = groups.reshape([each[-1] + 1 for each in places])
        for axis, each in enumerate(places):
            groups = groups.take(each, axis) if groups.shape[axis] > 1 else groups
        return groups

    result = x
    for before, after in zip(old.T, new.T, strict=True):
        moves = spread(before != after) & (x == spread(before))
        moved = np.where(moves, spread(after), result)
        # A float format has a code for each sign of 0.
        result = np.where(_has_code(moved, q), moved, result)
    return result


def _moved(x: Array, steps: int) -> Array:
    for _ in range(abs(steps)):
        x = np.nextafter(x, np.array(steps * np.inf, x.dtype))
    return x


def _in_their_cells(x: Array, q: Quantized) -> Array:
    """Rounding that is not to the nearest can take a dequantized value to the next code."""
    result = x
    for steps in _MOVES[1:]:
        if (right := _has_code(result, q)).all():
            break
        result = np.where(right, result, _moved(x, steps))
    return result


def _searched(extremes: Array, q: Quantized) -> Array:
    """The nearest extremes that have the same codes, and from which q's scales are computed."""
    scheme = dataclasses.replace(q.scheme, axis=None, block=2)
    scales = {
        name: each if name == "tensor_scale" else each.reshape(-1, 1)
        for name, each in scales_of(q).items()
    }
    wanted = {"codes": quantize(extremes, scheme, **scales).codes, **scales}
    found, left = extremes.copy(), np.arange(len(extremes))
    for moves in sorted(itertools.product(_MOVES, _MOVES), key=lambda pair: sum(map(abs, pair))):
        tried = np.stack(list(map(_moved, extremes[left].T, moves)), 1)
        result, fits = quantize(tried, scheme), np.ones(tried.shape, bool)
        for name, each in wanted.items():
            fits &= getattr(result, name) == (each[left] if each.ndim else each)
        done = fits.all(axis=1)
        found[left[done]], left = tried[done], left[~done]
        if not left.size:
            break
    return found


def candidates(q: Quantized, extremes: Array | None = None) -> Iterator[Array]:
    """Values to try, the dequantized ones first. `extremes` are the original's, if known."""
    x = dequantize(q)
    yield x
    if x.size and all(np.isfinite(each).all() for each in (x, *scales_of(q).values())):
        with np.errstate(all="ignore"):
            x = _in_their_cells(x, q)
            old = extremes_of(x, q.scheme)
            x = _with_extremes(x, q, old, _searched(old, q) if extremes is None else extremes)
        yield x
