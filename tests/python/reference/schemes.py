"""Fake quantization step by step. NumPy's float32 and float64 round once for each operation."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from . import scales
from .books import CodeBook
from .formats import FloatFormat, IntFormat, bounds, parse_format
from .groups import Groups
from .rounding import clamp, round_unbounded

E8M0, E4M3 = "float8_e8m0fnu", "float8_e4m3fn"
MX_ELEMENTS = {
    "mxfp8": "float8_e4m3fn",
    "mxfp8_e5m2": "float8_e5m2",
    "mxfp6_e2m3": "float6_e2m3fn",
    "mxfp6_e3m2": "float6_e3m2fn",
    "mxfp4": "float4_e2m1fn",
    "mxint8": "int8",
}
NAMED_SCHEMES = {
    **{name: f"{each}:block=32,scale_format={E8M0}" for name, each in MX_ELEMENTS.items()},
    "nvfp4": f"float4_e2m1fn:block=16,scale_format={E4M3}",
    "q4_0": "int4:block=32,scale_format=float16,scale_rule=signed",
    "q8_0": "int8:block=32,scale_format=float16",
    "iq4_nl": "iq4_nl_codebook:block=32,scale_format=float16,scale_rule=signed",
    "nf4": "nf4_codebook:block=64,arithmetic=reciprocal",
    "binary": "codebook(-1,1):scale_rule=mean",
    "ternary": "int2_narrow:scale_rule=mean",
}


@dataclass
class Scheme:
    format: IntFormat | FloatFormat | CodeBook
    axis: int | None = None
    block: int | tuple | None = None
    symmetric: bool = True
    rounding: str = "nearest_even"
    scale_format: str = "float32"
    scale_rule: str | None = None
    arithmetic: str | None = None
    second_level: str | None = None


@dataclass
class Result:
    output: np.ndarray
    levels: np.ndarray  # What the codes stand for, before scaling.
    inside: np.ndarray  # Where the clamp changed nothing.
    scale: np.ndarray | None
    range: np.ndarray | None
    zero_point: np.ndarray | None
    tensor_scale: np.ndarray | None


def parse_scheme(text):
    name, _, options = text.partition(":")
    if name in NAMED_SCHEMES:
        return parse_scheme(f"{NAMED_SCHEMES[name]},{options}")
    fields = {}
    for option in filter(None, options.split(",")):
        key, value = option.split("=")
        if key in ("axis", "block"):
            value = tuple(map(int, value.split("x"))) if "x" in value else int(value)
        fields[key] = value == "true" if key == "symmetric" else value
    return Scheme(parse_format(name), **fields)


@np.errstate(all="ignore")
def simulate(x, scheme, *, scale=None, range=None, zero_point=None, tensor_scale=None, **random):
    scheme = parse_scheme(scheme)
    format, groups = scheme.format, Groups(x.shape, scheme.axis, scheme.block)
    real = np.float64 if x.dtype == np.float64 else np.float32
    lowest, largest = (real(float(bound)) for bound in bounds(format, real))
    values = x.astype(real)
    finite = np.where(np.isfinite(values), values, 0)

    def given(value, dtype=real):
        return np.broadcast_to(np.asarray(value, dtype), groups.shape)

    magnitudes = np.abs(finite) if format.signed else finite
    a = groups.largest(magnitudes) if range is None else given(range)
    rule, is_book = scheme.scale_rule, isinstance(format, CodeBook)
    if rule == "mean" and range is None:
        a = scales.mean_magnitudes(values, groups)
    # The level that `a` is scaled to.
    top = max(largest, -lowest) if is_book else largest
    if rule in ("full", "signed"):
        top = real((float(largest) - float(lowest)) / 2)
    low, high = -groups.largest(-finite), groups.largest(finite)
    multiplier = None
    if scheme.arithmetic == "paddle":
        range = a
        multiplier = largest * (1 / np.where(a <= real(1e-30), a + real(1e-6), a))
    elif scale is not None:
        scale = given(scale)
    elif not scheme.symmetric:
        solve = scales.nudge if rule == "nudge" else scales.cover
        scale, zero_point = solve(low, high, format, scheme.scale_format)
    elif scheme.scale_format == E8M0:
        scale = scales.power_of_two(a, format, top, rule or "floor")
        if range is None:
            scale = np.where(groups.largest(1.0 * ~np.isfinite(values)) > 0, np.nan, scale)
    elif scheme.scale_format == E4M3 and scheme.second_level != "none":
        if tensor_scale is None:
            tensor_scale = scales.tensor_level(np.abs(finite).max(initial=0), top)
            if scheme.second_level == "power_of_two":
                fraction, exponent = np.frexp(tensor_scale)
                with np.errstate(over="ignore"):
                    power = np.ldexp(real(1), exponent - (fraction == 0.5))
                tensor_scale = min(power, np.finfo(real).max)
        tensor_scale = real(tensor_scale)
        block_scale = scales.block_level(a, top, tensor_scale)
        scale = np.minimum(tensor_scale * block_scale, np.finfo(real).max)
        if scheme.arithmetic is None:
            multiplier = (1 / tensor_scale) / block_scale
    else:
        if rule == "signed" and range is None:
            scale = scales.signed(low, high, lowest, largest, scheme.scale_format)
        else:
            scale = scales.store(a / top, scheme.scale_format, real)
        if is_book or rule == "signed":
            scale = np.where(a == 0, real(0), scale)
    divisor = None if scale is None else np.where(scale == 0, real(1), scale)
    if scheme.arithmetic == "reciprocal":
        multiplier = 1 / divisor

    if multiplier is None:
        scaled = values / groups.spread(divisor)
    else:
        scaled = values * groups.spread(multiplier)
    assert scaled.dtype == real
    rounded = round_unbounded(scaled, format, scheme.rounding, **random)
    shift = 0
    if not scheme.symmetric:
        zero_point = given(zero_point, np.int32)
        shift = groups.spread(zero_point).astype(real)
        rounded = rounded + shift
    levels = clamp(rounded, lowest, largest).astype(real)
    if not format.has_negative_zero and not (format.is_integer and scheme.arithmetic == "paddle"):
        levels = levels + 0

    if scheme.arithmetic == "paddle":
        each = groups.spread(range)
        product = levels * each
        output = np.where(np.isinf(product), levels * (each / largest), product / largest)
    else:
        output = (levels - shift) * groups.spread(scale)
        range = None
    assert output.dtype == real
    limit = real(ml_dtypes.finfo(x.dtype).max)
    output = clamp(output, -limit, limit).astype(x.dtype)
    inside = ~((rounded < lowest) | (rounded > largest))
    return Result(output, levels, inside, scale, range, zero_point, tensor_scale)


def fake_quantize(x, scheme, **options):
    return simulate(x, scheme, **options).output
