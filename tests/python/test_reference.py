"""The reference against its own definitions and published values. No product code runs here."""

import numpy as np
import pytest
import reference
from reference import exact
from reference.formats import bounds
from reference.philox import draws, philox
from support import BFLOAT16, assert_same_bits, each_dtype, generator, probes

# Counter, key and output, from Random123's known-answer tests.
PHILOX_VECTORS = [
    ("0 0 0 0", "0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
    ("ffffffff " * 4, "ffffffff " * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
    (
        "243f6a88 85a308d3 13198a2e 03707344",
        "a4093822 299f31d0",
        "d16cfe09 94fdcceb 5001e420 24126ea1",
    ),
]


def words(text):
    return [int(word, 16) for word in text.split()]


@pytest.mark.parametrize(("counter", "key", "output"), PHILOX_VECTORS)
def test_philox_matches_published_vectors(counter, key, output):
    assert [int(word) for word in philox(words(counter), words(key))] == words(output)


def test_draws_take_the_words_of_each_counter_in_turn():
    seed, offset = (9 << 32) + 5, (3 << 34) + 6
    expected = [int(philox((i // 4 % 2**32, 3, 0, 0), (5, 9))[i % 4]) for i in range(6, 18)]
    assert draws((3, 4), seed, offset).ravel().tolist() == expected


@each_dtype
@pytest.mark.parametrize(
    "name",
    [
        *("int3", "uint2_narrow", "int16_narrow", "float4_e2m1fn", "float8_e4m3fn", "bfloat16"),
        *("e3m0b0_fn", "e3m0b3_none", "e2m1b128_fnuz", "e8m23b0_ieee", "e8m23b128_none"),
    ],
)
def test_array_rounding_equals_rounding_with_fractions(name, dtype):
    format = reference.parse_format(name)
    x = probes(format, dtype, limit=256)
    positive = x[: x.size // 2]
    ends = np.concatenate([positive[:4], positive[-8:]])
    x = np.concatenate([ends, -ends[::2], generator(name).choice(x, 24)])
    with np.errstate(invalid="ignore"):
        pairs = list(zip(x.astype(float).tolist(), draws(x.shape, 3).tolist(), strict=True))
    for index, mode in enumerate(reference.MODES):
        saturate = (index + len(name)) % 3 == 0
        expected = [exact.cast_value(v, format, dtype, mode, saturate, d, 2) for v, d in pairs]
        actual = reference.cast(x, format, rounding=mode, saturate=saturate, seed=3, random_bits=2)
        with np.errstate(invalid="ignore"):
            assert_same_bits(actual.astype(float), np.array(expected), x, mode)


@pytest.mark.parametrize(
    ("name", "dtype", "expected"),
    [
        ("bfloat16", np.float16, (-65280, 65280)),
        ("float16", BFLOAT16, (-65280, 65280)),
        ("int16", BFLOAT16, (-32768, 32640)),
        ("uint16", np.float16, (0, 65504)),
        ("e2m1b128_none", np.float16, (0, 0)),
    ],
)
def test_bounds_are_held_by_format_and_dtype(name, dtype, expected):
    assert bounds(reference.parse_format(name), dtype) == expected


@pytest.mark.parametrize("name", ["int2", "int2_narrow", "uint4", "int6_narrow"])
def test_two_zero_points_are_as_good_as_all(name):
    rng = generator(name)
    ranges = [(-low, high) for low in range(9) for high in range(9) if low or high]
    ranges += (np.exp2(rng.uniform(-8, 8, (80, 2))) * [-1, 1]).tolist()
    for low, high in ranges:
        best = reference.solve_uniform(low, high, name, exhaustive=True)
        assert reference.solve_uniform(low, high, name) == best


@pytest.mark.parametrize(("left", "right"), [(0.0, -0.0), (1.0, np.nan), (1.0, 1 + 2.0**-52)])
def test_the_comparison_sees_the_least_difference(left, right):
    with pytest.raises(AssertionError, match="1 of 2"):
        assert_same_bits(np.array([np.nan, left]), np.array([-np.nan, right]))
