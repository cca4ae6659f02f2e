"""`cast` against the reference, on every code, every midpoint and the floats beside each."""

import importlib

import fakequant as fq
import ml_dtypes
import numpy as np
import pytest
import reference
from support import (
    DTYPES,
    assert_same_bits,
    custom_formats,
    each_dtype,
    every_value,
    probes,
    randomness,
    to_numpy,
    to_torch,
)


def check_every_mode(x, format, reference_format):
    for rounding in reference.MODES:
        options = {"rounding": rounding, **randomness(rounding)}
        expected = reference.cast(x, reference_format, **options)
        assert_same_bits(fq.cast(x, format, **options), expected, x, rounding)
        # A format without NaN has nothing to overflow to.
        if reference.parse_format(reference_format).has_nan:
            expected = reference.cast(x, reference_format, saturate=False, **options)
        actual = fq.cast(x, format, saturate=False, **options)
        assert_same_bits(actual, expected, x, f"{rounding}, not saturating")


@each_dtype
@pytest.mark.parametrize("name", reference.FLOAT_NAMES)
def test_named_floats(name, dtype):
    x = every_value(dtype) if np.dtype(dtype).itemsize == 2 else probes(name, dtype)
    check_every_mode(x, name, name)


@each_dtype
@pytest.mark.parametrize("name", reference.INT_NAMES)
def test_named_integers(name, dtype):
    check_every_mode(probes(name, dtype), name, name)


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("bits", [2, 3, 8, 9, 12, 16])
def test_narrow_integers(bits, signed):
    format = reference.IntFormat(bits, signed, narrow=True)
    for dtype in DTYPES:
        x = probes(format, dtype, limit=4096)
        check_every_mode(x, fq.IntFormat(bits, signed=signed, narrow=True), format)


@pytest.mark.parametrize("format", custom_formats(), ids=str)
def test_custom_floats(format):
    ours = fq.FloatFormat(format.exponent_bits, format.mantissa_bits, format.bias, format.specials)
    for dtype in DTYPES:
        check_every_mode(probes(format, dtype, limit=4096), ours, format)


@each_dtype
@pytest.mark.parametrize("name", ["int4", "float8_e5m2fnuz"])
def test_torch_tensors(name, dtype):
    x = probes(name, dtype)
    for rounding in reference.MODES:
        options = {"rounding": rounding, "saturate": False, **randomness(rounding)}
        actual = to_numpy(fq.cast(to_torch(x), name, **options))
        assert_same_bits(actual, reference.cast(x, name, **options), x, rounding)


@each_dtype
def test_every_length_of_tail(dtype):
    values = np.linspace(-7, 7, 150).astype(dtype)
    for length in range(1, 150):
        buffer = np.full(length + 2, 99, dtype)
        fq.cast(values[:length], "float4_e2m1fn", out=buffer[1:-1])
        assert_same_bits(buffer[1:-1], reference.cast(values[:length], "float4_e2m1fn"))
        assert buffer[0] == buffer[-1] == 99


@pytest.mark.parametrize(
    ("format", "name"),
    [
        (np.float16, "float16"),
        (np.dtype(np.float16), "float16"),
        (np.int8, "int8"),
        (np.dtype(np.uint16), "uint16"),
        (ml_dtypes.int4, "int4"),
        (ml_dtypes.bfloat16, "bfloat16"),
        (np.dtype(ml_dtypes.float8_e4m3fnuz), "float8_e4m3fnuz"),
        ("FLOAT8_E4M3FN", "float8_e4m3fn"),
        ("UInt3", "uint3"),
        ("int8_narrow", "int8_narrow"),
        ("e5m3b15_ieee", "e5m3b15_ieee"),
        (fq.FloatFormat(5, 3), "e5m3b15_ieee"),
        (fq.IntFormat(5), "int5"),
    ],
    ids=str,
)
def test_ways_to_name_a_format(format, name):
    x = probes(name, np.float32, limit=4096)
    assert_same_bits(fq.cast(x, format), reference.cast(x, name), x)


@pytest.mark.parametrize("framework", ["paddle", "torch"])
@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "int8"])
def test_a_frameworks_dtype_names_a_format(framework, name):
    dtype = getattr(importlib.import_module(framework), name)
    x = np.float32([0.3, -2.7, 1000.5])
    assert np.array_equal(fq.cast(x, dtype), reference.cast(x, name))
    assert fq.Scheme(dtype) == fq.Scheme(name)
