"""The figures of `analyze`, against the reference's values and exact sums."""

import json
import math
from fractions import Fraction

import fakequant as fq
import ml_dtypes
import numpy as np
import pytest
import reference
from fakequant._analysis import grid
from reference.groups import Groups

SCHEMES = [
    "int8",
    "int4:axis=1",
    "uint4",
    "uint4:block=32,symmetric=false",
    "int4:block=8,axis=1,scale_format=float16",
    "int8:axis=0,arithmetic=paddle",
    "int4:rounding=stochastic",
    "float8_e4m3fn:block=4x16",
    "mxfp4",
    "nvfp4",
]


def heavy_tailed(shape, dtype=np.float32):
    x = np.random.default_rng(0).standard_t(2, shape)
    x.flat[::11] = 0
    x.flat[1::13] *= 1e-6
    return x.astype(dtype)


def simulate(x, scheme):
    return reference.simulate(x, scheme, **({"seed": 0} if "stochastic" in scheme else {}))


def only_row(x, scheme):
    (row,) = fq.analyze({"x": x}, scheme).rows
    return row


def exact_snr_db(x, y):
    pairs = [(Fraction(a), Fraction(b)) for a, b in zip(x.tolist(), y.tolist(), strict=True)]
    ratio = sum(a * a for a, _ in pairs) / sum((a - b) ** 2 for a, b in pairs)
    return 10 * (math.log10(ratio.numerator) - math.log10(ratio.denominator))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_figures_match_the_reference(scheme, dtype):
    x = heavy_tailed((3, 9, 70), dtype)
    x[0, 0, 3], x[1, 2, 40], x[2, 8, 69] = np.nan, np.inf, -np.inf
    expected, finite = simulate(x, scheme), np.isfinite(x)
    before = x[finite].astype(np.float64)
    after = np.nan_to_num(expected.output[finite].astype(np.float64))
    row = only_row(x, scheme)
    noise = math.fsum((before - after) ** 2)
    assert row.snr_db == pytest.approx(10 * math.log10(math.fsum(before**2) / noise), abs=1e-9)
    assert row.clipped == np.mean(~expected.inside[finite])
    assert row.flushed == np.mean((before != 0) & (after == 0))
    assert (row.values, row.non_finite, row.dtype) == (x.size, 3, np.dtype(dtype).name)


def test_a_worked_example():
    # The scale is 1. 7.5 rounds to 8 and is clamped to 6, 6.5 only rounds, and 0.125 is flushed.
    row = only_row(np.float32([7.5, 6.5, 0.125, 0]), "mxfp4")
    assert (row.clipped, row.flushed, row.bits_per_value) == (0.25, 0.25, 6)
    signal, noise = 7.5**2 + 6.5**2 + 0.125**2, 1.5**2 + 0.5**2 + 0.125**2
    assert row.snr_db == pytest.approx(10 * math.log10(signal / noise))


@pytest.mark.parametrize(
    "scheme, shape, bits",
    [
        ("int8", (4, 8), 8 + 32 / 32),
        ("int8:axis=0", (4, 64), 8.5),
        ("int4:block=32,scale_format=float16", (2, 64), 4.5),
        ("int4:block=32", (2, 33), 4 + 4 * 32 / 66),
        ("uint4:block=32,symmetric=false", (2, 64), 4 + (32 + 4) / 32),
        ("float8_e4m3fn:block=4x4", (8, 8), 10),
        ("mxfp4", (2, 64), 4.25),
        ("nvfp4", (2, 64), 4.5 + 32 / 128),
    ],
)
def test_bits_count_scales_and_zero_points(scheme, shape, bits):
    assert only_row(heavy_tailed(shape), scheme).bits_per_value == pytest.approx(bits)


@pytest.mark.parametrize(
    "x",
    [
        np.float32([3e38, -2.9e38, 1e37]),
        np.float32([3e-36, 1e-37, 1e-44]),
        np.float64([1.7e308, -1.1e308, 1e307]),
        np.float64([1e-300, 3.3e-301, 5e-324]),
        np.float64([127, 1e-200]),
    ],
)
def test_extreme_magnitudes_neither_overflow_nor_vanish(x):
    expected = exact_snr_db(x, reference.fake_quantize(x, "int8"))
    analysis = fq.analyze({"a": x, "b": x}, "int8")
    assert [row.snr_db for row in analysis.rows + analysis.totals] == pytest.approx([expected] * 3)


