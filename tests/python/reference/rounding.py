"""Rounding on arrays. Every step is exact in float64: powers of two, floors and remainders."""

import numpy as np

from .books import CodeBook, round_to_book
from .formats import bounds, parse_format
from .philox import draws

MODES = [
    "nearest_even",
    "nearest_away",
    "nearest_zero",
    "toward_zero",
    "up",
    "down",
    "stochastic",
]


@np.errstate(all="ignore")
def round_unbounded(x, format, mode="nearest_even", seed=None, offset=0, random_bits=None):
    """The chosen neighbour of each value, in float64, as if the format had no largest value."""
    if isinstance(format, CodeBook):
        real = np.float64 if x.dtype == np.float64 else np.float32
        return round_to_book(x.astype(real), format, mode, seed, offset, random_bits)
    x = np.asarray(x).astype(np.float64)
    finite = np.isfinite(x)
    magnitude = np.where(finite, np.abs(x), 0.0)
    if format.is_integer:
        power = 0
    else:
        binade = np.maximum(np.frexp(magnitude)[1] - 1, 1 - format.bias)
        power = binade - format.mantissa_bits
    gap = np.ldexp(1.0, power)
    steps = np.floor(np.ldexp(magnitude, -power))
    near = steps * gap
    excess = magnitude - near

    if mode == "nearest_even":
        index = steps
        if not format.is_integer and format.mantissa_bits == 0:
            index = steps * (binade + format.bias)
        odd = np.floor(index / 2) * 2 != index
        take_far = (2 * excess > gap) | ((2 * excess == gap) & odd)
    elif mode == "nearest_away":
        take_far = 2 * excess >= gap
    elif mode == "nearest_zero":
        take_far = 2 * excess > gap
    elif mode == "stochastic":
        bits = random_bits or 23
        threshold = np.rint(np.ldexp(excess, bits - power))
        take_far = draws(x.shape, seed, offset) >> (32 - bits) < threshold
    else:
        take_far = (excess > 0) & {"toward_zero": False, "up": x > 0, "down": x < 0}[mode]
    return np.where(finite, np.copysign(near + take_far * gap, x), x)


def clamp(values, lowest, largest):
    """Keeps NaN, and the sign of a zero that is within the limits."""
    return np.where(values > largest, largest, np.where(values < lowest, lowest, values))


@np.errstate(all="ignore")
def cast(x, format, *, rounding="nearest_even", saturate=True, **randomness):
    format = parse_format(format)
    lowest, largest = map(float, bounds(format, x.dtype))
    wide = x.astype(np.float64)
    rounded = round_unbounded(x, format, rounding, **randomness)
    result = clamp(rounded, lowest, largest)
    if not saturate and format.has_nan:
        inward = {"toward_zero": True, "up": wide < 0, "down": wide > 0}.get(rounding, False)
        escapes = (np.abs(rounded) > largest) & ~(np.isfinite(wide) & inward)
        result = np.where(escapes, np.inf if format.has_inf else np.nan, result)
    result = np.copysign(result, wide) if format.has_negative_zero else result + 0.0
    return np.asarray(result).astype(x.dtype)
