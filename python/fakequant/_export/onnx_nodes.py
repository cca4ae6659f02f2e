"""A quantizer as ONNX nodes that give its bits, also after an engine has optimised them.

Where a DequantizeLinear feeds an operator, or a QuantizeLinear alone reads one, ONNX Runtime
rewrites it: it rounds biases and float weights, merges quantizers, and brings in integer kernels
that round their inputs or saturate. So a Clip or a Where ends each quantizer, and no QuantizeLinear
is the only reader of an activation. The same nodes keep overflow and NaN as evaluation has them.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from .._scheme import Scheme
from .._tensors.arrays import Array
from .._tensors.functional import Quantized
from .._tensors.scales import Scales

Value = ir.Value
_Type = ir.DataType
# The first that has blocks, and integers of 4 and 16 bits.
OPSET = 21
_FLOAT8 = {
    "float8_e4m3fn": _Type.FLOAT8E4M3FN,
    "float8_e4m3fnuz": _Type.FLOAT8E4M3FNUZ,
    "float8_e5m2": _Type.FLOAT8E5M2,
    "float8_e5m2fnuz": _Type.FLOAT8E5M2FNUZ,
}
_FLOAT32 = np.finfo(np.float32)


def check_weight(scheme: Scheme) -> None:
    """A weight's codes are computed beforehand, so only what decodes them matters."""
    format = scheme._native.format
    if not format.is_integer and format.name not in _FLOAT8:
        raise ValueError(
            f"ONNX quantizes to integers and to {', '.join(_FLOAT8)}, not to {format.name}. "
            "save_packed stores any scheme."
        )
    if scheme.arithmetic == "paddle":
        raise ValueError("DequantizeLinear does not compute the paddle arithmetic")


def check_activation(scheme: Scheme, is_dynamic: bool) -> None:
    check_weight(scheme)
    if scheme.rounding != "nearest_even":
        raise ValueError(f"QuantizeLinear rounds to nearest_even, not {scheme.rounding}")
    if isinstance(scheme.block, tuple):
        raise ValueError("QuantizeLinear has blocks along one axis, but no tiles")
    if scheme.block is not None and scheme.arithmetic == "reciprocal":
        raise ValueError("QuantizeLinear divides a block by its scale, and has no reciprocal")
    if scheme._has_two_levels:
        raise ValueError("QuantizeLinear has no scales in two levels")
    if is_dynamic and scheme.scale_rule in ("signed", "mean"):
        raise ValueError(
            f"ONNX cannot compute the scale_rule {scheme.scale_rule} from each input. Use another "
            "rule, or an observer that keeps a range."
        )
    if is_dynamic and scheme.scale_format != "float32":
        raise ValueError(
            f"ONNX cannot compute {scheme.scale_format} scales from each input. Use float32 "
            "scales, or an observer that keeps a range."
        )


