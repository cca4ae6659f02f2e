"""Tensors and scales at the bottom of float32, where the CPU takes shortcuts around subnormals."""

import itertools

import numpy as np
from fingerprint import digest
from support import BFLOAT16, randomness, varied

SCHEMES = [
    "int8:axis=0",
    "uint8:axis=0",
    "int16:axis=0,arithmetic=reciprocal,rounding=stochastic",
    "int4:axis=0,rounding=up",
    "int8:axis=0,arithmetic=paddle",
    "float8_e5m2:axis=0,arithmetic=paddle",
    "float8_e4m3fn:axis=0",
    "float16:axis=0",
    "bfloat16:axis=0",
    "uint4:block=9,symmetric=false",
    "mxfp8_e5m2",
    "mxint8",
    "nvfp4",
]
# Each side of every bound at which a shortcut starts or stops.
POWERS = [-146, -133, -126, -118, -108, -99, -52, -40, 15, 30, 58]


def tensor(powers, dtype):
    """Rows whose sizes cycle through `powers`, among them one of zeros and one with infinities."""
    x = np.ldexp(varied((12, 80), np.float64), np.resize(powers, (12, 1)))
    x[::2, 1:3] = 1e-39, -1e-39
    x[4], x[6, :2], x[8, :2] = 0, (np.inf, -0.0), (-np.inf, np.nan)
    return x.astype(dtype)


def cases():
    mixed = [(-133, power) for power in POWERS[3:]]
    for dtype, powers in itertools.product((np.float32, BFLOAT16), [*zip(POWERS), *mixed]):
        x = tensor(powers, dtype)
        for scheme in SCHEMES:
            yield f"{x.dtype} {powers} {scheme}", x, scheme, randomness(scheme)
            if "axis=0" not in scheme:
                continue
            # With the rows reversed, large values meet tiny scales and the other way round.
            sizes = np.ldexp(np.linspace(1.1, 9.7, 12), np.resize(powers, 12)[::-1])
            given = "range" if "paddle" in scheme or "reciprocal" in scheme else "scale"
            options = {given: sizes.astype(np.float32), **randomness(scheme)}
            yield f"{x.dtype} {powers} {scheme} given", x, scheme, options


def fingerprint(library):
    """Digests by case. `library` is the product or the reference."""
    return {
        name: digest(library.fake_quantize(x, scheme, **options))
        for name, x, scheme, options in cases()
    }
