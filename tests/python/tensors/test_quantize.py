"""`quantize` and `dequantize`: real codes and the scales that go with them."""

import fakequant as fq
import ml_dtypes
import numpy as np
import pytest
import reference
import torch
from support import (
    DTYPES,
    assert_same_bits,
    custom_formats,
    each_dtype,
    probes,
    randomness,
    to_numpy,
    to_torch,
    varied,
)

SCHEMES = [
    "int8",
    "int4:axis=0,arithmetic=reciprocal",
    "int12:axis=1,scale_format=float16",
    "int4:block=32,scale_format=bfloat16,rounding=stochastic",
    "uint8:block=-1",
    "uint4:block=16,symmetric=false",
    "uint3_narrow:axis=1,symmetric=false,scale_format=float16",
    "uint16:axis=0,block=4,symmetric=false,scale_rule=nudge",
    "int8:block=4x16,symmetric=false,scale_rule=nudge,scale_format=bfloat16",
    "int8:axis=0,arithmetic=paddle",
    "float8_e4m3fn:arithmetic=paddle",
    "float8_e4m3fnuz:block=4x16",
    "float16:axis=1,rounding=up",
    "e6m14b31_fn:block=8",
    "mxfp8",
    "mxfp6_e3m2:scale_rule=rceil",
    "mxfp4:axis=0",
    "mxint8",
    "nvfp4",
    "nvfp4:arithmetic=divide",
    "nvfp4:block=4x16,rounding=stochastic",
]
FIELDS = ["scale", "range", "zero_point", "tensor_scale"]


def code_dtype(format):
    size = next(size for size in (1, 2, 4) if format.bits <= 8 * size)
    return np.dtype(f"{'i' if format.is_integer and format.signed else 'u'}{size}")


def check(x, scheme, **options):
    options |= randomness(scheme)
    format = reference.parse_scheme(scheme).format
    expected, q = reference.simulate(x, scheme, **options), fq.quantize(x, scheme, **options)

    assert q.codes.dtype == code_dtype(format)
    # An integer code has no sign of zero, which Paddle's arithmetic keeps.
    levels = expected.levels + 0 if format.is_integer else expected.levels
    assert_same_bits(format.decode(q.codes), levels.astype(np.float64), x, scheme)
    for field in FIELDS:
        if getattr(expected, field) is None:
            assert getattr(q, field) is None, field
        else:
            assert_same_bits(getattr(q, field), getattr(expected, field), context=field)

    output = expected.output
    if format.is_integer and "paddle" in scheme:
        output = np.where(levels == 0, np.zeros_like(output), output)
    assert_same_bits(fq.dequantize(q), output, x, scheme)


@each_dtype
@pytest.mark.parametrize("scheme", SCHEMES)
def test_codes_and_scales(scheme, dtype):
    x = varied((11, 70), dtype)
    x[3], x[5, :32] = 0, np.abs(x[5, :32])
    check(x, scheme)


@pytest.mark.parametrize("scheme", ["int4:block=32", "int8:axis=1", "mxfp8:block=64x64", "nvfp4"])
def test_large_tensors(scheme):
    check(varied((515, 1001)), scheme)


@pytest.mark.parametrize(
    "format",
    [*reference.INT_NAMES, "int8_narrow", *reference.FLOAT_NAMES, *custom_formats()],
    ids=str,
)
def test_every_code(format):
    format = reference.parse_format(format)
    for dtype in (np.float32, np.float64):
        x = probes(format, dtype, limit=4096)
        check(x if format.has_nan else x[~np.isnan(x)], str(format), scale=1.0)


@pytest.mark.parametrize("name", reference.FLOAT_NAMES)
def test_float_codes_are_the_bits_of_ml_dtypes(name):
    format, dtype = reference.parse_format(name), getattr(ml_dtypes, name, np.float16)
    codes = np.arange(2**format.bits).astype(code_dtype(format))
    codes = codes[np.isfinite(format.decode(codes))]
    values = codes.view(dtype).astype(np.float32)
    assert_same_bits(fq.quantize(values, name, scale=1.0).codes, codes)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_scales_can_be_passed_back(scheme):
    options = randomness(scheme)
    for dtype in DTYPES:
        x = varied((11, 70), dtype)
        q = fq.quantize(x, scheme, **options)
        given = {field: getattr(q, field) for field in FIELDS} | options
        expected = reference.fake_quantize(x, scheme, **options)
        assert_same_bits(fq.fake_quantize(x, scheme, **given), expected, x)
        assert_same_bits(fq.quantize(x, scheme, **given).codes, q.codes, x)


def test_given_values_come_back_for_each_group():
    x = varied((4, 20))
    check(x, "uint8:axis=0,symmetric=false", scale=0.1, zero_point=7)
    check(x, "int8:block=8", range=3.0)
    check(x, "int8:axis=1,arithmetic=paddle", range=3.0)
    check(x, "nvfp4", tensor_scale=0.01)


@pytest.mark.parametrize("scheme", ["int8", "uint4:symmetric=false", "float4_e2m1fn", "nvfp4"])
def test_nan_without_a_code_is_refused(scheme):
    x = varied((3, 40))
    x[2, 39] = np.inf
    check(x, scheme)
    x[2, 39] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        fq.quantize(x, scheme)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "bfloat16"])
def test_nan_with_a_code_is_kept(name):
    x = varied((3, 40))
    x[0, 0], x[1, 1] = np.nan, -np.inf
    check(x, f"{name}:axis=0")


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("scheme", ["mxfp8", "mxfp4", "mxint8"])
def test_an_mx_scale_carries_nan_for_its_block(scheme, value):
    x = varied((2, 64))
    x[1, 3] = value
    q = fq.quantize(x, scheme)
    assert np.isnan(q.scale).tolist() == [[False, False], [True, False]]
    assert_same_bits(fq.dequantize(q), reference.fake_quantize(x, scheme), x)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_torch_tensors(scheme):
    options = randomness(scheme)
    for dtype in DTYPES:
        x = varied((11, 70), dtype)
        q, expected = fq.quantize(to_torch(x), scheme, **options), fq.quantize(x, scheme, **options)
        for field in ["codes", *FIELDS]:
            if getattr(expected, field) is None:
                assert getattr(q, field) is None
            else:
                assert isinstance(getattr(q, field), torch.Tensor)
                assert_same_bits(to_numpy(getattr(q, field)), getattr(expected, field))
        assert_same_bits(to_numpy(fq.dequantize(q)), fq.dequantize(expected), x)
