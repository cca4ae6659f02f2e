"""`.npy` and `.npz`."""

import functools
import io
import math
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from ..._tensors.arrays import numpy_dtype
from ..entries import Entry
from .limits import Refusal

# NumPy refuses a header of over 10,000 bytes, but only after it has read all of it.
_HEAD_BYTES = 2**14
# What np.save writes for bfloat16 and float8_e5m2, and cannot read. The other float8s share "<V1".
_NARROW = re.compile(rb"{'descr': '(<V2|<f1)'")


def _entry(name: str, open_stream: Callable[[], IO[bytes]], size: int) -> Entry:
    with open_stream() as stream:
        raw = stream.read(_HEAD_BYTES)
    found = _NARROW.search(raw, 0, 32)
    head = io.BytesIO(raw.replace(found[1], b"<u" + found[1][-1:], 1) if found else raw)
    is_first = npy.read_magic(head) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(head)
    if found:
        dtype = numpy_dtype("bfloat16" if dtype.itemsize == 2 else "float8_e5m2")
    start = head.tell()
    claimed, held = math.prod(shape) * dtype.itemsize, size - start
    if min(shape, default=0) < 0:
        raise Refusal(f"it is damaged: {name!r} claims the shape {shape}")
    if claimed > held and not dtype.hasobject:
        raise Refusal(f"it is truncated: {name!r} claims {claimed:,} bytes, and holds {held:,}")

    def load() -> np.ndarray:
        with open_stream() as stream:
            stream.seek(start)
            flat = np.frombuffer(stream.read(claimed), dtype)
        return flat.reshape(shape, order="F" if is_fortran else "C")

    return Entry(name, shape, dtype.name, load)


def read_npy(path: Path, limit: int) -> list[Entry]:
    return [_entry(path.stem, lambda: path.open("rb"), path.stat().st_size)]


def read_npz(path: Path, limit: int) -> list[Entry]:
    archive = zipfile.ZipFile(path)
    return [
        _entry(member.filename[:-4], functools.partial(archive.open, member), member.file_size)
        for member in archive.infolist()
        if member.filename.endswith(".npy")
    ]
