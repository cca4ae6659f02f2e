"""The layers of a converted model. Their forward passes use only Paddle's own operators."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import paddle
from paddle import Tensor, nn

from .._formats import IntFormat
from .._layers.quantizer import _as_matrix, _from_matrix
from .._scheme import Scheme
from .._tensors.adapters import FLOAT_DTYPES
from .._tensors.arrays import Array
from ._compat import ExactState, not_to_static, quantize_linear
from ._graphs import outdate_layers
from ._plugin import dtype_name
from ._state import derived_entry, overwrite

_E4M3_MAX = 448
# Paddle adds _PADDING to a range of at most _TINY before it takes the reciprocal.
_TINY, _PADDING = 1e-30, 1e-6
_HUGE = 2.0**100
_NARROW_MAX = {"float16": 65504.0, "bfloat16": float.fromhex("0x1.fep127")}


@dataclass(frozen=True)
class Rounding:
    """A quantizer's final settings."""

    # One that Paddle's operators compute or, for a weight, any of integers.
    scheme: Scheme
    # Absent if it is found anew for each input. Without Paddle's arithmetic it is the scale.
    range: Tensor | None
    # Set if the axis is one of a weight's matrix view, as in a Plan.
    transposed_groups: int | None = None


class _StockLayer(ExactState):
    """Turns levels into values, in float32."""

    range: Tensor | None
    largest_level: Tensor
    _transposed_groups: int | None = None
    # For each axis that has blocks, their length.
    _blocks: tuple[tuple[Any, int], ...] = ()

    def __init__(self, rounding: Rounding) -> None:
        super().__init__()
        self._axis: Any = rounding.scheme.axis
        self._transposed_groups = rounding.transposed_groups
        if rounding.range is None:
            self.range = None
        else:
            self.register_buffer("range", rounding.range)
        # A tensor, because Paddle turns division by a number into a product with its reciprocal.
        scheme = rounding.scheme
        largest = scheme._native.format.max if scheme.arithmetic == "paddle" else 1
        if isinstance(scheme.block, tuple):
            self._blocks = (-2, scheme.block[0]), (-1, scheme.block[1])
        elif scheme.block is not None:
            self._blocks = ((-1 if self._axis is None else self._axis, scheme.block),)
        self.register_buffer("largest_level", paddle.full([1], largest, "float32"))

    def _spread(self, range: Tensor, x: Tensor) -> Tensor:
        """The ranges, in a shape that broadcasts against x."""
        if self._transposed_groups is not None:
            matrix = _as_matrix(paddle.ones(x.shape, "float32"), self._transposed_groups)
            matrix = matrix * self._over(range, matrix)
            spread: Tensor = _from_matrix(matrix, x.shape, self._transposed_groups)
            return spread
        return self._over(range, x)

    @not_to_static
    def _over(self, range: Tensor, x: Tensor) -> Tensor:
        if not self._blocks:
            return _along(range, self._axis, x.ndim)
        for axis, block in self._blocks:
            at, length = axis % x.ndim, x.shape[axis]
            repeats = length if block == -1 else min(block, length)
            range = paddle.slice(range.repeat_interleave(repeats, at), [at], [0], [length])
        return range

    def _values(self, levels: Tensor, range: Tensor) -> Tensor:
        # Not dequantize_linear, which in a static graph runs the kernel of quantize_linear.
        # A power of two keeps level * range from overflowing, and changes no bit.
        shrink = 1 - (range > _HUGE).astype("float32") * (1 - 2.0**-17)
        products = levels * self._spread(range * shrink, levels)
        return products / self._spread(self.largest_level * shrink, levels)


def _along(range: Tensor, axis: int | None, rank: int) -> Tensor:
    shape = [1] * rank
    if axis is not None:
        shape[axis] = -1
    return range.reshape(shape)


def _as_float32(x: Tensor) -> Tensor:
    if x.dtype == paddle.float64:
        raise TypeError("x must be float16, bfloat16 or float32 in a converted model, got float64")
    # No detach: a saved graph would then feel free to overwrite its input.
    return x.astype("float32")


def _as_dtype(values: Tensor, dtype: Any) -> Tensor:
    """Saturates as the quanters do: an integer's lowest level lies beyond the range."""
    largest = _NARROW_MAX.get(dtype_name(dtype))
    return (values if largest is None else values.clip(-largest, largest)).astype(dtype)


