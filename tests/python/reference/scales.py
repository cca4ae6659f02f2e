"""Scales from the extremes of each group. Arrays come and go in the arithmetic's type."""

import math
from fractions import Fraction

import numpy as np

from .formats import NAMED_FLOATS, STORAGE, exponent_of
from .rounding import round_unbounded
from .uniform import solve_uniform

E4M3 = NAMED_FLOATS["float8_e4m3fn"]


def store(scale, scale_format, dtype, mode="nearest_even"):
    """Rounds a scale into its format and keeps it within that format's usable range."""
    format = (STORAGE | NAMED_FLOATS)[
        np.dtype(dtype).name if scale_format == "float32" else scale_format
    ]
    least = 2.0**-24 if scale_format == "float16" else 2.0 ** (1 - format.bias)
    rounded = round_unbounded(scale, format, mode)
    return np.clip(rounded, least, float(format.max)).astype(dtype)


def cover(low, high, format, scale_format):
    step = np.zeros(low.shape)
    zero_point = np.full(low.shape, int(format.min))
    for at in np.ndindex(low.shape):
        if low[at] or high[at]:
            step[at], zero_point[at] = solve_uniform(float(low[at]), float(high[at]), format)
    return store(step, scale_format, low.dtype, "up"), zero_point


def nudge(low, high, format, scale_format):
    steps = int(format.max - format.min)
    step = np.where(np.isinf(high - low), high / steps - low / steps, (high - low) / steps)
    step = store(step, scale_format, low.dtype)
    zero_point = np.clip(int(format.min) - np.rint(low / step), int(format.min), int(format.max))
    return step, zero_point.astype(np.int64)


def signed(low, high, lowest, largest, scale_format):
    end = lowest if -lowest > largest else largest
    larger_side = np.sign(high.astype(np.float64) + low)
    size = store(np.maximum(high, -low) / abs(end), scale_format, low.dtype)
    return np.where(larger_side * end < 0, -size, size)


def mean_magnitudes(values, groups):
    """Of each group's finite values, in whole units of 2^-51 of the largest's power of two."""
    members = [[] for _ in range(math.prod(groups.shape))]
    for group, value in zip(groups.index.ravel(), values.ravel().tolist(), strict=True):
        if math.isfinite(value):
            members[group].append(abs(value))

    def mean(magnitudes):
        if not any(magnitudes):
            return 0.0
        unit = max(exponent_of(max(magnitudes)), -1022) - 51
        units = sum(round(math.ldexp(each, -unit)) for each in magnitudes)
        exact = Fraction(float(units) / len(magnitudes)) * Fraction(2) ** unit
        return float(min(exact, Fraction(max(magnitudes))))

    return np.array([mean(each) for each in members], values.dtype).reshape(groups.shape)


def split(values):
    """The exponent field, unbiased, and the mantissa field as a fraction in [0, 1)."""
    least = np.finfo(values.dtype).minexp
    values = values.astype(np.float64)
    normal = values >= 2.0**least
    fraction, exponent = np.frexp(values)
    return (
        np.where(normal, exponent - 1, least - 1),
        np.where(normal, 2 * fraction - 1, np.ldexp(values, -least)),
    )


def power_of_two(a, format, largest, rule):
    if rule == "rceil":
        quotient = a / largest
        fraction, exponent = np.frexp(quotient)
        power = np.select([quotient == 0, np.isinf(quotient)], [-127, 127], exponent)
        power = power - (fraction == 0.5)
    else:
        exponent, mantissa = split(a)
        top = exponent_of(largest)
        precision = top if format.is_integer else getattr(format, "mantissa_bits", 0)
        carry = {"floor": 0, "ceil": mantissa > 0, "even": mantissa >= 1 - 0.5 ** (precision + 1)}
        power = exponent + carry[rule] - top
    return np.ldexp(1.0, np.clip(power, -127, 127)).astype(a.dtype)


def tensor_level(a, largest):
    return np.clip(a / (448 * largest), 2.0**-120, np.finfo(a.dtype).max)


def block_level(a, largest, tensor_scale):
    wanted = np.clip((a / largest) / tensor_scale, 2.0**-6, 448)
    return round_unbounded(wanted, E4M3).astype(a.dtype)
