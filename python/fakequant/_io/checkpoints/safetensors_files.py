"""`.safetensors`."""

import functools
import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from ..._tensors.arrays import numpy_dtype
from ..entries import Entry
from .limits import Refusal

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


def is_safetensors(path: Path) -> bool:
    """It starts with the length of its header, which is a JSON object."""
    with path.open("rb") as stream:
        head = stream.read(9)
    return head[8:] == b"{" and int.from_bytes(head[:8], "little") < path.stat().st_size


def read_safetensors(path: Path, limit: int) -> list[Entry]:
    with path.open("rb") as stream:
        # paddle.save ignores safetensors=True for anything but a plain state_dict.
        if stream.read(2) == b"\x80\x04" and not is_safetensors(path):
            raise Refusal("it is a pickle; if paddle.save wrote it, end its name in .pdparams")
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

    metadata = file.metadata() or {}
    paddle_name = "" if metadata.get("format") in ("pd", "paddle") else None
    entries = []
    for name in file.offset_keys():
        view = file.get_slice(name)
        shape, dtype = tuple(view.get_shape()), _DTYPES.get(view.get_dtype(), view.get_dtype())
        # Our own files keep scales under such names as "fc.weight:scale".
        obstacle = "quantized" if "fakequant.kind" in metadata and ":" in name else None
        loader = functools.partial(load, name, shape, dtype)
        entries.append(Entry(name, shape, dtype, loader, obstacle, paddle_name))
    return entries
