"""Each method of Calibrator against brute force."""

import pickle

import fakequant as fq
import ml_dtypes
import numpy as np
import pytest
import reference
from reference import calibration
from support import assert_same_bits, each_dtype, generator, varied

COUNT = 10_000
KINDS = ["gaussian", "heavy", "relu", "negative", "constant", "dead"]
SMOOTH = KINDS[:4]
METHODS = ["abs_max", "percentile", "mse", "kl"]


@pytest.fixture(scope="module")
def x():
    """A column of each kind."""
    rng = generator("channels")
    columns = [
        rng.standard_normal(COUNT) * 3,
        rng.standard_t(3, COUNT) / 100,
        np.maximum(rng.standard_normal(COUNT) + 1, 0),
        -rng.exponential(40, COUNT),
        np.full(COUNT, 0.7),
        np.zeros(COUNT),
    ]
    return np.stack(columns, axis=1).astype(np.float32)


def calibrate(x, scheme, method, **options):
    calibrator = fq.Calibrator(scheme, method, **options)
    for batch in np.array_split(x, 7):
        calibrator.update(batch)
    return calibrator.result()


def errors(x, result):
    """By column, with the reference's rounding."""
    y = reference.fake_quantize(x, str(result.scheme), **result.arguments)
    return np.mean((y.astype(np.float64) - x) ** 2, axis=0)


@each_dtype
@pytest.mark.parametrize(
    "scheme",
    [
        "int8",
        "int4:axis=0,scale_format=float16",
        "uint8:axis=-1",
        "int8:axis=1,arithmetic=paddle",
        "uint4:axis=1,symmetric=false",
        "int8:symmetric=false,scale_rule=nudge",
        "float8_e4m3fn:axis=1,scale_format=float8_e8m0fnu",
        "nvfp4",
    ],
)
def test_abs_max_gives_the_scales_that_the_whole_tensor_would(x, scheme, dtype):
    x = x[:320].astype(dtype)
    calibrator = fq.Calibrator(scheme)
    for batch in np.array_split(x, 3, axis=1 if "axis=0" in scheme else 0):
        calibrator.update(batch)
    result = calibrator.result()
    actual = fq.fake_quantize(x, scheme, **result.arguments)
    assert_same_bits(actual, reference.fake_quantize(x, scheme))
    assert np.array_equal(fq.dequantize(fq.quantize(x, scheme, **result.arguments)), actual)
    assert result.high.dtype == (np.float64 if dtype == np.float64 else np.float32)


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        ("int8", {"low": -254, "high": 254, "scale": 2, "range": 254}),
        ("uint4", {"low": 0, "high": 30, "scale": 2, "range": 30}),
        ("int8:arithmetic=paddle", {"low": -254, "high": 254, "range": 254}),
        ("int2:symmetric=false", {"low": -254, "high": 30, "scale": 127, "zero_point": 0}),
        ("nvfp4", {"low": -254, "high": 254, "tensor_scale": np.float32(254) / 2688}),
    ],
)
def test_fields_that_do_not_apply_are_none(scheme, expected):
    result = calibrate(np.float32([-254, 1, 30]), scheme, "abs_max")
    fields = {name: value for name, value in vars(result).items() if value is not None}
    assert fields.pop("scheme") == fq.Scheme(scheme)
    assert fields == expected
    assert all(isinstance(each, np.ndarray) and each.shape == () for each in fields.values())


@pytest.mark.parametrize("share", [0.5, 50, 90, 99, 99.9, 99.99, 100])
def test_percentile_is_within_one_percent(x, share):
    def expected(values):
        return [max(calibration.percentile(column, share), 0) for column in values.T]

    def result(scheme):
        return calibrate(x, scheme, "percentile", percentile=share)

    np.testing.assert_allclose(result("float8_e5m2:axis=1").range, expected(abs(x)), rtol=0.01)
    np.testing.assert_allclose(result("uint8:axis=1").range, expected(x), rtol=0.01)
    tails = result("uint8:axis=1,symmetric=false")
    np.testing.assert_allclose([-tails.low, tails.high], [expected(-x), expected(x)], rtol=0.01)
    whole = calibration.percentile(abs(x), share)
    np.testing.assert_allclose(result("int8").range, whole, rtol=0.01)
    np.testing.assert_allclose(result("nvfp4").tensor_scale, whole / 2688, rtol=0.01, atol=2**-120)


@pytest.mark.parametrize(("channels", "outlier"), [(1, 3e38), (16, 1e30), (200, 1e6), (200, 1e9)])
def test_an_outlier_does_not_move_a_percentile(channels, outlier):
    x = generator(channels).standard_normal((2000, channels), np.float32)
    x[-1] = outlier
    expected = np.percentile(abs(x), 99.9, axis=0, method="inverted_cdf")
    actual = calibrate(x, "int8:axis=1", "percentile", percentile=99.9).range
    np.testing.assert_allclose(actual, expected, rtol=0.01)


def test_histogram_growth():
    """A range of 1e-7, then 1e4. One lost count would move a percentile across the gap."""
    small = generator("growth").uniform(1e-8, 1e-7, 1000).astype(np.float32)
    both = np.concatenate([small, small * np.float32(1e11)])
    for share in (0.05, 25, 50, 50.05, 100):
        calibrator = fq.Calibrator("int8", "percentile", percentile=share)
        calibrator.update(both[:1000])
        size = len(pickle.dumps(calibrator))
        calibrator.update(both[1000:])
        assert len(pickle.dumps(calibrator)) == size
        expected = calibration.percentile(both, share)
        assert calibrator.result().range == pytest.approx(expected, rel=0.01, abs=0)


