"""The layers of a converted model. Their forward passes use only Paddle's own operators."""

from __future__ import annotations

import inspect
import math
import traceback
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor, _C_ops, _legacy_C_ops, nn
from paddle.base.dygraph.base import guard as eager_mode
from paddle.jit.marker import not_to_static

from .._layers.quantizer import _as_matrix, _from_matrix
from .._tensors.adapters import FLOAT_DTYPES
from ._compat import ExactState
from ._plugin import dtype_name

_E4M3_MAX, _E5M2_MAX = 448, 57344
_FLOAT8_MAX = {(4, 3): _E4M3_MAX, (5, 2): _E5M2_MAX}
BIT_LENGTHS = (*range(2, 17), *_FLOAT8_MAX)
_FLOAT8 = {_E4M3_MAX: "float8_e4m3fn", _E5M2_MAX: "float8_e5m2"}
# Its functions are made at run time.
_EAGER_OPS: Any = _legacy_C_ops
_SAVE = inspect.unwrap(paddle.jit.save).__code__
# Paddle adds _PADDING to a range of at most _TINY before it takes the reciprocal.
_TINY, _PADDING = 1e-30, 1e-6
_HUGE = 2.0**100
_NARROW_MAX = {"float16": 65504.0, "bfloat16": float.fromhex("0x1.fep127")}


@dataclass(frozen=True)
class Rounding:
    """A quantizer's final settings, in Paddle's terms."""

    bit_length: int | tuple[int, int]
    axis: int | None
    # Absent if it is found anew for each input.
    range: Tensor | None
    # Set if `axis` is one of a weight's matrix view, as in a Plan.
    transposed_groups: int | None = None


class _StockLayer(ExactState):
    """Goes between values and levels, in float32.

    The predictor lets `where` overwrite its second argument even if that is read again, so here
    that argument is always a temporary.
    """

    range: Tensor | None
    largest_level: Tensor
    _transposed_groups: int | None = None

    def __init__(self, rounding: Rounding) -> None:
        super().__init__()
        if isinstance(rounding.bit_length, tuple):
            self._bits, self._qmax = 8, _FLOAT8_MAX[rounding.bit_length]
            self._qmin = -self._qmax
        else:
            self._bits, self._qmax = rounding.bit_length, 2 ** (rounding.bit_length - 1) - 1
            self._qmin = -self._qmax - 1
        self._axis, self._transposed_groups = rounding.axis, rounding.transposed_groups
        if rounding.range is None:
            self.range = None
        else:
            self.register_buffer("range", rounding.range)
        # A tensor, because Paddle turns division by a number into a product with its reciprocal.
        self.register_buffer("largest_level", paddle.full([1], self._qmax, "float32"))

    def _spread(self, range: Tensor, x: Tensor) -> Tensor:
        """The ranges, in a shape that broadcasts against x."""
        if self._transposed_groups is not None:
            matrix = _as_matrix(paddle.ones(x.shape, "float32"), self._transposed_groups)
            matrix = matrix * _along(range, self._axis, 2)
            spread: Tensor = _from_matrix(matrix, x.shape, self._transposed_groups)
            return spread
        return _along(range, self._axis, x.ndim)

    def _round(self, x: Tensor) -> Tensor:
        """Paddle's quantize_linear, with a step of 1.

        It does not scale: by channel it knows only two axes, and crashes on an empty tensor.
        """
        attributes = {
            "quant_axis": -1,
            "bit_length": self._bits,
            "qmin": self._qmin,
            "qmax": self._qmax,
        }
        # max * (1 / max) is exactly 1 for each format. The zero point and the state are not read.
        largest = self.largest_level
        zero = largest * 0  # zeros_like prints warnings while a graph is built.
        y: Any
        if paddle.in_dynamic_mode():
            pairs = [item for pair in attributes.items() for item in pair]
            y = _EAGER_OPS.quantize_linear(x.contiguous(), largest, zero, *pairs)
        else:
            rest = (0, True, False)  # round_type, is_test, only_observer
            tensors = (x, largest, zero, largest, largest)
            y = _C_ops.quantize_linear(*tensors, *attributes.values(), *rest)[0]
            y.stop_gradient = True
            _drop_state_outputs(y)
        levels: Tensor = y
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

    def _values(self, levels: Tensor, range: Tensor) -> Tensor:
        # Not dequantize_linear, which in a static graph runs the kernel of quantize_linear.
        # A power of two keeps level * range from overflowing, and changes no bit.
        shrink = 1 - (range > _HUGE).astype("float32") * (1 - 2.0**-17)
        products = levels * self._spread(range * shrink, levels)
        return products / self._spread(self.largest_level * shrink, levels)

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


