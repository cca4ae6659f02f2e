"""Codes as a stream of bits: see include/fakequant/packing.h."""

import numpy as np

from .. import _core
from .._tensors.arrays import Array


def packed_size(count: int, format: _core.Format) -> int:
    return format.packed_size(count)


def pack(codes: Array, format: _core.Format) -> Array:
    """`codes` may be of any integer dtype, as zero points are."""
    narrow = np.require(codes, format.code_dtype, ["C", "A"])
    if narrow.dtype != codes.dtype and not np.array_equal(narrow, codes):
        raise ValueError(f"it holds a code that {format.name} lacks")
    stream = np.empty(format.packed_size(codes.size), np.uint8)
    _core.pack(narrow.reshape(-1), format, stream, None)
    return stream


def unpack(stream: Array, count: int, format: _core.Format) -> Array:
    codes = np.empty(count, format.code_dtype)
    _core.unpack(stream, format, codes, None)
    return codes
