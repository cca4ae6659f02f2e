"""Paddle's twelve fake-quantization operators, with its names, arguments, defaults and outputs.

A scale here is the range: the magnitude that maps to the largest level. `quantize` operators return
levels in x's dtype. Scales and state are float32, or float64 for float64 x, and narrower ones are
widened. No argument is changed: new state comes back as an output, and under `is_test` the state
that was given comes back.

`format` stands in for `bit_length`. A float format always rounds ties to even.

`round_type=0` rounds ties to even, and 1 clips x to the scale and rounds ties away from zero. A
format's largest value is at most 65535, and levels must fit x's dtype. `qmax` alone means a `qmin`
of -qmax - 1. A negative axis counts from the end, except in the linear pair.

The three `quantize_dequantize` operators and `moving_average_abs_max_scale` copy the gradient, and
the others have none. Only an eager call with a copied or clipped gradient has a second derivative.

Tensors may be strided or in oneDNN's layout, but not sparse or distributed. They are fetched to x's
device, or from pinned memory to the current GPU. Under AMP, x keeps its dtype. A GPU is waited for
only to fetch, to check a `zero_point`, or to check `iter` without `in_scales`.
"""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any

from paddle import Tensor

from .. import _core
from .._checks import wrong_type
from .._formats import FormatLike, native_format
from ._compat import unified
from ._plugin import check_tensor, run

__all__ = [
    "dequantize_linear",
    "fake_channel_wise_dequantize_max_abs",
    "fake_channel_wise_quantize_abs_max",
    "fake_channel_wise_quantize_dequantize_abs_max",
    "fake_dequantize_max_abs",
    "fake_quantize_abs_max",
    "fake_quantize_dequantize_abs_max",
    "fake_quantize_dequantize_moving_average_abs_max",
    "fake_quantize_moving_average_abs_max",
    "fake_quantize_range_abs_max",
    "moving_average_abs_max_scale",
    "quantize_linear",
]

_WithState = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]


_NOT_INTEGERS = {
    "is_test": "True or False",
    "only_observer": "True or False",
    "moving_rate": "a number",
    "max_range": "a number",
}


def _text(name: str, value: Any) -> str:
    """The plugin checks the text, in which only a string could pass for another type."""
    if isinstance(value, str):
        raise wrong_type(name, _NOT_INTEGERS.get(name, "an integer"), value)
    return f"{value}"


def _check_format(format: _core.Format, values: dict[str, Any]) -> None:
    """What `format` stands in for must agree with it, or be left at Paddle's default."""
    for name, default, meant in (
        ("bit_length", 8, format.bits),
        ("quant_bits", 8, format.bits),
        ("qmin", -128, format.min),
        ("qmax", 127, format.max),
    ):
        if values.get(name, default) not in (default, meant):
            raise ValueError(f"{name}={values[name]!r} contradicts format {format.name}")


def _options(format: FormatLike | None = None, **values: Any) -> str:
    options = ""
    if format is not None:
        native = native_format(format)
        _check_format(native, values)
        options = f"format={native.name};"
    for name, value in values.items():
        options += f"{name}={_text(name, value)};"
    return options


def _is_per_tensor(quant_axis: Any) -> bool:
    """Whether the linear pair takes this axis to mean one scale."""
    return isinstance(quant_axis, (int, Integral)) and int(quant_axis) < 0


def _linear(
    format: FormatLike | None,
    quant_axis: int,
    bit_length: int | None,
    qmin: int | None,
    qmax: int | None,
    **values: Any,
) -> str:
    for name, value in ("bit_length", bit_length), ("qmin", qmin), ("qmax", qmax):
        if value is not None:
            values[name] = value
    if not _is_per_tensor(quant_axis):
        values["quant_axis"] = quant_axis
    return _options(format, **values)


@unified
def fake_quantize_abs_max(
    x: Tensor, bit_length: int = 8, round_type: int = 1, *, format: FormatLike | None = None
) -> tuple[Tensor, Tensor]:
    """Return (levels, scale), with x's abs-max as the scale."""
    options = _options(format, bit_length=bit_length, round_type=round_type)
    out, scale = run("fake_quantize_abs_max", options, x)
    return out, scale


