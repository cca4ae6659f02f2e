"""`finfo` against ml_dtypes for named formats, and against the reference for the others."""

import fakequant as fq
import ml_dtypes
import numpy as np
import pytest
import reference
from reference import exact
from support import custom_formats

FIELDS = list(exact.finfo(reference.parse_format("float16")))
NEED_ONE = {"eps", "epsneg", "machep", "negep", "precision", "resolution"}


def fields(info, names=FIELDS):
    return {name: float(getattr(info, name)) for name in names}


@pytest.mark.parametrize("name", [*reference.FLOAT_NAMES, "float8_e8m0fnu"])
def test_named_formats_equal_ml_dtypes(name):
    dtype = getattr(ml_dtypes, name, np.float16)
    expected = fields(ml_dtypes.finfo(dtype))
    assert fields(fq.finfo(name)) == expected
    assert fields(fq.finfo(dtype)) == expected


def test_the_widest_format_equals_numpy():
    assert fields(fq.finfo(fq.FloatFormat(8, 23))) == fields(np.finfo(np.float32))


@pytest.mark.parametrize(
    "format", [*map(reference.parse_format, reference.FLOAT_NAMES), *custom_formats()], ids=str
)
def test_limits_follow_from_the_parameters(format):
    holds_one = format.bias > 0 and format.max > 1
    names = [name for name in FIELDS if holds_one or name not in NEED_ONE]
    expected = exact.finfo(format)
    ours = fq.FloatFormat(format.exponent_bits, format.mantissa_bits, format.bias, format.specials)
    assert fields(fq.finfo(ours), names) == {name: float(expected[name]) for name in names}


@pytest.mark.parametrize("name", [*reference.INT_NAMES, "int8_narrow", "uint2_narrow"])
def test_an_integer_format_has_only_bits_and_bounds(name):
    format, info = reference.parse_format(name), fq.finfo(name)
    assert (info.bits, info.min, info.max) == (format.bits, format.min, format.max)
    assert {field for field in FIELDS if getattr(info, field) is not None} == {"bits", "min", "max"}
