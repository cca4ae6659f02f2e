"""Each calibration method by brute force, on all the values of one channel at once."""

import numpy as np

from .formats import parse_format


def percentile(values, share):
    return np.percentile(values, share, method="inverted_cdf")


def least_error(values, grids):
    """The least mean squared error of rounding to the nearest of a row of ascending `grids`."""
    x = np.sort(values.astype(np.float64))
    sums = np.concatenate([[0], np.cumsum(x)])
    cuts = np.searchsorted(x, (grids[:, 1:] + grids[:, :-1]) / 2)
    cuts = np.pad(cuts, ((0, 0), (1, 1)), constant_values=(0, len(x)))
    changes = grids * (grids * np.diff(cuts) - 2 * np.diff(sums[cuts]))
    return (np.sum(x * x) + changes.sum(axis=1).min()) / len(x)


def least_symmetric_error(values, format):
    format = parse_format(format)
    if format.is_integer:
        levels = np.arange(format.min, format.max + 1)
    else:
        levels = format.rungs(np.arange(format.top + 1))
        levels = np.concatenate([-levels[:0:-1], levels])
    octaves = np.arange(-6 if format.bits < 7 else -1.5, 1, 1 / 200)
    ranges = np.abs(values).max() * np.exp2(octaves)
    return least_error(values, np.outer(ranges / format.max, levels))


def least_asymmetric_error(values, bits):
    """Every zero point at each of some steps, or for a wide format those that clip little."""
    top = 2**bits - 1
    low, high = min(values.min(), 0), max(values.max(), 0)
    steps = (high - low) / top * np.exp2(np.linspace(-4 if bits < 6 else -0.6, 0.05, 150))
    if bits < 6:
        below = np.broadcast_to(np.arange(top + 1), (len(steps), top + 1))
    else:
        below = np.linspace(-low / steps, top - high / steps, 9, axis=1).round().clip(0, top)
    grids = (np.arange(top + 1) - below[..., None]) * steps[:, None, None]
    return least_error(values, grids.reshape(-1, top + 1))


def divergences(magnitudes, levels):
    """The KL divergence of each candidate, by its range."""
    limit = 2.0 ** np.frexp(magnitudes.max())[1]
    counts = np.histogram(magnitudes[magnitudes > 0].astype(np.float64), 2048, (0, limit))[0]
    middles = np.arange(2048) + 0.5

    def squared_error(kept):
        step = kept / (levels - 1)
        return counts @ (middles - np.minimum(np.round(middles / step), levels - 1) * step) ** 2

    most_error = 4 * squared_error(np.flatnonzero(counts)[-1] + 1)
    result = {}
    for kept in range(levels, 2049):
        inside = counts[:kept]
        if inside[-1] == 0 or counts[kept:].sum() > counts.sum() / 100:
            continue
        if squared_error(kept) > most_error:
            continue
        p = inside.astype(np.float64)
        p[-1] += counts[kept:].sum()
        filled = inside > 0
        level = (np.arange(kept) * levels // kept)[filled]
        q = np.bincount(level, inside[filled])[level] / np.bincount(level)[level]
        p, q = p[filled] / p.sum(), q / q.sum()
        result[min(kept * limit / 2048, float(magnitudes.max()))] = np.sum(p * np.log(p / q))
    return result
