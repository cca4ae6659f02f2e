"""`fake_quantize` with computed scales against the reference."""

import fakequant as fq
import ml_dtypes
import numpy as np
import pytest
import reference
from reference.schemes import MX_ELEMENTS
from support import (
    BFLOAT16,
    DTYPES,
    assert_same_bits,
    custom_formats,
    each_dtype,
    generator,
    probes,
    randomness,
    to_numpy,
    to_torch,
    varied,
    with_neighbours,
)

E8M0, E4M3 = "scale_format=float8_e8m0fnu", "scale_format=float8_e4m3fn"
MX_RULES = ["floor", "ceil", "rceil", "even"]

# One scheme for each way to find and apply a scale.
KINDS = [
    "int8:",
    "uint4:",
    "int4_narrow:arithmetic=reciprocal,scale_format=bfloat16",
    "int8:arithmetic=paddle",
    "uint4:symmetric=false",
    "int8:symmetric=false,scale_rule=nudge,arithmetic=reciprocal",
    "float8_e4m3fn:scale_format=float16",
    "float8_e5m2:rounding=stochastic",
    f"float4_e2m1fn:{E8M0}",
    f"float4_e2m1fn:{E4M3}",
]

GRANULARITIES = [
    ((1,), ""),
    ((5, 67), ""),
    ((37,), "axis=0"),
    ((5, 67), "axis=0"),
    ((5, 67), "axis=1"),
    ((67, 2), "axis=-1"),
    ((3, 5, 19), "axis=1"),
    ((3, 5, 2, 3), "axis=-3"),
    ((1, 4, 1), "axis=1"),
    ((3, 64), "block=32"),
    ((3, 70), "block=16"),
    ((3, 33), "block=32"),
    ((2, 300), "block=128"),
    ((4, 23), "block=7"),
    ((4, 9), "block=1"),
    ((20, 8), "block=2"),
    ((4, 9), "block=100"),
    ((70, 21), "axis=0,block=32"),
    ((2, 11, 3), "axis=1,block=4"),
    ((2, 3, 41), "block=-1"),
    ((2, 13, 35), "axis=1,block=-1"),
    ((32, 64), "block=16x32"),
    ((11, 37), "block=4x16"),
    ((2, 3, 7, 10), "block=3x4"),
    ((9, 20), "block=1x8"),
    ((9, 20), "block=4x1"),
    ((5, 6), "block=128x128"),
]

# Long enough to be split among threads and cache-sized pieces along each axis in turn.
LARGE = [
    ((2_100_001,), ""),
    ((3, 300_007), "axis=0"),
    ((150_001, 3), "axis=0"),
    ((200_003, 3), "axis=1"),
    ((7, 70_001), "axis=1"),
    ((61, 37, 301), "axis=1"),
    ((3, 2, 100_003), "axis=1"),
    ((1_000_003,), "block=32"),
    ((517, 1024), "block=16"),
    ((700, 1001), "block=128"),
    ((2, 300_007), "block=140000"),
    ((3, 200_003), "block=-1"),
    ((70, 9001), "axis=0,block=32"),
    ((2, 9001, 33), "axis=1,block=-1"),
    ((2, 515, 643), "block=128x128"),
    ((900, 1100), "block=700x600"),
]


def join(scheme, options):
    name, _, own = scheme.partition(":")
    return f"{name}:{','.join(filter(None, [own, options]))}".rstrip(":")


def check(x, scheme):
    scheme, options = scheme.rstrip(":"), randomness(scheme)
    expected = reference.fake_quantize(x, scheme, **options)
    assert_same_bits(fq.fake_quantize(x, scheme, **options), expected, x, scheme)