@unified
def fake_quantize_dequantize_abs_max(
    x: Tensor, bit_length: int = 8, round_type: int = 1, *, format: FormatLike | None = None
) -> tuple[Tensor, Tensor]:
    """Return (rounded values, scale), with x's abs-max as the scale."""
    options = _options(format, bit_length=bit_length, round_type=round_type)
    out, scale = run("fake_quantize_dequantize_abs_max", options, x)
    return out, scale


@unified
def fake_channel_wise_quantize_abs_max(
    x: Tensor,
    bit_length: int = 8,
    round_type: int = 1,
    quant_axis: int = 0,
    is_test: bool = False,
    *,
    format: FormatLike | None = None,
) -> tuple[Tensor, Tensor]:
    """Return (levels, scales), with each channel's abs-max as its scale, under `is_test` too."""
    options = _options(
        format, bit_length=bit_length, round_type=round_type, quant_axis=quant_axis, is_test=is_test
    )
    out, scale = run("fake_channel_wise_quantize_abs_max", options, x)
    return out, scale


@unified
def fake_channel_wise_quantize_dequantize_abs_max(
    x: Tensor,
    bit_length: int = 8,
    round_type: int = 1,
    quant_axis: int = 0,
    *,
    format: FormatLike | None = None,
) -> tuple[Tensor, Tensor]:
    """Return (rounded values, scales), with each channel's abs-max as its scale."""
    options = _options(format, bit_length=bit_length, round_type=round_type, quant_axis=quant_axis)
    out, scale = run("fake_channel_wise_quantize_dequantize_abs_max", options, x)
    return out, scale


@unified
def fake_quantize_moving_average_abs_max(
    x: Tensor,
    in_scale: Tensor,
    in_accum: Tensor | None = None,
    in_state: Tensor | None = None,
    moving_rate: float = 0.9,
    bit_length: int = 8,
    is_test: bool = False,
    round_type: int = 1,
    *,
    format: FormatLike | None = None,
) -> _WithState:
    """Return (levels, scale, state, accum), with the average that includes x as the scale."""
    options = _options(
        format,
        bit_length=bit_length,
        round_type=round_type,
        moving_rate=moving_rate,
        is_test=is_test,
    )
    out, scale, state, accum = run(
        "fake_quantize_moving_average_abs_max", options, x, in_scale, in_accum, in_state
    )
    return (out, in_scale, in_state, in_accum) if is_test else (out, scale, state, accum)


@unified
def fake_quantize_dequantize_moving_average_abs_max(
    x: Tensor,
    in_scale: Tensor,
    in_accum: Tensor | None = None,
    in_state: Tensor | None = None,
    moving_rate: float = 0.9,
    bit_length: int = 8,
    is_test: bool = False,
    round_type: int = 1,
    *,
    format: FormatLike | None = None,
) -> _WithState:
    """Return (rounded values, scale, state, accum), with the average that includes x."""
    options = _options(
        format,
        bit_length=bit_length,
        round_type=round_type,
        moving_rate=moving_rate,
        is_test=is_test,
    )
    out, scale, state, accum = run(
        "fake_quantize_dequantize_moving_average_abs_max", options, x, in_scale, in_accum, in_state
    )
    return (out, in_scale, in_state, in_accum) if is_test else (out, scale, state, accum)


