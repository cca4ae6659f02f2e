"""A digest of many results, to compare between processes, instruction sets and thread counts."""

import hashlib
import itertools

import numpy as np
import reference
from support import DTYPES, probes, randomness, varied

FORMATS = ["int4", "uint16", "float4_e2m1fn", "float8_e4m3fn", "float8_e5m2fnuz", "bfloat16"]
FORMATS += ["e3m0b3_none", "e8m23b128_none", "e8m1b0_ieee"]
SCHEMES = [
    "int8",
    "int8:axis=0,arithmetic=paddle",
    "int4:axis=1,rounding=stochastic",
    "uint8:axis=2,symmetric=false,scale_rule=nudge,arithmetic=reciprocal",
    "uint4:block=-1,symmetric=false",
    "int4:block=128,scale_format=float16",
    "float8_e4m3fn:block=16x32",
    "mxfp4",
    "mxfp8:axis=1,scale_rule=rceil,rounding=stochastic",
    "nvfp4",
]


def digest(y):
    with np.errstate(invalid="ignore"):
        canonical = np.where(np.isnan(y), np.nan, y.astype(np.float64))
    return hashlib.sha1(canonical.tobytes()).hexdigest()[:12]


def fingerprint(library):
    """Digests by case. `library` is the product or the reference."""
    result = {}
    for dtype in DTYPES:
        label = np.dtype(dtype).name
        for name in FORMATS:
            x = probes(name, dtype, limit=1024)
            for rounding, saturate in itertools.product(reference.MODES, (True, False)):
                y = library.cast(
                    x, name, rounding=rounding, saturate=saturate, **randomness(rounding)
                )
                result[f"{label} {name} {rounding} {saturate}"] = digest(y)
        x = varied((3, 37, 259), dtype)
        x[0, 0, :3], x[1, 5] = (np.nan, np.inf, -np.inf), 0
        for scheme in SCHEMES:
            y = library.fake_quantize(x, scheme, **randomness(scheme))
            result[f"{label} {scheme}"] = digest(y)
    return result