def _along(range: Tensor, axis: int | None, rank: int) -> Tensor:
    shape = [1] * rank
    if axis is not None:
        shape[axis] = -1
    return range.reshape(shape)


@not_to_static
def _drop_state_outputs(y: Any) -> None:
    """They are never written, and the predictor fails on them if it folds a constant input."""
    for output in y.get_defining_op().results()[1:]:
        output.set_type(paddle.core.pir.fake_value().type())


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
    """Takes the place of an input's quanter."""

    def forward(self, x: Tensor) -> Tensor:
        # As a quanter under a global QuantConfig does with token ids and masks.
        if dtype_name(x.dtype) not in FLOAT_DTYPES:
            return x
        values = _as_float32(x)
        range = self._abs_max(values) if self.range is None else self.range
        return _as_dtype(self._values(self._levels(values, range), range), x.dtype)


def frozen_parameter(values: Tensor) -> Tensor:
    parameter: Tensor = paddle.create_parameter(
        values.shape,
        values.dtype,
        attr=paddle.ParamAttr(initializer=nn.initializer.Constant(), trainable=False),
    )
    parameter.set_value(values)
    return parameter


def _is_saving() -> bool:
    """Whether `jit.save`, which has no hook, is among the callers."""
    return any(frame.f_code is _SAVE for frame, _ in traceback.walk_stack(None))


class Dequantize(_StockLayer):
    """Takes the place of a weight's quanter, once the weight holds levels.

    The levels are a float32 parameter, which programs and checkpoints rely on. A graph for
    `jit.save` reads them from `codes` instead, so the parameter stays out of the file.
    """

    range: Tensor
    codes: Tensor

    def adopt(self, weight: Tensor) -> Tensor:
        """Return the weight's levels, which `forward` turns back into the weight's dtype."""
        self._weight_dtype: Any = dtype_name(weight.dtype)
        # A new parameter, since another layer may share the old one.
        levels = frozen_parameter(self._levels(_as_float32(weight), self.range))
        # In a tuple, or Paddle would list the parameter a second time.
        self._adopted = (levels,)
        dtype: Any = _FLOAT8.get(self._qmax, "int8" if self._bits <= 8 else "int16")
        self.register_buffer("codes", levels.astype(dtype), persistable=False)
        return levels

    @not_to_static
    def _update_codes(self) -> bool:
        """Follows any checkpoint loaded since. False if a level, such as NaN, has no code."""
        with eager_mode():
            levels, stored = self._adopted[0].astype("float32"), self._buffers["codes"]
            codes = levels.astype(stored.dtype)
            stored.get_tensor()._share_data_with(codes.get_tensor())
            return bool((codes.astype("float32") == levels).all())

    @not_to_static
    def _smallest(self, levels: Tensor) -> Tensor:
        if paddle.in_dynamic_mode() or not _is_saving():
            return levels
        is_adopted = getattr(levels, "is_parameter", False) and levels.name == self._adopted[0].name
        return self.codes if is_adopted and self._update_codes() else levels

    def _state_dict_impl(self, *args: Any, **kwargs: Any) -> Any:
        # jit.save asks for the state even if it reuses a graph.
        if _is_saving():
            self._update_codes()
        return super()._state_dict_impl(*args, **kwargs)

    def forward(self, levels: Tensor) -> Tensor:
        values = self._values(_as_float32(self._smallest(levels)), self.range)
        return _as_dtype(values, self._weight_dtype)


class StoredWeight(Dequantize):
    """Holds the levels itself, so that other code that reads the layer's weight still can."""

    levels: Tensor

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
