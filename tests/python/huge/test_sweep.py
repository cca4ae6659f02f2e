"""Every float32 against ml_dtypes."""

import fakequant as fq
import ml_dtypes
import numpy as np
import pytest
from support import assert_same_bits

# Small enough that the allocator reuses memory instead of mapping fresh pages.
CHUNK = 2**14


@pytest.mark.huge
@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "bfloat16"])
def test_every_float32(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    code = f"u{dtype.itemsize}"
    values = np.arange(256**dtype.itemsize).astype(code).view(dtype).astype(np.float32)
    largest = np.float32(ml_dtypes.finfo(dtype).max)
    first = np.arange(CHUNK, dtype=np.uint32)
    for start in range(0, 2**32, CHUNK):
        x = (first + start).view(np.float32)
        with np.errstate(all="ignore"):
            expected = values.take(x.astype(dtype).view(code))
            saturated = np.where(np.abs(x) > largest, np.copysign(largest, x), expected)
        assert_same_bits(fq.cast(x, name, saturate=False), expected, x)
        assert_same_bits(fq.cast(x, name), saturated, x, "saturating")