def rows_of_every_size(dtype, width=8):
    """Rows from the dtype's least subnormal to its largest value; some one-sided, some zero."""
    info, rng = ml_dtypes.finfo(dtype), generator("sizes")
    least = info.minexp - info.nmant
    powers = np.unique(np.clip(np.r_[least : least + 60, -155:135, 1015:1025], least, info.maxexp))
    x = np.ldexp(rng.uniform(-0.99, 0.99, (powers.size, width)), powers[:, None])
    x[1::7], x[2::7] = np.abs(x[1::7]), -np.abs(x[2::7])
    top = float(info.max)
    edges = [[0, 0], [-0.0, -0.0], [top, -top], [top, 1], [-top, 1], [3, 3], [-3, -3]]
    return np.concatenate([x, np.tile(edges, width // 2)]).astype(dtype)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("shape", "granularity"), GRANULARITIES, ids=str)
def test_granularities(shape, granularity, kind):
    for dtype in DTYPES:
        check(varied(shape, dtype), join(kind, granularity))


@pytest.mark.parametrize(("shape", "granularity"), LARGE, ids=str)
def test_large_tensors(shape, granularity):
    x = varied(shape)
    check(x, join("int4:rounding=stochastic", granularity))
    check(x, join("uint8:symmetric=false,scale_rule=nudge", granularity))
    check(x.astype(BFLOAT16), join(f"float4_e2m1fn:{E4M3}", granularity))


@pytest.mark.parametrize("granularity", ["", "axis=0", "axis=1", "block=32", "block=2x16"])
def test_the_largest_value_is_found_wherever_it_is(granularity):
    for position in range(3 * 67):
        x = np.full((3, 67), 0.3, np.float32)
        x.flat[position] = -50
        check(x, join("int4", granularity))


@pytest.mark.parametrize("arithmetic", ["divide", "reciprocal", "paddle"])
@pytest.mark.parametrize("rounding", reference.MODES)
@pytest.mark.parametrize("name", ["int3", "int16", "float6_e3m2fn", "float8_e4m3fn"])
def test_roundings_and_arithmetics(name, rounding, arithmetic):
    for dtype in DTYPES:
        for granularity in ("block=32", "axis=1"):
            scheme = f"{name}:{granularity},rounding={rounding},arithmetic={arithmetic}"
            check(varied((6, 75), dtype), scheme)


@pytest.mark.parametrize("rounding", reference.MODES)
@pytest.mark.parametrize("kind", ["uint4:symmetric=false,block=32", "mxfp6_e2m3", "nvfp4"])
def test_roundings_with_each_kind_of_scale(kind, rounding):
    check(varied((6, 75)), join(kind, f"rounding={rounding}"))


@pytest.mark.parametrize("name", [*reference.FLOAT_NAMES, *reference.INT_NAMES])
def test_named_formats(name):
    for dtype in DTYPES:
        check(rows_of_every_size(dtype), f"{name}:axis=0")


@pytest.mark.parametrize("format", custom_formats(), ids=str)
def test_custom_formats(format):
    for dtype in (np.float32, np.float64):
        check(rows_of_every_size(dtype), f"{format}:axis=0")


@each_dtype
@pytest.mark.parametrize("scale_format", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    "kind",
    [
        "int2",
        "int8:arithmetic=reciprocal",
        "float8_e5m2fnuz",
        *(
            f"{name}:symmetric=false,scale_rule={rule}"
            for name in ("uint2_narrow", "int8", "uint16")
            for rule in ("cover", "nudge")
        ),
    ],
)
def test_scales_of_every_size(kind, scale_format, dtype):
    check(rows_of_every_size(dtype), join(kind, f"axis=0,scale_format={scale_format}"))


@each_dtype
@pytest.mark.parametrize("name", ["int2", "int8", "int16", "float8_e4m3fn", "float8_e5m2"])
def test_paddle_ranges_of_every_size(name, dtype):
    check(rows_of_every_size(dtype), f"{name}:axis=0,arithmetic=paddle")


@each_dtype
@pytest.mark.parametrize("rule", MX_RULES)
@pytest.mark.parametrize(
    "name", [*MX_ELEMENTS, f"int4:block=32,{E8M0}", f"e3m0b3_none:block=32,{E8M0}"]
)
def test_mx_rules(name, rule, dtype):
    scheme = join(name, f"scale_rule={rule}")
    check(rows_of_every_size(dtype, 32), scheme)
    # Each rule changes its mind where a block's largest value is a code or a midpoint.
    peaks = probes(reference.parse_scheme(scheme).format, dtype)
    with np.errstate(invalid="ignore"):
        check((peaks[:, None].astype(float) * np.linspace(1, 0, 32) ** 4).astype(dtype), scheme)


@each_dtype
@pytest.mark.parametrize("arithmetic", ["", "arithmetic=divide", "arithmetic=reciprocal"])
@pytest.mark.parametrize("name", ["nvfp4", f"int4:block=16,{E4M3}"])
def test_two_level_scales(name, arithmetic, dtype):
    x, scheme = rows_of_every_size(dtype, 32), join(name, arithmetic)
    for start in [*range(0, len(x), 12), len(x) - 7]:
        check(x[start : start + 24], scheme)
    check(np.zeros((2, 16), dtype), scheme)


def test_nvfp4_block_scales_at_every_tie():
    peaks = probes("float8_e4m3fn", np.float32)
    peaks = with_neighbours(peaks[np.abs(peaks) <= 448] * 6, np.float32)
    peaks = peaks[np.abs(peaks) <= 2688]
    check((peaks[:, None] * np.linspace(1, -1, 16)).astype(np.float32), "nvfp4")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "granularity", ["", "axis=0", "axis=1", "block=16", "axis=0,block=4", "block=4x16"]
)
def test_non_finite_values(granularity, kind):
    for dtype in DTYPES:
        x = varied((12, 50), dtype)
        x[0, 0], x[2, 17], x[5, 49], x[11, 49] = np.nan, np.inf, -np.inf, -np.nan
        check(x, join(kind, granularity))
        x[7], x[:, 20] = np.nan, np.inf
        check(x, join(kind, granularity))
        check(np.full((2, 3), np.nan, dtype), join(kind, granularity))


@pytest.mark.parametrize("kind", KINDS)
def test_torch_tensors(kind):
    scheme, options = join(kind, "block=16"), randomness(kind)
    for dtype in DTYPES:
        x = varied((5, 40), dtype)
        actual = to_numpy(fq.fake_quantize(to_torch(x), scheme, **options))
        assert_same_bits(actual, reference.fake_quantize(x, scheme, **options), x)
