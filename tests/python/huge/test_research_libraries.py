"""`cast` against QPyTorch, which is no test dependency because it compiles itself when imported.

To run this file, with ninja and a C++ compiler on the path:

    pip install --no-deps --target /some/folder qtorch
    PYTHONPATH=/some/folder pytest -m huge tests/python/huge/test_research_libraries.py
"""

import fakequant as fq
import numpy as np
import pytest
import reference
from support import assert_same_bits, to_torch, without_subnormal_near_ties

pytestmark = pytest.mark.huge


@pytest.mark.parametrize("m", [0, 1, 2, 3, 7, 10, 22])
@pytest.mark.parametrize("e", range(2, 8))
def test_qpytorch_floats(e, m):
    from qtorch.quant import float_quantize

    x = to_torch(without_subnormal_near_ties(reference.FloatFormat(e, m, 2 ** (e - 1) - 1, "none")))
    actual = fq.cast(x, fq.FloatFormat(e, m, specials="none"), rounding="nearest_away")
    # QPyTorch drops the sign of a value that rounds to zero; adding 0 does the same.
    assert_same_bits(actual + 0, float_quantize(x, e, m, rounding="nearest"), x)


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize(("wl", "fl"), [(4, 2), (8, 4), (8, 0), (12, 10)])
def test_qpytorch_fixed_point(wl, fl, narrow):
    from qtorch.quant import fixed_point_quantize

    # QPyTorch adds a half in float32 and takes it off again, so these have bits to spare.
    x = to_torch(np.arange(-(2**18), 2**18, dtype=np.float32) * 2.0 ** (wl - fl - 18))
    actual = fq.fake_quantize(x, fq.IntFormat(wl, narrow=narrow), scale=2.0**-fl)
    expected = fixed_point_quantize(x, wl, fl, symmetric=narrow, rounding="nearest")
    assert_same_bits(actual, expected + 0, x)
