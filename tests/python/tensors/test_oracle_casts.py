"""`cast` and MX blocks against gfloat, ml_dtypes, torch's conversions and unit_scaling."""

import fakequant as fq
import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest
import reference
import torch
from reference.philox import draws
from support import (
    BFLOAT16,
    assert_same_bits,
    custom_formats,
    every_value,
    finite_only,
    probes,
    randomness,
    to_torch,
    varied,
    without_subnormal_near_ties,
)
from unit_scaling.formats import FPFormat

GFLOAT_MODES = {
    "nearest_even": gfloat.RoundMode.TiesToEven,
    "nearest_away": gfloat.RoundMode.TiesToAway,
    "toward_zero": gfloat.RoundMode.TowardZero,
    "up": gfloat.RoundMode.TowardPositive,
    "down": gfloat.RoundMode.TowardNegative,
    "stochastic": gfloat.RoundMode.Stochastic,
}


def gfloat_format(format):
    high_nans = {"ieee": 2**format.mantissa_bits - 1, "fn": 1}.get(format.specials, 0)
    return gfloat.FormatInfo(
        str(format),
        k=format.bits,
        precision=format.mantissa_bits + 1,
        bias=format.bias,
        is_signed=True,
        domain=gfloat.Domain.Extended if format.has_inf else gfloat.Domain.Finite,
        has_nz=format.has_negative_zero,
        num_high_nans=high_nans,
        has_subnormals=True,
        is_twos_complement=False,
    )


@pytest.mark.parametrize("name", [*reference.FLOAT_NAMES, *map(str, custom_formats())])
def test_gfloat_rounding(name):
    format = reference.parse_format(name)
    x = probes(format, np.float64, limit=2**16 if name in reference.FLOAT_NAMES else 4096)
    if format.bias == 0 and format.mantissa_bits == 0:
        # gfloat halves float64's least subnormal to zero before it rounds.
        x = x[np.abs(x) != 5e-324]
    # gfloat rounds away on a carry, which the complement of our draw gives.
    random = (2**23 - 1 - (draws(x.shape, 7) >> 9)).astype(np.int64)
    for rounding, mode in GFLOAT_MODES.items():
        for saturate in (True, False) if format.has_nan else (True,):
            with np.errstate(all="ignore"):
                expected = gfloat.round_ndarray(
                    gfloat_format(format), x, mode, saturate, random, 23
                )
            actual = fq.cast(x, name, rounding=rounding, saturate=saturate, **randomness(rounding))
            assert_same_bits(actual, expected, x, f"{rounding}, saturate={saturate}")


@pytest.mark.parametrize(
    ("scheme", "name"),
    [
        ("mxfp8", "mxfp8_e4m3"),
        ("mxfp8_e5m2", "mxfp8_e5m2"),
        ("mxfp6_e2m3", "mxfp6_e2m3"),
        ("mxfp6_e3m2", "mxfp6_e3m2"),
        ("mxfp4", "mxfp4_e2m1"),
        ("mxint8", "mxint8"),
    ],
)
def test_gfloat_mx_blocks(scheme, name):
    info = getattr(gfloat.formats, f"format_info_{name}")
    # mxint8's step stops at 2^-127, while gfloat's, a scale times 2^-6, goes lower.
    least = -112 if scheme == "mxint8" else -128
    x = varied((64, 32), np.float64) * np.exp2(np.linspace(least, 124, 64))[:, None]
    x[0], x[32] = 0, np.arange(-16, 16) * 7.5
    expected = [gfloat.quantize_block(info, block, gfloat.compute_scale_amax) for block in x]
    assert_same_bits(fq.fake_quantize(x, scheme), np.array(expected), x)


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16, np.float32])
@pytest.mark.parametrize("name", reference.FLOAT_NAMES)
def test_ml_dtypes(name, dtype):
    x = probes(name, dtype) if dtype is np.float32 else every_value(dtype)
    with np.errstate(all="ignore"):
        if not reference.parse_format(name).has_nan:
            # ml_dtypes has no code to give NaN in 4 or 6 bits.
            x = x[~np.isnan(x)]
        expected = x.astype(getattr(ml_dtypes, name, np.float16)).astype(np.float32).astype(dtype)
    assert_same_bits(fq.cast(x, name, saturate=False), expected, x)


@pytest.mark.parametrize(
    "name",
    ["float16", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"],
)
def test_torch_conversions(name):
    x = finite_only(probes(name, np.float32))
    # Whether torch saturates depends on its version.
    x = to_torch(x[np.abs(x) <= torch.finfo(getattr(torch, name)).max])
    assert_same_bits(fq.cast(x, name), x.to(getattr(torch, name)).float(), x)


@pytest.mark.parametrize("m", [0, 1, 2, 3, 7, 10, 22])
@pytest.mark.parametrize("e", range(2, 8))
def test_unit_scaling(e, m):
    x = to_torch(without_subnormal_near_ties(reference.FloatFormat(e, m, 2 ** (e - 1), "none")))
    format = fq.FloatFormat(e, m, bias=2 ** (e - 1), specials="none")
    expected = FPFormat(e, m, rounding="nearest").quantise(x)
    assert_same_bits(fq.cast(x, format, rounding="nearest_zero"), expected, x)
