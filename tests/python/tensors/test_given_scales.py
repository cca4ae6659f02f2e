"""`fake_quantize` with a scale, range, zero point or tensor scale from the caller."""

import fakequant as fq
import numpy as np
import pytest
import reference
from reference.groups import Groups
from support import (
    DTYPES,
    assert_same_bits,
    each_dtype,
    generator,
    probes,
    randomness,
    to_numpy,
    to_torch,
    varied,
    with_neighbours,
)

GRANULARITIES = [
    ((5, 67), "axis=0"),
    ((5, 67), "axis=1"),
    ((3, 5, 19), "axis=-2"),
    ((3, 70), "block=16"),
    ((11, 21), "axis=0,block=4"),
    ((2, 3, 41), "block=-1"),
    ((2, 11, 37), "block=4x16"),
]


def check(x, scheme, **options):
    options |= randomness(scheme)
    expected = reference.fake_quantize(x, scheme, **options)
    assert_same_bits(fq.fake_quantize(x, scheme, **options), expected, x, f"{scheme} {options}")


def scale_shape(shape, granularity):
    scheme = reference.parse_scheme(f"int8:{granularity}")
    return Groups(shape, scheme.axis, scheme.block).shape


@pytest.mark.parametrize("arithmetic", ["divide", "reciprocal"])
@pytest.mark.parametrize("rounding", reference.MODES)
@pytest.mark.parametrize(
    "name", ["int4", "uint8", "int8_narrow", "float8_e4m3fn", "float8_e5m2fnuz", "e3m0b3_fn"]
)
def test_scaled_codes_and_midpoints(name, rounding, arithmetic):
    scheme = f"{name}:rounding={rounding},arithmetic={arithmetic}"
    for dtype in DTYPES:
        for scale in (1.0, 0.1, 3.0, 2.0**-126, 3e38):
            with np.errstate(all="ignore"):
                x = with_neighbours(probes(name, np.float32).astype(float) * scale, dtype)
            check(x, scheme, scale=scale)


@pytest.mark.parametrize("rounding", reference.MODES)
@pytest.mark.parametrize("name", ["uint3", "int3", "uint3_narrow", "int3_narrow"])
def test_every_zero_point(name, rounding):
    format, scheme = reference.parse_format(name), f"{name}:symmetric=false,rounding={rounding}"
    for dtype in DTYPES:
        for zero_point in range(int(format.min), int(format.max) + 1):
            check(probes("int5", dtype), scheme, scale=0.5, zero_point=zero_point)


@pytest.mark.parametrize("zero_point", [0, 1, 40001, 65535])
def test_sixteen_bit_zero_points(zero_point):
    x = probes("uint16", np.float32, limit=4096)
    check(x, "uint16:symmetric=false", scale=1.0, zero_point=zero_point)


@each_dtype
@pytest.mark.parametrize(("shape", "granularity"), GRANULARITIES, ids=str)
def test_a_value_for_each_group(shape, granularity, dtype):
    x, groups, rng = varied(shape, dtype), scale_shape(shape, granularity), generator(shape)
    x.flat[[0, 9, -1]] = np.nan, np.inf, -np.inf
    real = np.float64 if dtype is np.float64 else np.float32
    scale = rng.uniform(0.01, 0.5, groups).astype(real)
    zero_point = rng.integers(16, size=groups, dtype=np.int32)
    check(x, f"int4:{granularity}", scale=scale)
    check(x, f"float6_e2m3fn:{granularity},rounding=stochastic", scale=scale)
    check(x, f"uint4:{granularity},symmetric=false", scale=scale, zero_point=zero_point)
    check(x, f"int4:{granularity}", range=scale * 8)
    check(x, f"int4:{granularity},scale_format=bfloat16", range=scale * 8)
    check(x, f"int4:{granularity},arithmetic=paddle", range=scale * 8)


@pytest.mark.parametrize(("shape", "granularity"), GRANULARITIES, ids=str)
def test_one_value_for_all_groups(shape, granularity):
    x = varied(shape)
    check(x, f"int4:{granularity}", scale=0.3)
    check(x, f"int4:{granularity}", scale=np.array(0.3, np.float32))
    check(x, f"int4:{granularity}", range=np.float32(2.5))
    check(x, f"uint4:{granularity},symmetric=false", scale=2, zero_point=3)
    scale = np.full(scale_shape(shape, granularity), 0.3, np.float32)
    check(x, f"uint4:{granularity},symmetric=false", scale=scale, zero_point=np.array(3))


@each_dtype
@pytest.mark.parametrize("range", [0.0, 1e-45, 1e-31, 1e-30, 2e-30, 0.7, 127.0, 1e37, 3.4e38])
@pytest.mark.parametrize("name", ["int8", "float8_e4m3fn"])
def test_ranges_of_every_size(name, range, dtype):
    largest = float(reference.parse_format(name).max)
    with np.errstate(all="ignore"):
        x = probes(name, np.float32).astype(float)
        x = with_neighbours(np.concatenate([x, x * range / largest]), dtype)
    check(x, name, range=range)
    check(x, f"{name}:arithmetic=paddle", range=range)


@each_dtype
def test_a_subnormal_scale_may_divide(dtype):
    x = with_neighbours(np.arange(300) * 2.0**-141, dtype)
    check(x, "int8", scale=2.0**-140)


@pytest.mark.parametrize("rule", ["floor", "ceil", "rceil", "even"])
def test_a_range_gives_a_power_of_two(rule):
    ranges = np.array([[0], [0.4], [4], [6], [6.5], [7.5]], np.float32)
    check(varied((6, 32)), f"mxfp4:scale_rule={rule}", range=ranges)