def assert_least_error(x, result, brute_force):
    actual = errors(x, result)
    for column, kind in enumerate(SMOOTH):
        assert actual[column] <= 1.02 * brute_force(x[:, column]), kind
    assert actual[KINDS.index("constant")] < 1e-12
    assert result.low[KINDS.index("dead")] == 0 == result.high[KINDS.index("dead")]


@pytest.mark.parametrize(
    "format",
    [
        *("int2", "int3_narrow", "int4", "int6", "int8", "uint4", "uint8"),
        *("float4_e2m1fn", "float6_e2m3fn", "float8_e4m3fn", "float8_e5m2", "float8_e3m4"),
    ],
)
def test_mse_is_within_two_percent(x, format):
    result = calibrate(x, f"{format}:axis=1", "mse")
    assert_least_error(x, result, lambda values: calibration.least_symmetric_error(values, format))
    assert result.range[KINDS.index("constant")] == np.float32(0.7)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("rule", ["cover", "nudge"])
def test_asymmetric_mse_is_within_two_percent(x, bits, rule):
    result = calibrate(x, f"uint{bits}:axis=1,symmetric=false,scale_rule={rule}", "mse")
    assert_least_error(x, result, lambda values: calibration.least_asymmetric_error(values, bits))


@pytest.mark.parametrize(
    "scheme",
    [
        "int4:rounding=toward_zero",
        "int3:rounding=up",
        "int3:rounding=stochastic",
        "int4:scale_format=float8_e8m0fnu",
        "float4_e2m1fn:scale_format=float8_e8m0fnu,scale_rule=even",
        "int4:scale_format=bfloat16",
        "int12",
        "int16",
    ],
)
def test_mse_follows_the_rest_of_the_scheme(x, scheme):
    values = x[:, 0]

    def error(range):
        return np.mean((fq.fake_quantize(values, scheme, range=range, seed=0) - values) ** 2)

    least = min(map(error, abs(values).max() * np.exp2(np.linspace(-3, 1, 201))))
    assert error(calibrate(values, scheme, "mse").range) <= 1.03 * least


def test_mse_clips_an_outlier_only_where_that_pays():
    values = generator("outlier").standard_normal(200_000, np.float32)
    for outlier, clips in ((200, True), (1e6, False)):
        values[0] = outlier
        result = calibrate(values, "int4", "mse")
        assert errors(values, result) <= 1.02 * calibration.least_symmetric_error(values, "int4")
        assert (result.range < outlier / 10) == clips


@pytest.mark.parametrize(("format", "levels"), [("int8", 128), ("int4", 8), ("uint8", 256)])
def test_kl_picks_the_least_divergence(x, format, levels):
    ranges = calibrate(x, f"{format}:axis=1", "kl").range
    magnitudes = np.maximum(x, 0) if format == "uint8" else abs(x)
    for column, range in zip(magnitudes.T, ranges, strict=True):
        divergences = calibration.divergences(column, levels) if column.any() else {0: 0}
        assert divergences[float(range)] == pytest.approx(min(divergences.values()), abs=1e-9)


def ordinary_data():
    rng = generator("ordinary")
    z = rng.standard_normal(50_000)
    powers = np.exp(3 * z).reshape(-1, 1000)
    kinds = {
        "far from 0": rng.uniform(0.2, 1, z.size),
        "narrow": 10 + z / 10,
        "two modes": z / 20 + rng.choice([1, 5], z.size),
        "few values": rng.choice([0.1, 0.11, 0.5, 1], z.size, p=[0.6, 0.1, 0.2, 0.1]),
        "constant": np.full(9, 0.7),
        "relu6": np.clip(3 * z, 0, 6),
        "sigmoid": 1 / (1 + np.exp(-8 * z)),
        "softmax": (powers / powers.sum(axis=1, keepdims=True)).ravel(),
        "one-hot": np.eye(1, z.size)[0],
        "small": z[:500],
    }
    return {name: each.astype(np.float32) for name, each in kinds.items()}


@pytest.mark.parametrize("format", ["int2", "int4", "int8", "uint8"])
def test_no_method_ruins_ordinary_data(format):
    for name, values in ordinary_data().items():
        results = {method: calibrate(values, format, method) for method in METHODS}
        error = {method: errors(values, each) for method, each in results.items()}
        for method in "kl", "percentile":
            kept = np.maximum(values, 0) if format == "uint8" else abs(values)
            assert np.mean(kept > results[method].range) <= 0.01, (name, method)
            assert results[method].range > 0, (name, method)
        # Neither search can see where in its bin a value lies, as for a sigmoid's pile near 1.
        assert error["kl"] <= 5 * error["abs_max"] + 1e-12, name
        assert error["mse"] <= 1.3 * error["abs_max"] + 1e-12, name


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("dtype", "power"), [("f4", -90), ("f4", 120), ("f8", -900), ("f8", 1000)])
def test_scaling_the_data_scales_the_range(method, dtype, power):
    x = varied((999, 3), dtype)
    expected = np.ldexp(calibrate(x, "int4:axis=1", method).range, power)
    assert_same_bits(calibrate(np.ldexp(x, power), "int4:axis=1", method).range, expected)


@each_dtype
@pytest.mark.parametrize("method", METHODS)
def test_the_ends_of_a_dtype_give_usable_scales(method, dtype):
    info = ml_dtypes.finfo(dtype)
    x = np.outer(np.linspace(-1, 1, 99), [float(info.max), float(info.smallest_subnormal)])
    x = x.astype(dtype)
    schemes = ["int8"] if method == "kl" else ["float8_e4m3fn", "int4:symmetric=false", "int16"]
    for scheme in (fq.Scheme(each, axis=1) for each in schemes):
        result = calibrate(x, scheme, method)
        assert result.high[0] > float(info.max) / 2
        assert np.isfinite(fq.fake_quantize(x, scheme, **result.arguments)).all()
