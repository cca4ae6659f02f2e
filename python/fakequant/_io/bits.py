"""Codes as a stream of bits."""

from collections.abc import Iterator

import numpy as np

from .. import _core
from .._tensors.arrays import Array

# So many codes of any width fill whole bytes.
_ROW = 8


def packed_size(count: int, format: _core.Format) -> int:
    return (count * format.bits + 7) // 8


def _in_rows(items: Array, length: int) -> Array:
    """A copy, filled up with zeros."""
    return np.pad(items.reshape(-1), (0, -items.size % length)).reshape(-1, length)


def _overlaps(bits: int) -> Iterator[tuple[int, int, int]]:
    """Each code and byte of a row that share bits, and how far into the code the byte starts."""
    for code in range(_ROW):
        for byte in range(code * bits // 8, ((code + 1) * bits + 7) // 8):
            yield code, byte, 8 * byte - code * bits


def _shifted(items: Array, left: int) -> Array:
    return items << left if left >= 0 else items >> -left


def pack(codes: Array, format: _core.Format) -> Array:
    """Row-major, with the lowest bit of the first code in the lowest bit of the first byte."""
    lowest = -(2 ** (format.bits - 1)) if format.is_integer and format.is_signed else 0
    if codes.size and not lowest <= int(codes.min()) <= int(codes.max()) < lowest + 2**format.bits:
        raise ValueError(f"it holds a code that {format.name} lacks")
    if format.bits == 8 * codes.itemsize:
        return np.ravel(codes).view(np.uint8)
    rows = _in_rows(codes.view(f"u{codes.itemsize}"), _ROW)
    rows &= 2**format.bits - 1
    stream = np.zeros((len(rows), format.bits), np.uint8)
    for code, byte, offset in _overlaps(format.bits):
        stream[:, byte] |= _shifted(rows[:, code], -offset).astype(np.uint8)
    return stream.reshape(-1)[: packed_size(codes.size, format)]


def unpack(stream: Array, count: int, format: _core.Format) -> Array:
    dtype = np.dtype(format.code_dtype)
    spare = 8 * dtype.itemsize - format.bits
    if not spare:
        return stream.view(dtype)
    rows = _in_rows(stream, format.bits)
    codes = np.zeros((len(rows), _ROW), f"u{dtype.itemsize}")
    for code, byte, offset in _overlaps(format.bits):
        codes[:, code] |= _shifted(rows[:, byte].astype(codes.dtype), offset)
    # Up to drop the next code's bits, and down again to extend a sign.
    raised = codes.reshape(-1)[:count] << spare
    return _shifted(raised.view(dtype), -spare)
