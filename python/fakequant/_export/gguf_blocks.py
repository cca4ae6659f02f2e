"""Codes and scales as GGUF's blocks: a scale, and then 32 codes."""

import numpy as np

from .._io import bits
from .._tensors.arrays import Array, numpy_dtype
from .._tensors.functional import Quantized

# By the name of a format.
_TYPES = {"int4": "Q4_0", "int8": "Q8_0", "iq4_nl_codebook": "IQ4_NL", "float4_e2m1fn": "MXFP4"}


def blocks(q: Quantized) -> tuple[str, Array]:
    """The name of its type, and the bytes of each row."""
    format, rows = q.scheme._native.format, len(q.codes)
    kind = _TYPES[format.name]
    scale = q.scale.astype(numpy_dtype(q.scheme.scale_format))
    if not np.array_equal(scale.astype(q.scale.dtype), q.scale):
        raise ValueError(f"its scales are pinned to numbers that {q.scheme.scale_format} lacks")
    codes = q.codes.reshape(rows, -1, 32)
    if format.bits == 4:
        # A byte has values j and j + 16. Q4_0 counts from -8, which turns each code's sign bit.
        pairs = codes.reshape(rows, -1, 2, 16).swapaxes(2, 3)
        codes = bits.pack(pairs, format).reshape(rows, -1, 16) ^ (0x88 if kind == "Q4_0" else 0)
    parts = scale[..., None].view(np.uint8), codes.view(np.uint8)
    return kind, np.concatenate(parts, 2).reshape(rows, -1)
