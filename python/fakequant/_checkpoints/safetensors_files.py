"""`.safetensors`."""

import functools
import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from .._analysis.entries import Entry, numpy_dtype

_DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


def read_safetensors(path: Path, limit: int) -> list[Entry]:
    # Opening checks the header against the file. With mmap, what was read would stay resident.
    file: Any = safe_open(path, "numpy", backend="pread")

    @functools.cache
    def header() -> tuple[int, Any]:
        with path.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            return 8 + length, json.loads(stream.read(length))

    def load(name: str, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        # Also teaches NumPy the name of bfloat16, by which safetensors asks for it.
        native = numpy_dtype(dtype)
        if not dtype.startswith("float8"):
            return np.asarray(file.get_tensor(name))
        # safetensors gives float8 only to the frameworks.
        start, tensors = header()
        first, last = tensors[name]["data_offsets"]
        return np.fromfile(path, native, last - first, offset=start + first).reshape(shape)

    entries = []
    for name in file.offset_keys():
        view = file.get_slice(name)
        shape, dtype = tuple(view.get_shape()), _DTYPES.get(view.get_dtype(), view.get_dtype())
        entries.append(Entry(name, shape, dtype, functools.partial(load, name, shape, dtype)))
    return entries
