"""A format's values, and the axis on which histograms show a tensor among them."""

import math
from typing import NamedTuple

import numpy as np

from .. import _core
from .._formats import CodeBook, Format, IntFormat, finfo
from .._scheme import Scheme
from .._tensors.adapters import scale_dtype
from .._tensors.functional import Quantized, dequantize, quantize

BINS = 128
_MOST_LINES = 32


class Axis(NamedTuple):
    low: float
    high: float
    # Whether it shows log2 of the magnitude.
    logarithmic: bool


def axis_for(format: Format) -> Axis:
    info = finfo(format)
    least = info.smallest_subnormal
    if least and info.max / least > BINS:
        return Axis(math.log2(least) - 3, math.log2(info.max) + 1, logarithmic=True)
    # A power-of-two scale can leave values a third beyond a float format's largest.
    margin = (info.max - info.min) / (6 if least else 16)
    return Axis(info.min - margin, info.max + margin, logarithmic=False)


def grid_values(format: Format) -> tuple[list[float], int]:
    """Every nth value of the format, few enough to be drawn, and n."""
    if isinstance(format, CodeBook):
        return list(format.values), 1
    info = finfo(format)
    if isinstance(format, IntFormat):
        stride = max(1, 2**info.bits // _MOST_LINES)
        first = -(-int(info.min) // stride) * stride
        return list(range(first, int(info.max) + 1, stride)), stride
    scheme = Scheme(format)
    stride = max(1, 2 ** (info.bits - 1) // _MOST_LINES)
    codes = np.arange(stride, 2 ** (info.bits - 1), stride).astype(scheme._native.format.code_dtype)
    values = dequantize(Quantized(codes, scheme, np.dtype(np.float64), scale=1.0)).tolist()
    positive = [each for each in values if each <= info.max]
    return [*(-each for each in reversed(positive)), 0, *positive], stride


def count_on_grid(x: np.ndarray, scheme: Scheme, is_finite: bool) -> np.ndarray:
    """The histogram of a dense array's nonzero values, each in units of its own group's scale."""
    if not is_finite:
        # NaN may have no code, and a zero moves no scale.
        x = np.where(np.isfinite(x), x, np.zeros((), x.dtype))
    q = quantize(x, scheme, seed=0)
    shift = None if q.zero_point is None else q.zero_point.astype(scale_dtype(x.dtype.name))
    low, high, logarithmic = axis_for(scheme.format)
    scales = (q.scale, q.range, shift, None)
    return np.array(_core.count_on_grid(x, scheme._native, scales, low, high, BINS, logarithmic))
