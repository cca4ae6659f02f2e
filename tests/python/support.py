"""Inputs that find rounding faults, and a comparison that sees every bit."""

import os
import subprocess
import sys
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import reference

BFLOAT16 = ml_dtypes.bfloat16
DTYPES = [np.float16, BFLOAT16, np.float32, np.float64]
SPECIALS = ["ieee", "fn", "fnuz", "none"]

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: np.dtype(dtype).name)


def generator(*keys):
    """A generator seeded by the test's own parameters, so that a test alone repeats itself."""
    return np.random.default_rng(zlib.crc32(repr(keys).encode()))


def bits_of(x):
    return x.view(f"u{x.dtype.itemsize}")


@np.errstate(all="ignore")
def assert_same_bits(actual, expected, inputs=None, context=""):
    """Zeros of different sign differ; any NaN equals any other."""
    __tracebackhide__ = True
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), context
    wrong = (bits_of(actual) != bits_of(expected)) & ~(np.isnan(actual) & np.isnan(expected))
    if wrong.any():
        lines = [f"{wrong.sum()} of {wrong.size} {actual.dtype} values differ {context}"]
        for at in map(tuple, np.argwhere(wrong)[:5].tolist()):
            source = "" if inputs is None else f" from {float(inputs[at])!r}"
            lines.append(f"{at}: {float(actual[at])!r}, not {float(expected[at])!r}{source}")
        raise AssertionError("\n".join(lines))


@np.errstate(all="ignore")
def with_neighbours(values, dtype):
    """Each magnitude in `dtype` and the float on either side of it, with both signs."""
    bits = bits_of(np.abs(np.asarray(values, np.float64)).ravel().astype(dtype))
    magnitudes = np.unique(np.concatenate([np.maximum(bits, 1) - 1, bits, bits + 1])).view(dtype)
    return np.concatenate([magnitudes, -magnitudes])


def probes(format, dtype, limit=2**16):
    """Every value of a format, every midpoint, the floats beside each, and the dtype's extremes.

    A format with more than `limit` magnitudes gives a sample, with both ends of every binade.
    """
    format = reference.parse_format(format)
    if format.top < limit:
        rungs = np.arange(format.top + 3)
    else:
        if format.is_integer:
            edges = 2 ** np.arange(format.bits + 1)
        else:
            edges = np.arange(2**format.exponent_bits + 1) << format.mantissa_bits
        around = np.append(edges, format.top)[:, None] + np.arange(-2, 3)
        sample = generator(format).integers(format.top, size=1024)
        rungs = np.concatenate([np.maximum(around.ravel(), 0), sample])
    near, far = format.rungs(rungs), format.rungs(rungs + 1)
    info = ml_dtypes.finfo(dtype)
    extremes = [float(v) for v in (info.smallest_subnormal, info.smallest_normal, info.max)]
    # Where adding a constant to round stops working.
    large = [base + step for base in (2.0**22, 2.0**23, 2.0**24, 2.0**52) for step in (0, 1)]
    others = [*extremes, *large, np.inf, np.nan]
    return with_neighbours(np.concatenate([near, (near + far) / 2, others]), dtype)


def every_value(dtype):
    """All bit patterns of a 16-bit dtype."""
    return np.arange(2**16, dtype=np.uint16).view(dtype)


def finite_only(x):
    with np.errstate(invalid="ignore"):
        return x[np.isfinite(x)]


def custom_formats(count=48):
    """The corners of the space of float formats, then a seeded sample of it."""
    shapes = [
        (exponent_bits, mantissa_bits, bias, specials)
        for exponent_bits, biases in ((2, (0, 1, 128)), (8, (0, 127, 128)))
        for mantissa_bits in (0, 1, 22, 23)
        for bias in biases
        for specials in SPECIALS
    ]
    rng = generator("formats")
    for index in range(count):
        exponent_bits, mantissa_bits = int(rng.integers(2, 9)), int(rng.integers(24))
        bias = int(rng.integers(129)) if index % 3 == 0 else 2 ** (exponent_bits - 1) - 1
        shapes.append((exponent_bits, mantissa_bits, bias, SPECIALS[index % 4]))
    valid = [shape for shape in dict.fromkeys(shapes) if shape[1] > 0 or shape[3] != "ieee"]
    return [reference.FloatFormat(*shape) for shape in valid]


def varied(shape, dtype=np.float32, key=0):
    """Values whose size changes along every axis, so that a neighbour's scale is the wrong one."""
    rng = generator(shape, key)
    x = rng.standard_normal(shape)
    for axis, length in enumerate(shape):
        x *= np.exp2(rng.uniform(-3, 2, length)).reshape((-1,) + (1,) * (len(shape) - 1 - axis))
    return np.asarray(x).astype(dtype)


def without_subnormal_near_ties(format):
    """Normal float32 inputs for an oracle that rounds twice among a format's subnormals."""
    x = finite_only(np.concatenate([probes(format, np.float32), varied((20_000,))]))
    magnitude = np.abs(x).astype(np.float64)
    normal = 2.0 ** (1 - format.bias)
    gap = normal / 2**format.mantissa_bits
    distance = np.abs(magnitude % gap - gap / 2)
    near_tie = (magnitude < normal) & (distance > 0) & (distance <= normal * 2.0**-24)
    return x[~near_tie & (magnitude >= 2.0**-126)]


def randomness(rounding, seed=7):
    """The keywords that make a rounding, or a scheme's text, repeatable."""
    return {"seed": seed} if "stochastic" in rounding else {}


def to_torch(x):
    import torch

    if x.dtype == BFLOAT16:
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)


def to_numpy(tensor):
    import torch

    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(BFLOAT16)
    return tensor.detach().numpy()


def run_python(source, **environment):
    """Runs `source` in a fresh interpreter that can import these helpers; returns its output."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-c", source],
        env={**os.environ, "PYTHONPATH": path, **environment},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