class Nodes:
    """Writes the nodes of one call of a quantizer, on a tensor of this shape, to `tape`."""

    def __init__(self, name: str, scheme: Scheme, shape: list[int | None]) -> None:
        self.tape = ir.tape.Tape()
        self._name, self._scheme, self._shape = name, scheme, shape
        self._format = scheme._native.format
        whole = scheme.axis is None and scheme.block is None
        axis: Any = -1 if scheme.axis is None else scheme.axis
        if len(shape) == 1 and isinstance(scheme.block, int):
            # ONNX Runtime takes a vector's single scale for the tensor's, and refuses its block.
            whole = scheme.block == -1 or scheme.block >= (shape[0] or math.inf)
        self._axis: int | None = None if whole else axis % len(shape)

    def _op(self, name: str, *inputs: Value | float | None, **attributes: Any) -> Value:
        """A number among the inputs takes the dtype float32."""
        values = [
            each if isinstance(each, Value | None) else self._constant(np.float32(each))
            for each in inputs
        ]
        return self.tape.op(name, values, attributes)

    def _constant(self, values: Any) -> Value:
        return self.tape.op("Constant", [], {"value": ir.tensor(np.asarray(values))})

    def _indices(self, *values: int) -> Value:
        return self._constant(np.array(values, np.int64))

    def _stored(self, suffix: str, values: Array) -> Value:
        tensor = ir.tensor(np.asarray(values, order="C"))
        return self.tape.initializer(tensor, f"{self._name}.{suffix}")

    def _container(self, least_bits: int) -> _Type:
        """The smallest type that holds the format's codes."""
        format = self._format
        if not format.is_integer:
            return _FLOAT8[format.name]
        bits = next(each for each in (4, 8, 16) if each >= max(format.bits, least_bits))
        return _Type.from_short_name(f"{'i' if format.is_signed else 'u'}{bits}")

    def _length(self) -> int:
        assert self._axis is not None
        length = self._shape[self._axis]
        if length is None:
            raise ValueError(f"its blocks run along axis {self._axis}, whose length must be fixed")
        return length

    def _block(self) -> int:
        block = self._scheme.block
        run = block[1] if isinstance(block, tuple) else block
        assert run is not None
        return self._length() if run == -1 else min(run, self._length())

    def _granularity(self) -> dict[str, int]:
        if self._axis is None:
            return {}
        blocks = {} if self._scheme.block is None else {"block_size": self._block()}
        return {"axis": self._axis, **blocks}

    def _cast(self, x: Value, dtype: _Type) -> Value:
        return self._op("Cast", x, to=int(dtype))

    def _fenced(self, x: Value) -> Value:
        """x itself, behind nodes that copy nothing and that ONNX Runtime does not look through."""
        flat = self._op("Flatten", x, axis=0)
        return self._op("Reshape", flat, self._op("Shape", x), allowzero=1)

    def _into(self, y: Value, dtype: _Type) -> Value:
        # ONNX Runtime computes float16 in float32, and skips a rounding between two Casts.
        return y if dtype == _Type.FLOAT else self._fenced(self._cast(y, dtype))

    def _saturated(self, y: Value, dtype: _Type) -> Value:
        """An integer's lowest code lies beyond the range, so its value can overflow."""
        return self._op("Clip", y, -float(dtype.max), float(dtype.max))

    def weight(self, q: Quantized, dtype: _Type) -> Value:
        container, codes = self._container(4).numpy(), q.codes
        groups = Scales(q.scale, zero_point=q.zero_point).given()
        if isinstance(self._scheme.block, tuple):
            # A tile is a block in each of its rows.
            rows = np.arange(codes.shape[-2]) // self._scheme.block[0]
            groups = {name: each[..., rows, :] for name, each in groups.items()}
        if container == np.int8:
            # Under x64quantprecision ONNX Runtime would do this itself, and fail on shared ones.
            zero_point = groups.get("zero_point", np.zeros_like(groups["scale"]))
            groups["zero_point"], codes = zero_point + 128, codes.astype(np.int16) + 128
            container = np.dtype(np.uint8)
        codes = codes.astype(container) if self._format.is_integer else codes.view(container)
        inputs = [self._stored("codes", codes), self._stored("scale", groups["scale"])]
        if "zero_point" in groups:
            inputs.append(self._stored("zero_point", groups["zero_point"].astype(container)))
        y = self._op("DequantizeLinear", *inputs, **self._granularity())
        return self._into(self._saturated(y, dtype), dtype)

    def activation(self, x: Value, scales: Scales, dtype: _Type) -> Value:
        """From an observer's scale and any zero point, or else from x's own."""
        format, granularity = self._format, self._granularity()
        # ONNX Runtime's optimiser would move 4-bit codes through operators that refuse them.
        container = self._container(8)
        if dtype != _Type.FLOAT:
            x = self._cast(self._fenced(x), _Type.FLOAT)
        is_given = scales.scale is not None
        scale, zero_point = (
            self._observed(scales, container) if is_given else self._computed(x, container)
        )
        dividend, divisor = x, scale
        if is_given and not scales.scale.all():
            # A scale of 0 counts as 1 when codes are chosen.
            divisor = self._op("Where", self._op("Equal", scale, 0), 1, scale)
        if self._scheme.arithmetic == "reciprocal":
            others = [axis for axis in range(len(self._shape)) if axis != self._axis]
            # Not the constant 1, or ONNX Runtime would turn the product into a quotient.
            sign = self._op("Sign", divisor)
            inverse, divisor = self._op("Div", sign, divisor), sign
            if self._axis is not None and others:
                inverse = self._op("Unsqueeze", inverse, self._indices(*others))
            dividend = self._op("Mul", x, inverse)
        if "block_size" in granularity:
            # ONNX Runtime would move a Transpose past the blocks, and leave their scales behind.
            dividend = self._fenced(x)
        typed = {"output_dtype": int(container)} if zero_point is None else {}
        codes = self._op("QuantizeLinear", dividend, divisor, zero_point, **granularity, **typed)
        if format.is_integer and (format.min, format.max) != (container.min, container.max):
            codes = self._clip(codes, container)
        y = self._op("DequantizeLinear", codes, scale, zero_point, **granularity)
        largest = float(np.abs(scales.scale).max()) if is_given else math.inf
        if largest * (format.max - format.min) > float(dtype.max):
            y = self._saturated(y, dtype)
        return self._into(self._op("Where", self._op("IsNaN", x), x, y), dtype)

    def _clip(self, codes: Value, container: _Type) -> Value:
        # ONNX Runtime's Clip takes no 16-bit integer.
        wide = container if container.bitwidth == 8 else _Type.INT32
        ends = self._format.min, self._format.max
        bounds = [self._constant(np.array(end, wide.numpy())) for end in ends]
        if wide == container:
            return self._op("Clip", codes, *bounds)
        return self._cast(self._op("Clip", self._cast(codes, wide), *bounds), container)

    def _observed(self, scales: Scales, container: _Type) -> tuple[Value, Value | None]:
        shape = [] if self._axis is None else [-1]
        if self._axis is not None and self._scheme.block is not None:
            if None in self._shape:
                raise ValueError("it keeps a range for each block, so it needs dynamic_shapes={}")
            shape = self._scheme._native.scale_shape([each or 0 for each in self._shape])
        elif self._axis is not None and self._shape[self._axis] is None:
            raise ValueError(f"it keeps ranges along axis {self._axis}, whose length must be fixed")
        scale = scales.scale.reshape(shape)
        if self._scheme.symmetric:
            return self._stored("scale", scale), None
        zero_point = scales.zero_point.reshape(shape).astype(container.numpy())
        return self._stored("scale", scale), self._stored("zero_point", zero_point)

    def _grouped(self, x: Value) -> tuple[Value, list[int]]:
        """x with 0 for what is not finite, and the axes that each group spans."""
        x = self._op("Where", self._op("Less", self._op("Abs", x), np.inf), x, 0)
        axis = self._axis
        if axis is None or self._scheme.block is None:
            return x, [each for each in range(len(self._shape)) if each != axis]
        block = self._block()
        count = -(-self._length() // block)
        if padding := count * block - self._length():
            x = self._op("Pad", x, self._indices(0, padding), None, self._indices(axis))
        before, after = self._op("Shape", x, end=axis), self._op("Shape", x, start=axis + 1)
        shape = self._op("Concat", before, self._indices(count, block), after, axis=0)
        return self._op("Reshape", x, shape, allowzero=1), [axis + 1]

    def _computed(self, x: Value, container: _Type) -> tuple[Value, Value | None]:
        """Each group's scale and zero point, as funcs/math/scales.h finds them."""
        grouped, axes = self._grouped(x)

        def largest(values: Value) -> Value:
            if axes:
                values = self._op("ReduceMax", values, self._indices(*axes), keepdims=0)
            return self._op("Max", values, 0)

        low, high = self._format.min, self._format.max
        if self._scheme.symmetric:
            above = largest(self._op("Abs", grouped) if self._format.is_signed else grouped)
            return self._normal(self._op("Div", above, self._scheme._native.range_level)), None
        solve = self._nudge if self._scheme.scale_rule == "nudge" else self._cover
        scale, steps_below = solve(largest(self._op("Neg", grouped)), largest(grouped), high - low)
        zero_point = self._op("Min", self._op("Add", steps_below, low), high)
        return scale, self._cast(zero_point, container)

    def _normal(self, scale: Value) -> Value:
        return self._op("Clip", scale, float(_FLOAT32.smallest_normal), float(_FLOAT32.max))

    def _nudge(self, below: Value, above: Value, steps: float) -> tuple[Value, Value]:
        op = self._op
        width = op("Add", above, below)
        in_parts = op("Add", op("Div", above, steps), op("Div", below, steps))
        scale = self._normal(op("Where", op("IsInf", width), in_parts, op("Div", width, steps)))
        return scale, op("Round", op("Div", below, scale))

    def _cover(self, below: Value, above: Value, count: float) -> tuple[Value, Value]:
        """As funcs/math/uniform.h. In float64, a float32 times a count of steps is exact."""
        op = self._op
        zero, one, steps, last = (self._constant(float(n)) for n in (0, 1, count, count - 1))
        a, b = self._cast(below, _Type.DOUBLE), self._cast(above, _Type.DOUBLE)
        k = op("Clip", op("Floor", op("Div", op("Mul", a, steps), op("Add", a, b))), one, last)
        next_is_finer = op("Greater", op("Mul", a, op("Sub", last, k)), op("Mul", b, k))
        k = op("Where", next_is_finer, op("Add", k, one), k)
        k = op("Where", op("Greater", a, zero), op("Where", op("Greater", b, zero), k, steps), zero)
        sides = (a, k), (b, op("Sub", steps, k))
        step = op("Max", *(op("Div", side, op("Max", n, one)) for side, n in sides))
        # Rounds up: this factor adds between 0.6 and 1.25 of float32's spacing.
        nearest = self._cast(self._cast(step, _Type.FLOAT), _Type.DOUBLE)
        raised = op("Mul", nearest, self._constant(1 + 1.25 * 2.0**-24))
        scale = self._cast(op("Where", op("Less", nearest, step), raised, nearest), _Type.FLOAT)
        return self._normal(scale), self._cast(k, _Type.FLOAT)