class QuantizeDequantize(_StockLayer):
    """Takes the place of an input's quanter.

    The predictor lets `where` overwrite its second argument even if that is read again, so here
    that argument is always a temporary.
    """

    _round_type = 0

    def __init__(self, rounding: Rounding) -> None:
        super().__init__(rounding)
        format, limits = rounding.scheme.format, rounding.scheme._native.format
        self._bits = format.bits if isinstance(format, IntFormat) else 8
        self._qmin, self._qmax = int(limits.min), int(limits.max)
        self._round_type = int(rounding.scheme.rounding == "nearest_away")

    def _round(self, x: Tensor) -> Tensor:
        """With a step of 1, since max * (1 / max) is exactly 1 for each format.

        It does not scale: by channel it knows only two axes, and crashes on an empty tensor.
        """
        limits = self._bits, self._qmin, self._qmax, self._round_type
        levels: Tensor = quantize_linear(x, self.largest_level, *limits)
        return levels

    def _levels(self, x: Tensor, range: Tensor) -> Tensor:
        largest = self.largest_level.reshape([])
        padded = paddle.where(range <= _TINY, range + _PADDING, range)
        scaled = x * self._spread(largest * padded.reciprocal(), x)
        if self._qmax != _E4M3_MAX:
            return self._round(scaled)
        # Paddle's e4m3fn turns values just past 448 into NaN, and NaN into 448.
        levels = self._round(scaled.minimum(largest).maximum(-largest))
        return paddle.where(scaled == scaled, levels, scaled)

    @not_to_static
    def _abs_max(self, x: Tensor) -> Tensor:
        if self._transposed_groups is not None:
            x = _as_matrix(x, self._transposed_groups)
        magnitudes = paddle.where(x.abs() < math.inf, x.abs(), paddle.zeros_like(x))
        others = [n for n in range(x.ndim) if self._axis is None or n != self._axis % x.ndim]
        # max raises on an empty axis, so one that may be empty gets a zero. It comes last.
        for axis in sorted(others, key=lambda n: x.shape[n] <= 0):
            if x.shape[axis] <= 0:
                zero = paddle.zeros_like(magnitudes.sum(axis, keepdim=True))
                magnitudes = paddle.concat([magnitudes, zero], axis)
            magnitudes = magnitudes.max(axis, keepdim=True)
        return magnitudes.reshape([-1])

    def forward(self, x: Tensor) -> Tensor:
        # As a quanter under a global QuantConfig does with token ids and masks.
        if dtype_name(x.dtype) not in FLOAT_DTYPES:
            return x
        values = _as_float32(x)
        range = self._abs_max(values) if self.range is None else self.range
        return _as_dtype(self._values(self._levels(values, range), range), x.dtype)


def frozen_parameter(values: Tensor) -> Tensor:
    return nn.Parameter(values.detach(), requires_grad=False)


class Dequantize(_StockLayer):
    """Takes the place of a weight's quanter, once the weight holds levels.

    Their dtype is the smallest that has them all, and a state_dict shows them in float32.
    """

    range: Tensor
    _weight_name = "weight"

    def __init__(self, rounding: Rounding, weight: Tensor, name: str) -> None:
        super().__init__(rounding)
        self._weight_dtype, self._weight_name = dtype_name(weight.dtype), name

    def _key(self, prefix: str) -> str:
        return ".".join([*prefix.split(".")[:-2], self._weight_name])

    def _edit_state(self, state: dict[str, Any], prefix: str) -> None:
        if (levels := state.get(key := self._key(prefix))) is not None:
            wide = levels.astype("float32").detach()
            state[key] = derived_entry(wide, partial(self._load, levels))
            wide.name = levels.name

    def _load(self, levels: Tensor, values: Array) -> None:
        wide = paddle.to_tensor(values, "float32")
        if (wide.astype(levels.dtype).astype("float32") == wide).all():
            levels.set_value(wide.astype(levels.dtype))
        else:
            outdate_layers([("", self)])
            overwrite(levels, wide.numpy())

    def forward(self, levels: Tensor) -> Tensor:
        return _as_dtype(self._values(levels.astype("float32"), self.range), self._weight_dtype)


class StoredWeight(Dequantize):
    """Holds the levels itself, so that other code that reads the layer's weight still can."""

    levels: Tensor

    def _key(self, prefix: str) -> str:
        return prefix + "levels"

    def forward(self, unused: Tensor) -> Tensor:
        return super().forward(self.levels)


class Unconverted(nn.Layer):
    """Takes the place of a quantizer that cannot be deployed, but that may never get floats."""

    def __init__(self, refusal: str) -> None:
        super().__init__()
        self.refusal, self.reached = refusal, False

    @not_to_static
    def forward(self, x: Tensor) -> Tensor:
        if dtype_name(x.dtype) not in FLOAT_DTYPES:
            return x
        self.reached = True
        raise ValueError(self.refusal)
