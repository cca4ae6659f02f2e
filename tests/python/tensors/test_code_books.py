"""Code books, and the rules full, signed and mean. test_random_schemes.py has their values."""

import pickle

import fakequant as fq
import numpy as np
import pytest
import reference
from random_cases import BOOKS
from support import assert_same_bits, each_dtype, generator, randomness, varied, with_neighbours


@each_dtype
@pytest.mark.parametrize("name", BOOKS)
def test_every_tie_in_every_mode(name, dtype):
    table = np.array(reference.parse_format(name).values)
    x = with_neighbours([*table, *(table[1:] + table[:-1]) / 2, 0, np.inf, np.nan], dtype)
    for rounding in reference.MODES:
        options = {"rounding": rounding, **randomness(rounding)}
        assert_same_bits(fq.cast(x, name, **options), reference.cast(x, name, **options), x)


def test_any_table_survives_text_and_pickling():
    for key in range(50):
        bits = generator(key).integers(0x71000000, size=2 + key % 15, dtype=np.uint32)
        values = np.sort(bits.view(np.float32) * generator(key).choice([-1, 1], len(bits)))
        book = fq.CodeBook(values)
        scheme = fq.Scheme(book, block=8, rounding="up")
        assert book.values == tuple(values)
        assert fq.Scheme(str(scheme).upper()) == pickle.loads(pickle.dumps(scheme)) == scheme
        assert pickle.loads(pickle.dumps(book)) == scheme.format == book


def test_a_value_may_have_a_plus_sign():
    assert fq.Scheme("codebook(-1,+1)").format.values == (-1, 1)
    with pytest.raises(ValueError, match="written with numbers"):
        fq.Scheme("codebook(+-1,1)")


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ([0, 2, 1], ValueError, "must ascend, got 1 after 2 at index 2"),
        ([1, 1 + 1e-9], ValueError, "must differ as float32"),
        ([-0.0, 0.0], ValueError, "must differ"),
        ([0, np.nan], ValueError, "finite"),
        ([0, 1e39], ValueError, "finite"),
        (range(17), ValueError, "2 to 16 values, got 17"),
        ([], ValueError, "2 to 16 values, got 0"),
        ("01", TypeError, "a sequence of numbers"),
        (np.eye(2), TypeError, "a real number"),
    ],
)
def test_a_bad_table_is_refused(values, error, message):
    with pytest.raises(error, match=message):
        fq.CodeBook(values)


@pytest.mark.parametrize(
    ("scheme", "given", "message"),
    [
        ("nf4:symmetric=false", {}, "needs an integer format"),
        ("nf4:arithmetic=paddle", {}, "got the code book nf4_codebook"),
        ("uint4:scale_rule=full", {}, "values of both signs"),
        ("mxfp4:scale_rule=mean", {}, "float32, bfloat16 or float16"),
        ("q4_0:symmetric=false", {}, "a symmetric scheme"),
        ("int4:second_level=tensor", {}, "needs scale_format=float8_e4m3fn"),
        ("nvfp4:second_level=none", {"tensor_scale": 1.0}, "two levels"),
        ("nf4", {"scale": -1.0}, "not negative"),
        ("q4_0", {"scale": -np.inf}, "finite"),
        ("q4_0:arithmetic=reciprocal", {"scale": -1e-40}, "not subnormal"),
    ],
)
def test_options_that_do_not_go_together(scheme, given, message):
    out = np.zeros(4, np.float32)
    with pytest.raises(ValueError, match=message):
        fq.fake_quantize(np.ones(4, np.float32), scheme, out=out, **given)
    assert not out.any()


@pytest.mark.parametrize(
    "scheme", ["q4_0", "q8_0", "iq4_nl", "nf4", "binary:axis=0", "mxfp4:arithmetic=reciprocal"]
)
def test_computed_scales_can_be_given_back(scheme):
    x = varied((3, 64))
    x[0] = 0
    x[1] *= np.float32(1e-40)
    given = fq.fake_quantize(x, scheme, scale=fq.quantize(x, scheme).scale)
    assert_same_bits(given, reference.fake_quantize(x, scheme), x)


def test_a_mean_depends_on_neither_order_nor_threads():
    x = varied((700, 600), np.float64)
    scale, threads = fq.quantize(x, "binary").scale, fq.get_num_threads()
    assert scale == pytest.approx(np.abs(x).mean(), rel=1e-13)
    try:
        for count, other in (1, x.T.copy()), (3, generator().permutation(x.ravel())):
            fq.set_num_threads(count)
            assert fq.quantize(other, "binary").scale == scale
    finally:
        fq.set_num_threads(threads)


@pytest.mark.parametrize(
    "scheme", ["binary", "ternary", "iq4_nl_codebook", "codebook(-3,1,2)", "int3:scale_rule=full"]
)
def test_calibration_finds_the_least_error(scheme):
    x = generator().standard_t(5, 20_000).astype(np.float32)
    x[::3] = 0

    def error(range):
        return np.square(reference.fake_quantize(x, scheme, range=range) - x).sum()

    calibrator = fq.Calibrator(scheme, "mse")
    calibrator.update(x)
    least = min(map(error, np.geomspace(0.2, 20, 60)))
    assert error(calibrator.result().range) < 1.005 * least


def test_calibration_by_default_finds_the_rules_own_range():
    x = varied((3, 5000))
    calibrator = fq.Calibrator("ternary:axis=0")
    calibrator.update(x)
    np.testing.assert_allclose(calibrator.result().range, np.abs(x).mean(1), rtol=1e-3)


@pytest.mark.parametrize("method", ["percentile", "kl"])
def test_a_method_that_clips_cannot_find_a_mean(method):
    with pytest.raises(ValueError, match="not the mean magnitude"):
        fq.Calibrator("ternary", method)


def test_a_calibrated_scale_is_that_of_the_calibrated_range():
    calibrator = fq.Calibrator("int4:scale_rule=signed")
    calibrator.update(np.float32([15, -3]))
    assert (calibrator.result().range, calibrator.result().scale) == (15, 2)


def test_files_and_reports(tmp_path):
    x = varied((8, 128))
    x[0] = 0
    bits = {
        "q4_0": 4.5,
        "iq4_nl": 4.5,
        "nf4": 4.5,
        "binary:axis=0": 1.25,
        "codebook(1,2,4)": 2.03125,
    }
    fq.save_packed({each: fq.quantize(x, each) for each in bits}, tmp_path / "x.safetensors")
    analysis = fq.analyze({"x": x}, list(bits))
    rows = {str(row.scheme): row for row in analysis.rows}
    for scheme, q in fq.load_packed(tmp_path / "x.safetensors").items():
        expected = reference.fake_quantize(x, scheme)
        assert_same_bits(fq.dequantize(q), expected)
        ratio = 10 * np.log10(np.square(x).sum() / np.square(x - expected).sum())
        assert rows[scheme].snr_db == pytest.approx(ratio, abs=1e-4)
        assert rows[scheme].bits_per_value == bits[scheme]