def test_many_chunks_give_the_same_bits_on_any_number_of_threads():
    x, rows, threads = heavy_tailed(800_003), [], fq.get_num_threads()
    try:
        for count in 1, 3:
            fq.set_num_threads(count)
            rows.append(only_row(x, "int8"))
    finally:
        fq.set_num_threads(threads)
    wide = x.astype(np.float64)
    noise = np.sum((wide - reference.fake_quantize(x, "int8")) ** 2)
    assert rows[0] == rows[1]
    assert rows[0].snr_db == pytest.approx(10 * np.log10(np.sum(wide**2) / noise), abs=1e-9)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_histograms_are_in_units_of_each_groups_scale(scheme):
    x = heavy_tailed((3, 9, 70))
    expected, parsed = simulate(x, scheme), reference.parse_scheme(scheme)
    spread = Groups(x.shape, parsed.axis, parsed.block).spread
    levels = x.astype(np.float64)
    levels = levels / spread(expected.range) * 127 if "paddle" in scheme else levels
    levels = levels if "paddle" in scheme else levels / spread(expected.scale)
    levels = (levels if parsed.symmetric else levels + spread(expected.zero_point))[x != 0]
    low, high, logarithmic = grid.axis_for(fq.Scheme(scheme).format)
    places = np.clip(np.log2(np.abs(levels)) if logarithmic else levels, low, high)
    counts, _ = np.histogram(places, grid.BINS, (low, high))
    assert grid.count_on_grid(x, fq.Scheme(scheme), is_finite=True).tolist() == counts.tolist()


def test_the_grid_that_is_drawn():
    halves = [0.5, 1, 1.5, 2, 3, 4, 6]
    values, stride = grid.grid_values(fq.Scheme("mxfp4").format)
    assert (values, stride) == ([*(-each for each in halves[::-1]), 0, *halves], 1)
    assert grid.grid_values(fq.IntFormat(8, narrow=True)) == (list(range(-120, 128, 8)), 8)


def test_rows_come_worst_first_and_totals_pool_them():
    mild, wild = np.linspace(-1, 1, 64), heavy_tailed(640, np.float64)
    analysis = fq.analyze({"zeros": np.zeros(8), "mild": mild, "in": [{"wild": wild}]}, ["int4"])
    assert [row.tensor for row in analysis.rows] == ["in.0.wild", "mild", "zeros"]
    parts = [wild, mild, np.zeros(8)]
    x = np.concatenate(parts)
    y = np.concatenate([reference.fake_quantize(each, "int4") for each in parts])
    (total,) = analysis.totals
    assert total.snr_db == pytest.approx(exact_snr_db(x, y))
    assert total.flushed == np.mean((x != 0) & (y == 0))
    assert total.bits_per_value == pytest.approx(4 + 3 * 32 / x.size)
    assert analysis.rows[-1].snr_db == math.inf
    assert json.loads(analysis.to_json())["rows"][-1]["snr_db"] is None


def test_what_cannot_be_measured_is_listed():
    tensors = {
        "steps": np.arange(3),
        "mask": np.ones(3, bool),
        "scalar": np.array(1.5),
        "empty": np.ones((0, 3)),
        "nans": np.full(3, np.nan),
        "bias": np.ones(3),
    }
    analysis = fq.analyze(tensors, ["int8:axis=1", "int8", "INT8"])
    assert [(row.tensor, row.scheme) for row in analysis.rows] == [("bias", "int8")]
    assert [(each.tensor, each.scheme, each.reason[:18]) for each in analysis.skipped] == [
        ("steps", None, "integer (int64)"),
        ("mask", None, "dtype bool"),
        ("scalar", None, "scalar"),
        ("empty", None, "empty"),
        ("nans", None, "no finite value"),
        ("bias", "int8:axis=1", "axis must be from "),
    ]


def test_layout_changes_nothing_and_the_input_is_kept():
    x = heavy_tailed((6, 40))
    x.flags.writeable = False
    for same in np.asfortranarray(x), x.astype(">f4"), np.repeat(x, 2, axis=1)[:, ::2]:
        assert only_row(same, "mxfp4") == only_row(x, "mxfp4")
    assert np.array_equal(x, heavy_tailed((6, 40)))


@pytest.mark.parametrize(
    "tensors, schemes, error, message",
    [
        (np.ones(3), "int8", TypeError, "tensors must be a dict"),
        ({"x": [1.0]}, "int8", ValueError, "holds no NumPy array"),
        ({"x": np.ones(3)}, [], ValueError, "at least one scheme"),
        ({"x": np.ones(3)}, None, TypeError, "scheme must be"),
        ({"x": np.ones(3)}, "int8:axis=out", ValueError, "needs an integer axis"),
    ],
)
def test_bad_arguments(tensors, schemes, error, message):
    with pytest.raises(error, match=message):
        fq.analyze(tensors, schemes)
