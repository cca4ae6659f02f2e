"""abs_percentile against NumPy."""

import fakequant as fq
import numpy as np
import pytest
from support import assert_same_bits, each_dtype, varied


@each_dtype
@pytest.mark.parametrize("axis", [None, 0, 1, -1])
def test_it_equals_numpy(dtype, axis):
    x = varied((50, 4, 100), dtype)
    wide = abs(x.astype(np.float64 if dtype == np.float64 else np.float32))
    others = tuple(each for each in range(3) if axis is None or each != axis % 3)
    for share in (1e-9, 7, 50, 57, 99.9, 99.99, 100):
        expected = np.percentile(wide, share, axis=others, method="inverted_cdf")
        assert_same_bits(fq.abs_percentile(x, share, axis=axis), expected, context=share)


def test_non_finite_values_are_left_out():
    x = np.float32([[-3, np.nan, 1, np.inf, 2], [np.nan, -np.inf, np.nan, np.nan, np.nan]])
    assert fq.abs_percentile(x, 50, axis=0).tolist() == [2, 0]
    assert fq.abs_percentile(x, 100) == 3


@pytest.mark.parametrize(
    ("percentile", "axis", "error", "message"),
    [
        (0, None, ValueError, "above 0 and at most 100"),
        ("50", None, TypeError, "percentile must be a real number"),
        (50, 2, ValueError, "axis must be from -2 to 1"),
        (50, "out", TypeError, "axis must be an integer"),
    ],
)
def test_bad_arguments(percentile, axis, error, message):
    with pytest.raises(error, match=message):
        fq.abs_percentile(np.ones((2, 3)).T, percentile, axis=axis)
