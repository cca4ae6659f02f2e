"""`solve_uniform` against exact arithmetic."""

import math
from fractions import Fraction

import fakequant as fq
import numpy as np
import pytest
import reference
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import generator

NAMES = ["int2", "int2_narrow", "uint4", "uint4_narrow", "int8", "uint8", "int16", "uint16"]


def check(low, high, name):
    assert fq.solve_uniform(low, high, name) == reference.solve_uniform(low, high, name), (
        f"{low!r}, {high!r}"
    )


@pytest.mark.parametrize("name", NAMES)
def test_small_integers_and_their_ties(name):
    for low in range(-16, 4):
        for high in range(max(low, -3), 17):
            if low or high:
                check(low, high, name)


@pytest.mark.parametrize("name", NAMES)
def test_ranges_of_every_size(name):
    rng = generator(name)
    for centre, spread in [(0, 2), (0, 30), (0, 900), (1021, 2), (-1000, 2)]:
        for below, above in np.exp2(centre + rng.uniform(-spread, spread, (100, 2))).tolist():
            check(-below, above, name)


@pytest.mark.parametrize("name", NAMES)
def test_near_ties_between_two_zero_points(name):
    """Two zero points need the same step when the range is k steps below and N - 1 - k above."""
    format, rng = reference.parse_format(name), generator(name)
    steps = int(format.max - format.min)
    for _ in range(200):
        k, step = int(rng.integers(1, steps)), float(rng.uniform(0.5, 2))
        for above in ((steps - 1 - k) * step, (steps - k) * step):
            for high in (math.nextafter(above, 0), above, math.nextafter(above, math.inf)):
                check(-k * step, high, name)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.floats(-1e30, 1e30), st.floats(-1e30, 1e30), st.sampled_from(NAMES))
def test_the_grid_covers_the_range(first, second, name):
    low, high = sorted((first, second))
    assume(max(-low, high) > 1e-30)
    format = reference.parse_format(name)
    scale, zero_point = fq.solve_uniform(low, high, name)
    assert format.min <= zero_point <= format.max
    # The step is rounded to nearest, so allow it the next float64.
    step = Fraction(math.nextafter(scale, math.inf))
    assert (format.min - zero_point) * step <= low
    assert (format.max - zero_point) * step >= high


def test_the_result_is_a_float_and_an_int():
    scale, zero_point = fq.solve_uniform(np.float32(-1), 2, fq.IntFormat(2, signed=False))
    assert (type(scale), type(zero_point)) == (float, int)
    assert (scale, zero_point) == (1, 1)


@pytest.mark.parametrize(
    ("low", "high"), [(0, 0), (2, 1), (-math.inf, 1), (0, math.inf), (math.nan, 1), (-1, math.nan)]
)
def test_bad_bounds(low, high):
    with pytest.raises(ValueError, match=r"low|high"):
        fq.solve_uniform(low, high, "uint8")


def test_a_float_format_is_refused():
    with pytest.raises(ValueError, match="integer"):
        fq.solve_uniform(-1, 1, "float8_e4m3fn")
