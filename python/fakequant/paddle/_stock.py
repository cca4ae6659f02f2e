"""The layers of a converted model. Their forward passes use only Paddle's own operators."""

from __future__ import annotations

import inspect
import math
import traceback
from typing import Any

import paddle
from paddle import Tensor, _C_ops, _legacy_C_ops, nn
from paddle.base.dygraph.base import guard as eager_mode
from paddle.jit.marker import not_to_static

from ._plugin import dtype_name
from ._state import ExactState

_E4M3_MAX, _E5M2_MAX = 448, 57344
_FLOAT8_MAX = {(4, 3): _E4M3_MAX, (5, 2): _E5M2_MAX}
_FLOAT8 = {_E4M3_MAX: "float8_e4m3fn", _E5M2_MAX: "float8_e5m2"}
_SAVE = inspect.unwrap(paddle.jit.save).__code__
# Paddle adds _PADDING to a range of at most _TINY before it takes the reciprocal.
_TINY, _PADDING = 1e-30, 1e-6
_NARROW_MAX = {"float16": 65504.0, "bfloat16": float.fromhex("0x1.fep127")}


class _StockLayer(ExactState):
    """Goes between values and levels, in float32."""

    # Absent if it is found anew for each input.
    range: Tensor | None
    largest_level: Tensor

    def __init__(
        self, bit_length: int | tuple[int, int], axis: int | None, range: Tensor | None
    ) -> None:
        super().__init__()
        if isinstance(bit_length, tuple):
            self._bits, self._qmax = 8, _FLOAT8_MAX[bit_length]
            self._qmin = -self._qmax
        else:
            self._bits, self._qmax = bit_length, 2 ** (bit_length - 1) - 1
            self._qmin = -self._qmax - 1
        self._axis = axis
        if range is None:
            self.range = None
        else:
            self.register_buffer("range", range)
        # A tensor, because Paddle turns division by a number into a product with its reciprocal.
        self.register_buffer("largest_level", paddle.full([1], self._qmax, "float32"))

    def _along_axis(self, range: Tensor, x: Tensor) -> Tensor:
        shape = [1] * x.ndim
        if self._axis is not None:
            shape[self._axis] = -1
        return range.reshape(shape)

    def _linear(self, name: str, x: Tensor, range: Tensor) -> Tensor:
        """Call quantize_linear or dequantize_linear, which know only axes 0 and 1."""
        axis = -1 if self._axis is None else self._axis % x.ndim
        moved = axis > 1
        if moved:
            x = x.moveaxis(axis, 0)
        attributes = {
            "quant_axis": 0 if moved else axis,
            "bit_length": self._bits,
            "qmin": self._qmin,
            "qmax": self._qmax,
        }
        zeros = range * 0  # zeros_like prints warnings while a graph is built.
        if paddle.in_dynamic_mode():
            pairs = [item for pair in attributes.items() for item in pair]
            y = getattr(_legacy_C_ops, name)(x.contiguous(), range, zeros, *pairs)
        else:
            # It reads no state under is_test, but fails to build without any.
            unused = self.largest_level
            rest = (0, True, False)  # round_type, is_test, only_observer
            tensors = (x, range, zeros, unused, unused)
            y = getattr(_C_ops, name)(*tensors, *attributes.values(), *rest)[0]
            y.stop_gradient = True
        result: Tensor = y.moveaxis(0, axis) if moved else y
        return result

    def _levels(self, x: Tensor, range: Tensor) -> Tensor:
        if self._qmax != _E4M3_MAX:
            return self._linear("quantize_linear", x, range)
        # Paddle's e4m3fn turns values just past 448 into NaN, and NaN into 448.
        bound = self._along_axis(paddle.where(range <= _TINY, range + _PADDING, range), x)
        levels = self._linear("quantize_linear", x.minimum(bound).maximum(-bound), range)
        return paddle.where(x.isnan(), x, levels)

    def _values(self, levels: Tensor, range: Tensor) -> Tensor:
        if paddle.in_dynamic_mode():
            return self._linear("dequantize_linear", levels, range)
        # In a static graph, dequantize_linear runs the kernel of quantize_linear.
        return levels * self._along_axis(range, levels) / self.largest_level.reshape([])

    def _abs_max(self, x: Tensor) -> Tensor:
        magnitudes = paddle.where(x.abs() < math.inf, x.abs(), paddle.zeros_like(x))
        if self._axis is None:
            return magnitudes.max().reshape([1])
        others = [axis for axis in range(x.ndim) if axis != self._axis % x.ndim]
        return magnitudes.max(others) if others else magnitudes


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
        values = _as_float32(x)
        # Paddle's max raises on an empty tensor, and its channel quantizer crashes.
        if paddle.in_dynamic_mode() and x.size == 0:
            return x
        range = self._abs_max(values) if self.range is None else self.range
        return _as_dtype(self._values(self._levels(values, range), range), x.dtype)


def _frozen_parameter(values: Tensor) -> Tensor:
    parameter: Tensor = paddle.create_parameter(
        values.shape,
        "float32",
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
        levels = _frozen_parameter(self._levels(_as_float32(weight), self.range))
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
