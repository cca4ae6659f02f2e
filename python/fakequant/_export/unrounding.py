"""Finds values that are quantized to given codes and scales.

Dequantized codes need not be such values: a scale that is computed from them can differ in its last
bit, or by a power of two. But it depends only on its group's extremes, and moving those by a last
bit or two nearly always brings it back. A mean depends on all of the values.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._scheme import Scheme
from .._tensors.arrays import Array
from .._tensors.functional import Quantized, dequantize, quantize
from .._tensors.scales import Scales

_MOVES = (0, 1, -1, 2, -2)


def same_codes(first: Quantized, second: Quantized) -> bool:
    """Both hold NumPy arrays."""
    return first.scheme == second.scheme and all(
        np.array_equal(getattr(first, name), getattr(second, name), equal_nan=True)
        for name in ("codes", *Scales.of(first).given())
    )


def tile_of(shape: tuple[int, ...], scheme: Scheme) -> list[int]:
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
    for axis, length in enumerate(tile_of(x.shape, scheme)):
        if length > 1:
            starts = np.arange(0, x.shape[axis], length)
            low, high = np.fmin.reduceat(low, starts, axis), np.fmax.reduceat(high, starts, axis)
    return np.stack([np.fmin(low, 0).ravel(), np.fmax(high, 0).ravel()], 1).astype(x.dtype)


def _has_code(x: Array, q: Quantized) -> Array:
    return np.asarray(quantize(x, q.scheme, **Scales.of(q).given()).codes == q.codes)


def _with_extremes(x: Array, q: Quantized, old: Array, new: Array) -> Array:
    tile = tile_of(x.shape, q.scheme)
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


def _starts(extremes: Array, q: Quantized) -> list[Array]:
    """Where a range lies beyond the last value on a side, either extreme may have been there."""
    native = q.scheme._native
    if q.scheme.scale_rule != "full" and not native.format.is_code_book:
        return [extremes]
    ranges = (np.ravel(q.scale) * native.range_level).astype(extremes.dtype)
    low, high = extremes.T
    return [extremes, np.stack([-ranges, high], 1), np.stack([low, ranges], 1)]


def _searched(extremes: Array, q: Quantized) -> Array:
    """The nearest extremes that have the same codes, and from which q's scales are computed."""
    scheme = dataclasses.replace(q.scheme, axis=None, block=2)
    scales = {
        name: each if name == "tensor_scale" else each.reshape(-1, 1)
        for name, each in Scales.of(q).given().items()
    }
    wanted = {"codes": quantize(extremes, scheme, **scales).codes, **scales}
    found, left = extremes.copy(), np.arange(len(extremes))
    pairs = sorted(itertools.product(_MOVES, _MOVES), key=lambda pair: sum(map(abs, pair)))
    for start, moves in itertools.product(_starts(extremes, q), pairs):
        tried = np.stack(list(map(_moved, start[left].T, moves)), 1)
        result, fits = quantize(tried, scheme), np.ones(tried.shape, bool)
        for name, each in wanted.items():
            fits &= getattr(result, name) == (each[left] if each.ndim else each)
        done = fits.all(axis=1)
        found[left[done]], left = tried[done], left[~done]
        if not left.size:
            break
    return found


def _at_most(sizes: Array, dtype: np.dtype[Any]) -> Array:
    nearest = sizes.astype(dtype)
    return np.where(nearest > sizes, _moved(nearest, -1), nearest)


def _with_sums(sizes: Array, totals: Array, q: Quantized, fine: int) -> Array:
    """Rows of magnitudes, NaN past their ends, whose largest grow until each row has its total.

    That leaves less than a last bit, which the `fine` smallest take from low in their cells.
    """
    sizes, rows = sizes.copy(), np.arange(len(sizes))[:, None]
    grows = sizes == np.nanmax(sizes, 1, keepdims=True)
    small = np.argsort(sizes, 1, kind="stable")[:, :fine]
    # A cell starts halfway to 0, if 0 has a code.
    share = 0.51 if q.scheme._native.format.bits > 1 else 2**-16
    sizes[rows, small] = _at_most(sizes[rows, small] * share, q.dtype)
    grows[rows, small] = False
    count = np.maximum(grows.sum(1), 1)
    rest = totals - np.nansum(sizes, 1, where=~grows)
    lower = _at_most(rest / count, q.dtype)
    low, high = lower.astype(np.float64), _moved(lower, 1).astype(np.float64)
    raised = (rest - count * low) / (high - low) + (0 if fine else 0.5)
    sizes[grows] = np.where(grows.cumsum(1) <= raised[:, None], high[:, None], low[:, None])[grows]
    for rank in reversed(range(small.shape[1])):
        at = rows[:, 0], small[:, rank]
        wanted = sizes[at] + totals - np.nansum(sizes, 1)
        sizes[at] = _at_most(wanted, q.dtype) if rank else wanted.astype(q.dtype)
    return sizes


def _with_means(x: Array, q: Quantized) -> Array:
    """Values that have the codes of x, and in each group the mean that gives q's scale."""
    tile = tile_of(x.shape, q.scheme)
    padding = [(0, -whole % n) for whole, n in zip(x.shape, tile, strict=True)]
    padded = np.pad(np.abs(x).astype(np.float64, order="C"), padding, constant_values=np.nan)
    cut = [part for whole, n in zip(padded.shape, tile, strict=True) for part in (whole // n, n)]
    tiles = np.moveaxis(padded.reshape(cut), range(1, len(cut), 2), range(x.ndim, len(cut)))
    sizes = tiles.reshape(q.scale.size, -1).copy()
    ranges = np.ravel(q.scale).astype(np.float64) * q.scheme._native.range_level
    totals = ranges * (~np.isnan(sizes)).sum(1)
    best, result = sizes.copy(), x
    for fine in 0, 2, 3:
        wrong = np.ravel(quantize(result, q.scheme).scale != q.scale)
        best[wrong] = _with_sums(sizes[wrong], totals[wrong], q, fine)
        tiles[...] = best.reshape(tiles.shape)
        result = np.copysign(padded[tuple(map(slice, x.shape))].astype(x.dtype), x)
    return result


def candidates(q: Quantized, extremes: Array | None = None) -> Iterator[Array]:
    """Values to try, the dequantized ones first. `extremes` are the original's, if known."""
    x = dequantize(q)
    yield x
    if x.size and all(np.isfinite(each).all() for each in (x, *Scales.of(q).given().values())):
        with np.errstate(all="ignore"):
            x = _in_their_cells(x, q)
            if q.scheme.scale_rule == "mean":
                x = _with_means(x, q)
            else:
                old = extremes_of(x, q.scheme)
                x = _with_extremes(x, q, old, _searched(old, q) if extremes is None else extremes)
        yield x
