"""More elements than a 32-bit index can count. Needs 5 GB of memory."""

import fakequant as fq
import numpy as np
import pytest
import reference
from support import BFLOAT16, assert_same_bits

pytestmark = pytest.mark.huge


@pytest.fixture
def x():
    return np.zeros(2**31 + 32, BFLOAT16)


def test_the_last_block_is_quantized(x):
    # In place, so 6.5 and 0.625 show that the block was reached, not merely left alone.
    x[-32:-28] = 6, 0.5, 6.5, 0.625
    fq.fake_quantize(x, "mxfp4", out=x)
    assert x[-32:].tolist() == [6, 0.5, 6, 0.5] + [0] * 28
    assert np.count_nonzero(x.view(np.uint16)) == 4


def test_the_last_element_sets_the_tensors_scale(x):
    x[0], x[-1] = 3, 14
    fq.fake_quantize(x, "int4", out=x)
    assert (x[0], x[-1]) == (4, 14)


def test_the_last_elements_get_their_own_draws(x):
    x[-64:] = 0.5
    options = {"rounding": "stochastic", "seed": 1}
    expected = reference.cast(x[-64:], "int4", offset=x.size - 64, **options)
    assert_same_bits(fq.cast(x, "int4", out=x, **options)[-64:], expected)