@pytest.mark.parametrize("given", [{"scale": 0.5}, {"range": 3.0}], ids=str)
def test_nan_does_not_spread_under_a_given_mx_scale(given):
    x = varied((2, 32))
    x[0, 3], x[1, 5] = np.nan, np.inf
    check(x, "mxfp4", **given)


@each_dtype
@pytest.mark.parametrize("tensor_scale", [2.0**-120, 1e-5, 0.003, 1.0, 1e30, 1e36])
def test_tensor_scale(tensor_scale, dtype):
    x = varied((9, 40), dtype)
    check(x, "nvfp4", tensor_scale=tensor_scale)
    check(x, "nvfp4", tensor_scale=tensor_scale, range=1.7)


@pytest.mark.parametrize("scale_dtype", DTYPES)
@pytest.mark.parametrize("zero_point_dtype", [np.uint8, np.int16, np.int64])
def test_other_dtypes_and_strides_of_scales(scale_dtype, zero_point_dtype):
    scale = np.linspace(0.1, 1, 12).astype(scale_dtype)[::-2]
    zero_point = np.arange(12, dtype=zero_point_dtype)[::2]
    check(varied((6, 20)), "uint4:axis=0,symmetric=false", scale=scale, zero_point=zero_point)


def test_torch_scales():
    x, scheme = varied((6, 20)), "uint4:axis=0,symmetric=false"
    scale, zero_point = np.linspace(0.1, 1, 6, dtype=np.float32), np.arange(6, dtype=np.int32)
    actual = fq.fake_quantize(
        to_torch(x), scheme, scale=to_torch(scale), zero_point=to_torch(zero_point)
    )
    expected = reference.fake_quantize(x, scheme, scale=scale, zero_point=zero_point)
    assert_same_bits(to_numpy(actual), expected, x)


@each_dtype
@pytest.mark.parametrize(("shape", "granularity"), GRANULARITIES, ids=str)
def test_numbers_beside_a_torch_tensor(shape, granularity, dtype):
    x, scheme = varied(shape, dtype), f"uint4:{granularity},symmetric=false"
    expected = reference.fake_quantize(x, scheme, scale=0.3, zero_point=5)
    for view in x, np.asfortranarray(x):
        actual = fq.fake_quantize(to_torch(view), scheme, scale=0.3, zero_point=5)
        assert_same_bits(to_numpy(actual), expected, x)


@pytest.mark.parametrize("x_dtype", [np.float32, np.float64])
@pytest.mark.parametrize("dtype", ["<f2", "<f4", "<f8", ">f4", "<i4", "<i8", ">i4", "<u4"])
def test_dense_scales_of_other_dtypes(dtype, x_dtype):
    x, scale = varied((6, 20), x_dtype), np.linspace(1, 7.3, 6).astype(dtype)
    check(x, "int4:axis=0", scale=scale)
    check(x, "int4:axis=0", scale=scale[1])


@pytest.mark.parametrize("wrap", [np.asarray, to_torch], ids=["numpy", "torch"])
def test_values_that_only_look_like_numbers(wrap):
    x = wrap(varied((4, 16)))
    with pytest.raises(TypeError, match="scale must be a real number"):
        fq.fake_quantize(x, "int8", scale=True)
    with pytest.raises(TypeError, match=r"scale must be .*real.*, got (bool|ndarray)$"):
        fq.fake_quantize(x, "int8", scale=wrap(np.ones(1, bool)))
    for function in fq.fake_quantize, fq.quantize:
        with pytest.raises(ValueError, match=r"^scale must be finite, got an integer beyond"):
            function(x, "int8", scale=10**400)


def last_of_four(good, bad, dtype=np.float32):
    return np.array([good, good, good, bad], dtype)


BAD_SCALES = [
    *(("int8:axis=0", "scale", bad, {}) for bad in (0.0, -0.0, -1.0, np.inf, np.nan)),
    *(("int8:axis=0", "scale", last_of_four(1, bad), {}) for bad in (0, -1, np.inf, np.nan)),
    ("int8:axis=1,block=-1", "scale", last_of_four(1, 0)[:, None], {}),
    ("int8", "scale", 1e-60, {}),
    ("int8", "scale", 1e60, {}),
    ("int8:arithmetic=reciprocal", "scale", 2.0**-127, {}),
    *(("int8", "range", bad, {}) for bad in (-1.0, np.inf, np.nan)),
    ("int8:axis=0,arithmetic=paddle", "range", last_of_four(1, -1), {}),
    *(("nvfp4", "tensor_scale", bad, {}) for bad in (0.0, -1.0, 2.0**-121, np.inf, np.nan)),
    *(("uint8:symmetric=false", "zero_point", bad, {"scale": 1.0}) for bad in (-1, 256, 2**32)),
    ("int8_narrow:symmetric=false", "zero_point", -128, {"scale": 1.0}),
    ("int4:axis=0,symmetric=false", "zero_point", last_of_four(0, 8, np.int32), {"scale": 1.0}),
    ("int4:axis=0,symmetric=false", "zero_point", last_of_four(0, 2**32, np.int64), {"scale": 1.0}),
]


@pytest.mark.parametrize(("scheme", "argument", "value", "others"), BAD_SCALES, ids=str)
def test_a_bad_scale_is_refused_before_anything_is_written(scheme, argument, value, others):
    x, out = varied((4, 16)), np.full((4, 16), 99, np.float32)
    with pytest.raises(ValueError, match=argument):
        fq.fake_quantize(x, scheme, out=out, **{argument: value}, **others)
    assert np.all(out == 99)
    with pytest.raises(ValueError, match=argument):
        fq.quantize(x, scheme, **{argument: value}, **others)