@unified
def fake_quantize_range_abs_max(
    x: Tensor,
    in_scale: Tensor,
    iter: Tensor | None = None,
    window_size: int = 10000,
    bit_length: int = 8,
    is_test: bool = False,
    round_type: int = 1,
    *,
    format: FormatLike | None = None,
    in_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return (levels, scale, window), with the largest abs-max of a window of calls as the scale.

    Pass the window back as `in_scales` on the next call. Without it the window is zeros, so it is
    required once `iter` reaches `window_size`.
    """
    options = _options(
        format,
        bit_length=bit_length,
        round_type=round_type,
        window_size=window_size,
        is_test=is_test,
    )
    out, scale, window = run("fake_quantize_range_abs_max", options, x, in_scale, iter, in_scales)
    return (out, in_scale, in_scales) if is_test else (out, scale, window)


@unified
def moving_average_abs_max_scale(
    x: Tensor,
    in_accum: Tensor | None = None,
    in_state: Tensor | None = None,
    moving_rate: float = 0.9,
    is_test: bool = False,
) -> _WithState:
    """Return (a copy of x, scale, state, accum). Under `is_test` the scale is None."""
    options = _options(moving_rate=moving_rate, is_test=is_test)
    out, scale, state, accum = run("moving_average_abs_max_scale", options, x, in_accum, in_state)
    return (out, None, in_state, in_accum) if is_test else (out, scale, state, accum)


@unified
def fake_dequantize_max_abs(x: Tensor, scale: Tensor, max_range: float) -> Tensor:
    """Return (x * scale) / max_range."""
    options = "max_range=" + _text("max_range", max_range)
    return run("fake_dequantize_max_abs", options, x, scale)[0]


@unified
def fake_channel_wise_dequantize_max_abs(
    x: Tensor,
    scales: Sequence[Tensor],
    quant_bits: Sequence[int] = (8,),
    quant_axis: int = 0,
    x_num_col_dims: int = 1,
    *,
    format: FormatLike | None = None,
) -> Tensor:
    """Turn levels back into values, with one scale for each index along `quant_axis`.

    With two scales, x is a product of two tensors of levels: the first scale runs along axis
    `x_num_col_dims`, and the second has one element. `format` stands in for `quant_bits[0]`.
    """
    for name, value in ("scales", scales), ("quant_bits", quant_bits):
        if not isinstance(value, (list, tuple)):
            raise TypeError(f"{name} must be a list, got {type(value).__name__}")
    if len(scales) not in (1, 2):
        raise ValueError(f"scales must hold one or two tensors, got {len(scales)}")
    if format is not None and quant_bits:
        _check_format(native_format(format), {"quant_bits": quant_bits[0]})
    options = _options(format, quant_axis=quant_axis, x_num_col_dims=x_num_col_dims)
    options += "quant_bits=" + ",".join([_text("quant_bits", bits) for bits in quant_bits])
    for index, scale in enumerate(scales):
        if scale is not None:
            check_tensor(f"scales[{index}]", scale)
    return run("fake_channel_wise_dequantize_max_abs", options, x, *[*scales, None][:2])[0]


@unified
def quantize_linear(
    x: Tensor,
    scale: Tensor | None,
    zero_point: Tensor | None,
    in_accum: Tensor | None = None,
    in_state: Tensor | None = None,
    quant_axis: int = 0,
    bit_length: int | None = None,
    qmin: int | None = None,
    qmax: int | None = None,
    round_type: int = 0,
    is_test: bool = True,
    only_observer: bool = False,
    *,
    format: FormatLike | None = None,
) -> _WithState:
    """Return (levels, state, accum, scale). A negative axis means one scale for the tensor.

    Levels run from `qmin` to `qmax`: by default those of `bit_length`, or else of 8 bits. Under
    `round_type=0` a `qmax` of 448 or 57344 means float8. `zero_point` is None or zeros. Without
    `is_test`, the scale is a moving average for the tensor, or x's own abs-max for each channel.
    """
    flags = {"round_type": round_type, "is_test": is_test, "only_observer": only_observer}
    options = _linear(format, quant_axis, bit_length, qmin, qmax, **flags)
    inputs = x, scale, in_accum, in_state, zero_point
    y, state, accum, out_scale = run("quantize_linear_v2", options, *inputs)
    if is_test:
        return y, in_state, in_accum, scale
    if _is_per_tensor(quant_axis):
        return y, state, accum, out_scale
    return y, in_state, in_accum, out_scale


@unified
def dequantize_linear(
    x: Tensor,
    scale: Tensor | None,
    zero_point: Tensor | None,
    in_accum: Tensor | None = None,
    in_state: Tensor | None = None,
    quant_axis: int = 0,
    bit_length: int | None = None,
    qmin: int | None = None,
    qmax: int | None = None,
    round_type: int = 0,
    is_test: bool = True,
    only_observer: bool = False,
    *,
    format: FormatLike | None = None,
) -> _WithState:
    """Return ((x * scale) / qmax, state, accum, scale), the last three as they were given.

    The arguments are `quantize_linear`'s. An int8 x gives float32.
    """
    flags = {"round_type": round_type, "is_test": is_test, "only_observer": only_observer}
    options = _linear(format, quant_axis, bit_length, qmin, qmax, **flags)
    (y,) = run("dequantize_linear_v2", options, x, scale, zero_point)
    return y, in_state, in_accum, scale
