"""Rounding and limits by their definitions, one value at a time, with fractions."""

import math
from fractions import Fraction

from .formats import TWO, bounds, exponent_of, rung_below


def round_magnitude(format, magnitude, negative=False, mode="nearest_even", draw=0, random_bits=23):
    """Picks one of the two rungs around `magnitude`, with no regard for overflow."""
    index = rung_below(format, magnitude)
    near, far = format.rung(index), format.rung(index + 1)
    position = (magnitude - near) / (far - near)
    half = Fraction(1, 2)
    take_far = {
        "nearest_even": position > half or (position == half and index % 2 == 1),
        "nearest_away": position >= half,
        "nearest_zero": position > half,
        "toward_zero": False,
        "up": position > 0 and not negative,
        "down": position > 0 and negative,
        "stochastic": draw >> (32 - random_bits) < round(position * 2**random_bits),
    }[mode]
    return far if take_far else near


def cast_value(x, format, dtype, mode, saturate, draw=0, random_bits=23):
    if math.isnan(x):
        return x
    negative = math.copysign(1, x) < 0
    lowest, largest = bounds(format, dtype)
    magnitude = math.inf
    if math.isfinite(x):
        magnitude = round_magnitude(format, abs(Fraction(x)), negative, mode, draw, random_bits)
    if format.is_integer:
        return float(min(max(-magnitude if negative else magnitude, lowest), largest))

    if magnitude > largest:
        inward = math.isfinite(x) and mode in ("toward_zero", "up" if negative else "down")
        if saturate or inward or not format.has_nan:
            magnitude = largest
        else:
            magnitude = math.inf if format.has_inf else math.nan
    if magnitude == 0 and not format.has_negative_zero:
        return 0.0
    return math.copysign(magnitude, x)


def finfo(format):
    """The limits of a float format that holds 1 as a normal number, read off its ladder."""
    one = rung_below(format, 1)
    eps, epsneg = format.rung(one + 1) - 1, 1 - format.rung(one - 1)
    precision = max(digits for digits in range(10) if eps * 10**digits <= 1)
    if format.bits >= 8:
        precision = max(precision, 1)
    smallest_normal = TWO ** (1 - format.bias)
    return {
        "bits": format.bits,
        "nexp": format.exponent_bits,
        "iexp": format.exponent_bits,
        "nmant": format.mantissa_bits,
        "eps": eps,
        "epsneg": epsneg,
        "machep": exponent_of(eps),
        "negep": exponent_of(epsneg),
        "max": format.max,
        "min": format.min,
        "maxexp": exponent_of(format.max) + 1,
        "minexp": exponent_of(smallest_normal),
        "precision": precision,
        "resolution": round_magnitude(format, Fraction(1, 10**precision)),
        "tiny": smallest_normal,
        "smallest_normal": smallest_normal,
        "smallest_subnormal": format.rung(1),
    }
