"""Number formats as numbered ladders of magnitudes, in exact arithmetic.

Rung 0 is zero and rung `top` is the largest finite value. The ladder goes on above `top` as if
there were more bits, which is how overflow is defined.
"""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from functools import cache

import numpy as np

from .books import NAMED_BOOKS, CodeBook, code_book

TWO = Fraction(2)


@dataclass(frozen=True)
class IntFormat:
    bits: int
    signed: bool = True
    narrow: bool = False

    is_integer = True
    has_inf = has_nan = has_negative_zero = False

    def __str__(self):
        return f"{'' if self.signed else 'u'}int{self.bits}{'_narrow' if self.narrow else ''}"

    @property
    def top(self):
        return 2 ** (self.bits - self.signed) - 1

    @property
    def max(self):
        return Fraction(self.top)

    @property
    def min(self):
        return self.max - (2**self.bits - 1) + self.narrow

    def rung(self, index):
        return Fraction(index)

    def rungs(self, indices):
        return np.asarray(indices, np.float64)

    def decode(self, codes):
        return np.asarray(codes, np.float64)


@dataclass(frozen=True)
class FloatFormat:
    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: str

    is_integer = False
    signed = True

    def __str__(self):
        return f"e{self.exponent_bits}m{self.mantissa_bits}b{self.bias}_{self.specials}"

    @property
    def bits(self):
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def has_inf(self):
        return self.specials == "ieee"

    @property
    def has_nan(self):
        return self.specials != "none"

    @property
    def has_negative_zero(self):
        return self.specials != "fnuz"

    @property
    def top(self):
        reserved = {"ieee": 2**self.mantissa_bits, "fn": 1, "fnuz": 0, "none": 0}[self.specials]
        return 2 ** (self.bits - 1) - 1 - reserved

    @property
    def max(self):
        return self.rung(self.top)

    @property
    def min(self):
        return -self.max

    def rung(self, index):
        field, mantissa = divmod(index, 2**self.mantissa_bits)
        fraction = Fraction(mantissa, 2**self.mantissa_bits)
        if field == 0:
            return fraction * TWO ** (1 - self.bias)
        return (1 + fraction) * TWO ** (field - self.bias)

    def rungs(self, indices):
        field, mantissa = np.divmod(np.asarray(indices, np.int64), 2**self.mantissa_bits)
        significand = mantissa + (field > 0) * 2**self.mantissa_bits
        return np.ldexp(significand * 1.0, np.maximum(field, 1) - self.bias - self.mantissa_bits)

    def decode(self, codes):
        """The values of bit patterns."""
        sign, index = np.divmod(np.asarray(codes, np.int64), 2 ** (self.bits - 1))
        assert np.all((sign == 0) | (sign == 1)), "a code has bits beyond its format's"
        value = np.where(index > self.top, np.nan, self.rungs(index))
        if self.has_inf:
            value = np.where(index == self.top + 1, np.inf, value)
        if not self.has_negative_zero:
            value = np.where((sign == 1) & (index == 0), np.nan, value)
        return np.where(sign == 1, -value, value)


NAMED_FLOATS = {
    "bfloat16": FloatFormat(8, 7, 127, "ieee"),
    "float16": FloatFormat(5, 10, 15, "ieee"),
    "float8_e4m3fn": FloatFormat(4, 3, 7, "fn"),
    "float8_e4m3fnuz": FloatFormat(4, 3, 8, "fnuz"),
    "float8_e4m3b11fnuz": FloatFormat(4, 3, 11, "fnuz"),
    "float8_e5m2": FloatFormat(5, 2, 15, "ieee"),
    "float8_e5m2fnuz": FloatFormat(5, 2, 16, "fnuz"),
    "float8_e4m3": FloatFormat(4, 3, 7, "ieee"),
    "float8_e3m4": FloatFormat(3, 4, 3, "ieee"),
    "float6_e2m3fn": FloatFormat(2, 3, 1, "none"),
    "float6_e3m2fn": FloatFormat(3, 2, 3, "none"),
    "float4_e2m1fn": FloatFormat(2, 1, 1, "none"),
}
FLOAT_NAMES = list(NAMED_FLOATS)
INT_NAMES = [f"{kind}{bits}" for kind in ("int", "uint") for bits in range(2, 17)]

STORAGE = {
    "float16": NAMED_FLOATS["float16"],
    "bfloat16": NAMED_FLOATS["bfloat16"],
    "float32": FloatFormat(8, 23, 127, "ieee"),
    "float64": FloatFormat(11, 52, 1023, "ieee"),
}


def parse_format(name):
    if not isinstance(name, str):
        return name
    if match := re.fullmatch(r"(u?)int(\d+)(_narrow)?", name):
        return IntFormat(int(match[2]), signed=not match[1], narrow=bool(match[3]))
    if match := re.fullmatch(r"e(\d+)m(\d+)b(\d+)_(\w+)", name):
        return FloatFormat(int(match[1]), int(match[2]), int(match[3]), match[4])
    if match := re.fullmatch(r"codebook\((.*)\)", name):
        return code_book([float(each) for each in match[1].split(",")])
    return (NAMED_FLOATS | NAMED_BOOKS)[name]


def rung_below(format, magnitude):
    """The highest rung that is at most `magnitude`, by bisection."""
    low, high = 0, 1
    while format.rung(high) <= magnitude:
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if format.rung(middle) <= magnitude else (low, middle)
    return low


@cache
def bounds(format, dtype):
    """The lowest and the largest value that both `format` and `dtype` hold."""
    storage = STORAGE[np.dtype(dtype).name]
    if isinstance(format, CodeBook):
        return tuple(min(max(end, storage.min), storage.max) for end in (format.min, format.max))

    def largest_shared(limit):
        value, previous = min(limit, storage.max), None
        while value != previous:
            previous = value
            value = storage.rung(rung_below(storage, value))
            value = format.rung(rung_below(format, value))
        return value

    lowest = format.min if format.min >= 0 else -largest_shared(-format.min)
    return lowest, largest_shared(format.max)


def exponent_of(value):
    """floor(log2(value)) of a positive number that float64 holds."""
    return math.frexp(value)[1] - 1
