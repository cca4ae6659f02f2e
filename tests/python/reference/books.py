"""Code books: a value's two neighbours in a table, and which of them it takes."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from .philox import draws


@dataclass(frozen=True)
class CodeBook:
    values: tuple

    is_integer = has_inf = has_nan = has_negative_zero = False

    def __str__(self):
        return f"codebook({','.join(map(repr, self.values))})"

    @property
    def bits(self):
        return math.ceil(math.log2(len(self.values)))

    @property
    def signed(self):
        return self.values[0] < 0

    @property
    def min(self):
        return Fraction(self.values[0])

    @property
    def max(self):
        return Fraction(self.values[-1])

    def decode(self, codes):
        return np.array(self.values)[codes]


def code_book(values):
    return CodeBook(tuple(np.array(values, np.float32).tolist()))


# fmt: off
NAMED_BOOKS = {
    "nf4_codebook": code_book([
        -1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0,
        0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1,
    ]),
    "iq4_nl_codebook": code_book(
        [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
    ),
}
# fmt: on


@np.errstate(all="ignore")
def round_to_book(x, book, mode="nearest_even", seed=None, offset=0, random_bits=None):
    """x has the arithmetic's type. What lies over half a gap beyond an end is left as it is."""
    table = np.array(book.values, x.dtype)
    above = np.clip(np.searchsorted(table, x), 1, len(table) - 1)
    lower, upper = table[above - 1], table[above]
    middle = (lower + upper) / 2
    if mode == "stochastic":
        bits = random_bits or 23
        fraction = ((x - lower) / (upper - lower)).astype(np.float64)
        rises = draws(x.shape, seed, offset) >> (32 - bits) < np.rint(fraction * 2**bits)
    else:
        rises = {
            "nearest_even": x > middle,
            "nearest_away": (x > middle) | ((x == middle) & (abs(upper) > abs(lower))),
            "nearest_zero": (x > middle) | ((x == middle) & (abs(upper) < abs(lower))),
            "toward_zero": abs(upper) < abs(lower),
            "up": True,
            "down": False,
        }[mode]
    level = np.where((x >= upper) | ((x > lower) & rises), upper, lower)
    low, high = table[0] - (table[1] - table[0]) / 2, table[-1] + (table[-1] - table[-2]) / 2
    return np.where((x >= low) & (x <= high), level, x).astype(np.float64)
